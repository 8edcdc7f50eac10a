#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "memory/sharing/cards.hpp"

// One user's shared pools find each other in a folder of the private state directory:
//
//   neighbours/ID.card     the pool's figures; locked for as long as its process lives
//   neighbours/ID.socket   where it takes requests
//
// Nobody ever waits for a lock here, so a stopped process stalls no other, and what a killed one
// had claimed ends with it.
namespace moorage::peers {

struct Neighbour {
  std::string stem;  ///< The path of its files, without their endings.
  Card card;
  /// Its user, if it was found in the commons. Nothing that it shows or says can be trusted.
  std::optional<uid_t> member;

  /// Reads the card again. False if the process has ended.
  bool refresh();
};

/// The pools that share this process's GPUs, real or simulated: the user's own, and those in the
/// commons if there is one.
class Neighbourhood {
 public:
  /// Reads the environment, so make it on a thread of the program.
  Neighbourhood();
  /// With that commons, which is empty for none, instead of the environment's.
  explicit Neighbourhood(std::string commons);

  /// The user's living ones. It removes the files of the others.
  [[nodiscard]] std::vector<Neighbour> all() const;
  /// The same, and those of every simulation on this machine.
  [[nodiscard]] std::vector<Neighbour> with_simulated() const;
  /// Those in the commons that are not also among the user's own, of every simulation.
  [[nodiscard]] std::vector<Neighbour> members() const;
  /// Those on one GPU, members too, the longest idle first, but for the one whose id is `self`.
  [[nodiscard]] std::vector<Neighbour> on(std::string_view uuid, std::uint64_t self) const;

  /// Empty for none.
  [[nodiscard]] const std::string& commons() const { return commons_; }
  [[nodiscard]] std::string stem_in_commons(std::uint64_t id) const;
  /// The card with the marks of this machine and simulation.
  [[nodiscard]] Card stamped(Card card) const;

 private:
  friend class Entry;

  [[nodiscard]] std::vector<Neighbour> members_beside(const std::vector<Neighbour>& own) const;

  std::string state_;
  std::string commons_;
  std::uint64_t machine_;
  std::uint64_t simulation_;
};

/// A pool's own card and socket. A forked child must not use or destroy it.
class Entry {
 public:
  /// Throws `Error`.
  Entry(const Neighbourhood& neighbourhood, Card card);
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() { withdraw(); }

  [[nodiscard]] int listener() const { return listener_.get(); }
  /// False once something has removed its files, or the program has closed the listener.
  [[nodiscard]] bool is_intact();

  /// Writes the figures of `card` that change.
  void show(const Card& card);
  void withdraw() const;

 private:
  struct Unmap {
    void operator()(Card* card) const;
  };

  std::string stem_;
  std::unique_ptr<Card, Unmap> card_;  ///< The mapping holds the lock, as in `status::Presence`.
  Descriptor listener_;
  std::uint64_t listener_inode_ = 0;
};

}  // namespace moorage::peers
