#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

#include "driver/gpu/stream.hpp"
#include "memory/pages/settings.hpp"
#include "memory/pool/accounts/clients.hpp"
#include "memory/pool/accounts/meter.hpp"
#include "memory/pool/accounts/shortage.hpp"
#include "memory/pool/stranded.hpp"

namespace moorage::pool {

/// How much others have given of the room that a pool asked for.
enum class Lent : std::uint8_t { nothing, part, all };

/// How a pool tells the rest of the process what it does. Any thread may call it. Unless it says
/// otherwise, no call may use the pool for anything but statistics.
class Observer {
 public:
  virtual ~Observer() = default;

  /// The pool is about to start CUDA, and has taken no lock yet. `gave_up` follows if that fails.
  virtual void will_start() = 0;
  virtual void gave_up() = 0;
  /// Under the pool's mutex: the last chance to change the settings, apart from the device.
  virtual void starting(Settings& settings, const gpu::Device& device) = 0;
  /// Under the pool's mutex.
  virtual void started(Pool& pool, Meter& meter) = 0;

  /// Asked after `starting`. Whether the next two are called, which takes every block off the
  /// common path.
  [[nodiscard]] virtual bool watches_blocks() const = 0;
  virtual void allocated(const Client& client, std::uint64_t address, std::uint64_t bytes,
                         gpu::Stream stream) = 0;
  /// Before anyone else can be given the address.
  virtual void freed(std::uint64_t address, std::uint64_t bytes, gpu::Stream stream) = 0;

  /// Under the pool's mutex: a pinned region is ending. False if another process still has it open.
  /// Then its memory is left alone until `take_closed_pins`, under the mutex too, gives the pin.
  [[nodiscard]] virtual bool unpinned(std::uint64_t pin) = 0;
  [[nodiscard]] virtual std::vector<std::uint64_t> take_closed_pins(const Pool& pool) = 0;
  [[nodiscard]] virtual bool can_split_pages(const Pool& pool) const = 0;
  /// Data has begun to live in host memory. Called once.
  virtual void overflowed(std::uint64_t device_bytes, std::uint64_t host_limit) = 0;

  // With no lock held. These four may use the pool.
  /// Calls `pin`, once as many of these pages as can be are on the GPU, and before any moves again.
  virtual void pin_at_home(Pool& /*pool*/, Extent /*pages*/, const std::function<void()>& pin) {
    pin();
  }
  /// Calls `action` with no lock held, while no work is queued and none can be. It does not if
  /// a kernel or a capture is still in the way after about `patience`.
  virtual void split_pages(Pool& pool, std::chrono::seconds patience,
                           const std::function<void(const Splitter&)>& action) = 0;
  /// A request is about to look for more pages.
  virtual void will_place(Pool& /*pool*/) {}
  /// A request has been served while some of the pool's addresses have host pages.
  virtual void placed_beside_host_pages(Pool& /*pool*/) {}

  /// With no lock held: the pool's limit allows it `bytes` more, but the GPU has no room for them.
  virtual Lent borrow(std::uint64_t /*bytes*/) { return Lent::nothing; }
  /// The same for a caller that can use a part at once, and will ask again for the rest. True if it
  /// may have more room now, and false in the end.
  virtual bool borrow_in_parts(std::uint64_t /*bytes*/) { return false; }
  /// Before each host page is made, with the pool's mutex let go, and after each has gone.
  virtual bool claim_host(std::uint64_t /*bytes*/) { return true; }
  virtual void release_host(std::uint64_t /*bytes*/) {}

  /// A `Shortage` is about to be thrown.
  virtual void refused(Pool& pool, const Shortage& shortage, gpu::Stream stream) = 0;
};

}  // namespace moorage::pool
