#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "memory/pages/paging_figures.hpp"
#include "memory/pool/heap/page_heap.hpp"
#include "memory/pool/observer.hpp"
#include "memory/pool/order/lane_directory.hpp"
#include "memory/pool/pins.hpp"
#include "memory/pool/placer.hpp"
#include "memory/pool/vigil.hpp"
#include "moorage/moorage.h"

namespace moorage::pool {

/// The memory of one GPU in one process. Thread-safe.
///
/// The `try_` functions are the common path: they take one lane's lock and never wait for the GPU.
/// When they decline, their namesakes do the whole job, and throw `Shortage`, `Misuse` or `Error`.
class Pool {
 public:
  /// Does not start CUDA.
  Pool(const Settings& settings, std::unique_ptr<Observer> observer);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// Has no effect once the pool has started. The device cannot change.
  void configure(const Settings& settings);
  [[nodiscard]] bool has_started() const { return started_.load(std::memory_order_acquire); }
  [[nodiscard]] int ordinal() const { return ordinal_; }
  /// Starts CUDA.
  [[nodiscard]] const gpu::Device& device() { return start().device; }
  [[nodiscard]] Observer& observer() { return *observer_; }
  [[nodiscard]] Client& client(std::string_view name) { return clients_.named(name); }

  // ---- Blocks

  /// For a stream that is held, with no driver call. Zero if it declines.
  [[nodiscard, gnu::always_inline]] std::uint64_t try_allocate(const Client& client,
                                                               std::uint64_t bytes,
                                                               gpu::Stream stream, Tag tag = 0) {
    Lane* lane = lanes_.guess_held(stream);
    if (lane == nullptr || bytes - 1 >= RangeHeap::kMaxSize) return 0;
    if (watches_blocks_) [[unlikely]] {
      return try_allocate_watched(*lane, client, bytes, stream, tag);
    }
    const Order order{.bytes = bytes, .account = client.account, .tag = tag};
    return settle(lane->try_allocate(stream, client.trusted_holders(), order), client);
  }

  /// What a request may ask beyond its size and its stream.
  struct Wishes {
    ArenaId arena = 0;
    Tag tag = 0;
    bool is_aligned = false;  ///< To kSmallestPage. Only with MOORAGE_STREAM_ANY.
  };
  /// For any stream, with a few quick driver calls to tell which it is. Zero if it declines.
  [[nodiscard]] std::uint64_t try_allocate_unheld(const Client& client, std::uint64_t bytes,
                                                  gpu::Stream stream, const Wishes& wishes);
  struct Allocation {
    std::uint64_t address = 0;
    bool entered_driver = false;  ///< Where an allocator without a cache would have too.
  };
  [[nodiscard]] Allocation allocate(const Client& client, std::uint64_t bytes, gpu::Stream stream,
                                    const Wishes& wishes);

  [[nodiscard, gnu::always_inline]] static bool try_free(std::uint64_t address,
                                                         gpu::Stream stream) {
    Lane* lane = lane_directory.find(address);
    if (lane == nullptr || (stream == nullptr && gpu::OtherContexts::exist())) return false;
    return lane->try_free(address, stream);
  }
  [[nodiscard]] static bool try_describe_and_free(std::uint64_t address, moorage_block& block);
  /// Once the block is found, no failure of the driver loses it.
  static void free(std::uint64_t address, gpu::Stream stream, Users users = Users::any);
  /// Whether `mark_frees` must follow a stream-ordered free of `size` bytes on the common path.
  [[nodiscard]] static bool needs_mark(const Lane& lane, std::uint64_t size) {
    constexpr std::uint64_t kLarge = 128_MiB;
    return size >= kLarge || lane.is_ripe();
  }
  /// Marks the caller's stream, so that what it has freed in `lane` waits for no later work.
  void mark_frees(Lane& lane, gpu::Stream stream) noexcept;
  /// For a block that no queued work can use, since its context has ended.
  static void free_unused(std::uint64_t address);
  /// Frees as cudaFree does a stream-ordered block: the caller has seen its users finish.
  static void free_finished(std::uint64_t address);
  /// Frees as cudaFree does any other: first waits for the work of `context`, by default the
  /// primary one.
  static void wait_and_free(std::uint64_t address, const std::shared_ptr<gpu::Context>& context);

  static void record_stream(std::uint64_t address, gpu::Stream stream,
                            std::optional<int> device = {});
  [[nodiscard]] static moorage_block describe(std::uint64_t address);
  /// As `describe`, for any address within a live block.
  [[nodiscard]] static moorage_block describe_around(std::uint64_t address);
  [[nodiscard]] static Pool& owner_of(std::uint64_t address);

  // ---- Memory that other processes and devices reach

  /// The live block that starts at `address`.
  [[nodiscard]] static Region region_at(std::uint64_t address);
  [[nodiscard]] static std::optional<Region> region_around(std::uint64_t address);
  /// Keeps the pages where they are until the block is freed or the arena closed.
  PinId pin(const Region& region);
  /// Keeps a range's pages where they are, live or free, until `deregister`, or until an owner
  /// would have emptied its cache with none of its blocks there. They still serve new blocks.
  RegistrationId register_range(Extent range, std::uint32_t owners, bool has_visible_end);
  /// Ignores one that has ended, or is another pool's.
  void deregister(RegistrationId id);
  /// Ends the registrations that would not outlast that. Null stands for every client.
  void empty_cache_of(const Client* client);
  /// Splits the pages that hold more than `share` should give with the region. A pinned page cannot
  /// be split, so this comes first. It waits `patience` for a long kernel or a capture.
  void cut_out(const Region& region, Cut cut, std::chrono::seconds patience = {});
  struct Shared {
    PinId pin = 0;
    BlockPages pages;
  };
  /// Pins a region for another process. A page that cannot be split now is given whole. Throws if
  /// the memory cannot be shared.
  [[nodiscard]] Shared share(const Region& region, Cut cut);
  /// Whether its blocks lie in CUDA's virtual memory. Starts CUDA.
  [[nodiscard]] bool maps_pages() { return start().heap.remaps(); }
  [[nodiscard]] bool is_on_device(const Region& region);

  // ---- Streams, arenas and peers

  void hold(const Client& client, gpu::Stream stream, bool holds);
  [[nodiscard]] ArenaId open_arena();
  void close_arena(ArenaId arena);
  void claim(const Client& client, ArenaId arena, std::uint64_t address, std::uint64_t bytes);
  void allow_peer(int ordinal);
  /// The guard's reports. Streams end with their contexts, and it does not say which.
  void stream_is_closing(gpu::Stream stream);
  void streams_may_have_ended();
  /// The primary context has been reset. Frees the blocks but those of `survivors`, and those too
  /// if their pages have gone. Then it returns all that it can, and does not open the context.
  /// False if no block is left.
  bool start_afresh(const std::function<bool(Tag)>& survivors);

  // ---- Its pages. The first four need a started pool.

  /// Prepares this thread to move pages or change spares. No lock of the pool's may be held.
  [[nodiscard]] gpu::Device::Scope enter();
  [[nodiscard]] pages::Space& space() { return running_->space; }
  [[nodiscard]] pages::Area& area() { return running_->reclaimer; }
  [[nodiscard]] const PageTable& table() { return space().table(); }
  [[nodiscard]] const Budget& budget() const { return budget_; }
  [[nodiscard]] gpu::Fences& fences() { return running_->reclaimer.rule().fences(); }
  [[nodiscard]] pages::PagingCounters& paging_counters() { return paging_; }
  /// From now on new blocks may have host pages, which a pager will move if there is one.
  void allow_overflow(bool has_pager);

  // ---- Giving back

  /// Changes the limit, and returns what free pages it must to keep it. Live pages stay, so the
  /// pool may be above the limit until they are freed or moved. Starts CUDA.
  void set_limit(std::uint64_t bytes);
  void trim(std::uint64_t keep_bytes);
  /// Returns free pages so that the driver has `bytes` free; gives the bytes returned. It waits
  /// only a few seconds for the GPU.
  std::uint64_t yield(std::uint64_t bytes);
  /// Returns up to `bytes` of free pages, and waits only a moment for the GPU. Gives how many more
  /// of them it may be able to return once the GPU has caught up.
  [[nodiscard]] std::uint64_t give_back(std::uint64_t bytes);
  /// The same, but it waits for the GPU, for `patience` at most.
  void wait_and_give_back(std::uint64_t bytes, Vigil::Clock::duration patience = Vigil::kLong);
  /// What those two could surely return but for the pool's size. It calls no driver, and gives
  /// nothing rather than wait for an allocation in progress.
  [[nodiscard]] std::optional<std::uint64_t> idle_bytes();
  /// Returns about `bytes` of the free memory in pages that live blocks touch. That needs all work
  /// held and finished, so it does nothing beside a capture or a long kernel.
  void give_back_stranded(std::uint64_t bytes);
  /// While `does`, it takes no device pages, so that another process can have what it has returned.
  void stand_back(bool does) { budget_.stands_back = does; }
  /// What has been freed, and cannot be used anywhere before the GPU has caught up.
  [[nodiscard]] std::uint64_t delayed_bytes();

  // ---- Statistics. The first four never wait for an allocation in progress.

  [[nodiscard]] pages::PagingFigures paging_figures() const { return paging_.read(); }
  [[nodiscard]] moorage_stats stats();
  [[nodiscard]] std::vector<moorage_client_stats> client_stats();
  void reset_peaks();
  [[nodiscard]] std::uint64_t available();
  /// Of the host pages behind its addresses, those that are not free.
  [[nodiscard]] std::uint64_t live_host_bytes();
  /// The same, if they must be back on the GPU before new blocks have their room: after a sleep.
  [[nodiscard]] std::uint64_t homebound_bytes();
  /// What that would be, given the driver's figures, if the pool started now; nothing if it has.
  [[nodiscard]] std::optional<std::uint64_t> available_at_start(std::uint64_t free_bytes,
                                                                std::uint64_t total_bytes);
  [[nodiscard]] std::vector<moorage_block> blocks();
  [[nodiscard]] std::vector<RangeView> live_ranges();
  /// Whether its blocks are cuMemAlloc's own memory. Starts CUDA.
  [[nodiscard]] bool is_plain() { return start().heap.is_plain(); }

 private:
  /// The parts that need CUDA.
  struct Running {
    Running(gpu::Device started, Pool& pool);

    gpu::Device device;
    pages::Space space;
    Reclaimer reclaimer;
    PageHeap& heap = reclaimer.heap();
    Placer placer;
  };

  /// A Device::Scope and the pool's mutex. Making one starts CUDA if it has not started.
  class Session {
   public:
    /// Unless `is_beside_moves`, no page is in flight while it has the mutex.
    explicit Session(Pool& pool, bool is_beside_moves = false);

    Running& running;

   private:
    gpu::Device::Scope scope_;

   public:
    PoolLock lock;
  };

  [[gnu::always_inline]] std::uint64_t settle(Grant grant, const Client& client) {
    if (grant.may_be_peak != nullptr) meter_.settle(*grant.may_be_peak, client.account);
    return grant.address;
  }
  std::uint64_t try_allocate_watched(Lane& lane, const Client& client, std::uint64_t bytes,
                                     gpu::Stream stream, Tag tag);
  bool try_free_watched(Lane& lane, std::uint64_t address, RangeView& view);
  std::uint64_t announce(Grant grant, const Client& client, std::uint64_t bytes,
                         gpu::Stream stream);
  [[nodiscard]] Order order_of(const Client& client, std::uint64_t bytes,
                               const Wishes& wishes) const {
    return {bytes, client.account, watches_blocks_, wishes.tag, wishes.is_aligned};
  }

  Running& start();
  [[nodiscard]] bool can_release_within(Vigil::Clock::duration patience);
  /// Needs CUDA started.
  static void require_gpu(int ordinal);
  [[nodiscard]] std::optional<LaneKind> kind_for(const Client& client, gpu::Stream stream,
                                                 const Wishes& wishes);
  [[nodiscard]] Grant try_host_pages(const Client& client, std::uint64_t bytes, gpu::Stream stream,
                                     const Wishes& wishes);
  static void free(Lane& lane, std::uint64_t address, gpu::Stream stream,
                   std::optional<Users> users);
  /// As its namesake, off the common path.
  [[nodiscard]] bool needs_mark(const Lane& lane, gpu::Stream stream, std::uint64_t size) const;
  [[nodiscard]] Grant place(const Client& client, std::uint64_t bytes, gpu::Stream stream,
                            const Wishes& wishes);
  [[nodiscard]] std::shared_ptr<Arena> open_arena_of(ArenaId arena) const;
  [[nodiscard]] moorage_block block_of(const RangeView& range);
  [[noreturn]] void refuse(Session& session, const Placer::Request& request);

  [[nodiscard]] std::optional<Extent> run_around(std::uint64_t address);
  PinId pin_where_it_is(const Region& region);
  PinId pin_block(Lane& lane, Extent block);
  /// False if another process has the block open. Then the pool keeps its range until that ends.
  [[nodiscard]] bool unpin_block(Extent block, Range* retired);
  void end_pin(PinId pin, Extent extent);
  void unpin_closed_arenas();
  void unpin_closed_exports();
  void unpin_lost_exports();
  // These two are false if none has ended.
  bool end_idle_registrations(std::uint32_t owners);
  bool end_registrations_for(const Client& client, std::uint64_t bytes);
  void end_all_registrations();
  [[nodiscard]] std::uint64_t registered_free_bytes();

  void seal(PinId pin, Extent block, Extent pages);
  /// False if there were none.
  bool lift_seals();
  [[nodiscard]] std::uint64_t stranded_bytes();
  /// With no lock held.
  void free_stranded(std::uint64_t bytes, std::chrono::seconds patience = {});
  /// How long a call that fails otherwise waits to split pages, for so many stranded bytes.
  [[nodiscard]] static std::chrono::seconds patience_for(std::uint64_t stranded);
  enum class Need : std::uint8_t { to_stay_on_gpu, not_to_fail };
  /// Frees stranded memory, with the mutex let go, if that makes room for `bytes`. True if it has.
  bool unstrand_for(std::uint64_t bytes, Need need, Session& session);

  const int ordinal_;
  const std::unique_ptr<Observer> observer_;
  bool watches_blocks_ = false;  ///< Constant once the pool has started.
  Clients clients_{*this};
  Meter meter_;
  std::atomic<std::uint64_t> failures_{0};
  pages::PagingCounters paging_;

  /// Guards what follows. It is let go to wait for the GPU, a copy or another process.
  PoolMutex mutex_;
  Settings settings_;
  Budget budget_;
  Arenas arenas_;
  Pins pins_;
  LaneTable lanes_{*this, [this](Lane& lane) { meter_.enrol(lane.usage()); }};
  bool is_stocked_ = false;
  std::atomic<bool> has_overflowed_{false};
  std::atomic<bool> started_{false};
  std::optional<Running> running_;  ///< Set once, before `started_`.
};

}  // namespace moorage::pool
