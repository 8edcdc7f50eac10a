#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moorage/moorage.h"
#include "pool/allocation_log.hpp"
#include "pool/arenas.hpp"
#include "pool/lane_table.hpp"
#include "pool/page_directory.hpp"
#include "pool/supply.hpp"
#include "status/guard_link.hpp"

namespace moorage::pool {

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A library's identity in a pool. Constant once created.
struct Client {
  Pool* pool = nullptr;
  std::uint8_t account = 0;
  /// Its bit in `Lane::holders`; zero if every call must take the careful path, to be logged.
  std::uint32_t quick_bit = 0;
  std::string name;
};

/// The memory of one GPU in one process. The `try_` functions are the common path: they take one
/// lane's lock and never wait for the GPU. When they decline, their namesakes do the whole job.
class Pool {
 public:
  /// Does not start CUDA.
  explicit Pool(PoolSettings settings);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  [[nodiscard]] Client& client(std::string_view name);

  /// Zero if it declines.
  [[nodiscard, gnu::always_inline]] std::uint64_t try_allocate(const Client& client,
                                                               std::uint64_t bytes,
                                                               CUstream stream) {
    Lane* lane = lanes_.held(stream);
    if (lane == nullptr || bytes - 1 >= RangeHeap::kMaxSize) return 0;
    std::unique_lock lock{lane->lock};
    if (lane->stream != stream || (lane->holders & client.quick_bit) == 0 || lane->key.spill)
      return 0;
    Range* range = lane->heap.take(round_up(bytes, RangeHeap::kUnit));
    return range == nullptr ? 0 : hand_out(lock, *lane, range, client, bytes, false);
  }
  [[nodiscard]] std::uint64_t try_allocate_by_id(const Client& client, std::uint64_t bytes,
                                                 CUstream stream);
  [[nodiscard]] std::uint64_t allocate(const Client& client, std::uint64_t bytes, CUstream stream,
                                       std::uint64_t arena = 0);

  [[nodiscard, gnu::always_inline]] static bool try_free(std::uint64_t address, CUstream stream) {
    Lane* lane = page_directory.find(address);
    if (lane == nullptr) return false;
    const std::lock_guard lock{lane->lock};
    if (stream != MOORAGE_STREAM_ORIGIN && (stream != lane->stream || lane->holders == 0)) {
      return false;
    }
    if (lane->index.size() > Backlog::kCrowded && lane->attached_blocks == 0) [[unlikely]] {
      std::atomic<bool>& in_use = lane->pool.lanes_.backlogs_in_use;
      if (!in_use.load(std::memory_order_relaxed)) in_use = true;
      lane->backlog.push(*lane, address);
      return true;
    }
    Range*& slot = lane->index.find(address);
    if (slot == nullptr || slot->has_attachments) return false;
    lane->heap.release(lane->retire(slot), lane->epoch);
    return true;
  }
  static void free(std::uint64_t address, CUstream stream);
  static void record_stream(std::uint64_t address, CUstream stream, std::optional<int> device = {});
  [[nodiscard]] static moorage_block describe(std::uint64_t address);
  [[nodiscard]] static bool try_describe_and_free(std::uint64_t address, moorage_block& block);
  [[nodiscard]] static moorage_ticket export_block(std::uint64_t address);

  void hold(const Client& client, CUstream stream, bool holds);
  [[nodiscard]] std::uint64_t open_arena();
  void close_arena(std::uint64_t arena);
  void claim(const Client& client, std::uint64_t arena, std::uint64_t address, std::uint64_t bytes);

  /// Before the pool has started, takes up changes that `moorage.attach` made to the environment.
  void follow_environment();
  void trim(std::uint64_t keep_bytes);
  /// Returns idle pages so that the driver has `bytes` free; gives the bytes returned.
  std::uint64_t yield(std::uint64_t bytes);
  void allow_peer(int ordinal);
  void flush_log();

  // Statistics. The first four never wait for an allocation in progress.
  [[nodiscard]] moorage_stats stats();
  [[nodiscard]] std::vector<moorage_client_stats> client_stats();
  [[nodiscard]] std::vector<OutsideUse> outside() const;
  void reset_peaks();
  [[nodiscard]] std::uint64_t available();
  [[nodiscard]] std::vector<moorage_block> blocks();
  [[nodiscard]] int ordinal() const { return settings_.device; }

 private:
  /// The pool's mutex and a Device::Scope. Making one starts CUDA if it has not started.
  class Session {
   public:
    explicit Session(Pool& pool) : lock_{pool.mutex_}, scope_{pool.start()} {}

   private:
    std::lock_guard<std::mutex> lock_;
    Device::Scope scope_;
  };

  /// A live block, with its lane locked. Throws `RequestError` if there is none at the address.
  struct LockedBlock {
    explicit LockedBlock(std::uint64_t address);
    Lane* lane;
    std::unique_lock<SpinLock> lock;
    Range** slot = nullptr;
  };

  /// Makes a taken range the client's, and unlocks the lane.
  [[gnu::always_inline]] std::uint64_t hand_out(std::unique_lock<SpinLock>& lock, Lane& lane,
                                                Range* range, const Client& client,
                                                std::uint64_t bytes, bool has_attachments) {
    const std::uint64_t address = range->address;
    range->requested = bytes;
    range->client = client.account;
    range->has_attachments = false;
    if (has_attachments) lane.attach(*range);
    lane.index.insert(range);
    const bool may_be_peak = lane.usage.add(client.account, range->size);
    lock.unlock();
    if (may_be_peak) {
      lanes_.drain_backlogs();
      ledger_.settle(lane.usage, client.account);
    }
    return address;
  }

  const Device& start();
  void reread_settings();
  [[nodiscard]] bool started() const { return started_.load(std::memory_order_acquire); }
  [[nodiscard]] std::uint64_t allocate_from_supply(const Client& client, std::uint64_t bytes,
                                                   CUstream stream, std::uint64_t arena);
  [[nodiscard]] LaneKey key_for(const Client& client, CUstream stream, std::uint64_t arena);
  std::uint64_t finish(Lane& lane, Range* range, const Client& client, std::uint64_t bytes);
  [[nodiscard]] moorage_block block_of(const Lane& lane, const Range& range);
  [[noreturn]] void refuse(std::uint64_t bytes, std::string_view purpose);

  /// Until the pool starts, all but the device and the log may change, under `mutex_`.
  PoolSettings settings_;
  std::atomic<std::uint64_t> limit_{settings_.limit};  ///< For readers without the mutex.
  Ledger ledger_;
  LaneTable lanes_{*this, ledger_};

  /// Guards what follows, and every move of pages. It is held while waiting for the GPU.
  std::mutex mutex_;
  std::atomic<bool> started_{false};  ///< Once set, the next three are constant.
  std::optional<Device> device_;
  std::optional<Supply> supply_;
  std::optional<AllocationLog> log_;
  bool stocked_ = false;
  Arenas arenas_;
  Supply::Counters counters_;
  std::atomic<std::uint64_t> failures_{0};

  std::mutex clients_mutex_;  ///< Guards additions; only the ledger's is locked under it.
  std::array<Client, kAccounts> clients_;
  unsigned client_count_ = 1;  ///< Account zero is the sum.
};

}  // namespace moorage::pool
