#pragma once

#include <map>

#include "memory/pool/part.hpp"

namespace moorage::pool {

/// Above all addresses, if its end can be seen. The others go by their start, and so do not pile
/// up.
using RegistrationId = std::uint64_t;

/// The ranges that other devices hold. Alone, a library's freed block stays in its cache, in the
/// same pages. So registered pages stay behind their addresses even while they are free, and still
/// serve new blocks. *Owners* are the bits of the clients in whose caches a range would be.
class Registrations : Part {
 public:
  explicit Registrations(const Part& part) : Part{part} {}

  // These three take the pool's mutex. The others need it.
  /// Lasts until `remove`, or until each owner has emptied its cache with none of its blocks there.
  RegistrationId add(Extent range, std::uint32_t owners, bool has_visible_end);
  /// Ignores one that has ended, or is another pool's.
  void remove(RegistrationId id);
  void empty_cache_of(const Client& client);

  /// Ends those that would be gone, alone, once the client had emptied its cache, as it does before
  /// it fails. False if none.
  bool end_idle(const Client& client);
  void end_all();
  /// The free device memory that they keep.
  [[nodiscard]] std::uint64_t free_bytes();

 private:
  struct Registration {
    Extent range;
    ExtentSet memory;  ///< The pages and parts that were behind the range.
    std::uint32_t owners = 0;
  };

  void let_go(const Registration& registration);

  std::map<RegistrationId, Registration> all_;
};

}  // namespace moorage::pool
