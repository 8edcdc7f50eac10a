#pragma once

#include <memory>

#include "runtime/ipc/notes.hpp"
#include "runtime/ipc/tickets.hpp"

namespace moorage::peers {

/// While this lives, a ticket's holder knows that we have its block open, and the exporter does not
/// reuse the memory. All the leases from one holder share a socket.
class Lease {
 public:
  /// The ticket is not plain. Throws `Error` if its block has been freed, or cannot be reached.
  explicit Lease(const Ticket& ticket);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  /// Some of the ticket's pages, which come in order in batches from zero on. Throws `Error`.
  [[nodiscard]] Delivery fetch(std::uint64_t batch) const;

 private:
  class Connection;

  std::shared_ptr<Connection> connection_;
  Secret token_;
};

}  // namespace moorage::peers
