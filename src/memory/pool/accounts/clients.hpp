#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/mutex.hpp"
#include "driver/gpu/capture_gate.hpp"
#include "memory/pool/order/lane.hpp"

namespace moorage::pool {

class Pool;

/// A library's identity in a pool. Constant once the pool has started.
struct Client {
  Pool* pool = nullptr;
  std::uint8_t account = 0;
  std::uint32_t quick_bit = 0;  ///< Its `bit` and the guard's.
  std::string name;

  /// Among the holders of a stream.
  [[nodiscard]] std::uint32_t bit() const { return 1U << account; }
  /// The holders whose streams it may use on the common path now.
  [[nodiscard]] std::uint32_t trusted_holders() const {
    return quick_bit & ~(gpu::CaptureGate::is_surely_open() ? 0 : kHeldByGuard);
  }
};

/// The clients of one pool. Thread-safe.
class Clients {
 public:
  static constexpr std::size_t kLongestName = 31;

  explicit Clients(Pool& pool) : pool_{pool} {}

  /// Adds it if it is new. Throws `Misuse`.
  [[nodiscard]] Client& named(std::string_view name);
  [[nodiscard]] Client& of_account(std::uint8_t account) { return clients_[account]; }
  [[nodiscard]] std::span<const Client> all();

 private:
  Pool& pool_;
  Mutex<Rank::leaf> mutex_;  ///< Guards the count.
  std::array<Client, kAccounts> clients_;
  std::size_t count_ = 1;  ///< Account zero is the sum.
};

}  // namespace moorage::pool
