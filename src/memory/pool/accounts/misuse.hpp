#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <utility>
#include <variant>

// The calls that a pool refuses as wrong, as values. The runtime words them.
namespace moorage::pool {

struct BadClientName {
  std::string name;
};
struct TooManyClients {
  std::string name;
};
struct NotALiveBlock {
  std::uint64_t address;
};
struct NotInALiveBlock {
  std::uint64_t address;
};
struct NotFree {
  std::uint64_t address;
  std::uint64_t bytes;
  std::uint64_t arena;
};
struct ArenaNotOpen {
  std::uint64_t arena;
};
struct NoSuchGpu {
  int ordinal;
  int count;
};
struct NotAPeer {
  int peer;
  int owner;
};
enum class WrongStream : std::uint8_t {
  origin_to_allocate,
  not_created_to_hold,
  capturing_to_hold
};

class Misuse : public std::exception {
 public:
  using Cause = std::variant<BadClientName, TooManyClients, NotALiveBlock, NotInALiveBlock, NotFree,
                             ArenaNotOpen, NoSuchGpu, NotAPeer, WrongStream>;

  explicit Misuse(Cause cause) : cause_{std::move(cause)} {}
  [[nodiscard]] const Cause& cause() const { return cause_; }

 private:
  Cause cause_;
};

}  // namespace moorage::pool
