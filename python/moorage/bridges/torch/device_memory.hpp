#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include "history.hpp"
#include "private_pools.hpp"
#include "segments.hpp"
#include "statistics.hpp"

namespace moorage::torch_bridge {

/// PyTorch's blocks on one device.
class DeviceMemory {
 public:
  DeviceMemory(c10::DeviceIndex index, moorage_pool* shared_pool, History& history)
      : pool{shared_pool},
        statistics{client_in(pool)},
        private_pools{pool},
        index_{index},
        history_{history},
        client_{client_in(pool)} {}

  /// Null if there is no memory, with the reason in `shortage`. `lasting` says that the stream is
  /// one of PyTorch's own, which are never destroyed.
  void* allocate(std::size_t bytes, cudaStream_t stream, bool lasting, moorage_arena arena,
                 std::string& shortage) {
    const std::size_t cap = cap_.load(std::memory_order_relaxed);
    if (cap != SIZE_MAX && bytes > cap - std::min(cap, statistics.allocated_bytes())) {
      shortage = "PyTorch has " + c10::CachingAllocator::format_size(statistics.allocated_bytes()) +
                 " allocated of the " + c10::CachingAllocator::format_size(cap) +
                 " allowed by set_per_process_memory_fraction.";
      return nullptr;
    }
    if (void* pointer = arena == 0 ? moorage_try_allocate(client_, bytes, stream) : nullptr) {
      count_allocation(pointer, bytes, stream, 0);
      return pointer;
    }

    // A hook on cuMemAlloc, such as ComfyUI's aimdo has, keeps its own count of what PyTorch takes.
    // It sees only the native allocator's calls.
    if (moorage_private_is_allocation_hooked() != 0) private_pools.leave_tensors_to_native();
    // This is refused during a capture; the stream then works as one that is not held.
    if (lasting && arena == 0) moorage_stream_hold(client_, stream);
    void* pointer = nullptr;
    const auto take_from = [&](moorage_arena source) {
      const moorage_status status =
          moorage_arena_allocate(client_, source, bytes, stream, &pointer);
      if (status != MOORAGE_OUT_OF_MEMORY) check(status);
      arena = pointer == nullptr ? arena : source;
      return pointer != nullptr;
    };
    if (!take_from(arena)) {
      shortage = moorage_last_error();
      if (!(run_free_memory_callbacks() && take_from(arena)) &&
          !(arena == 0 && std::ranges::any_of(private_pools.lenders(), take_from))) {
        return nullptr;
      }
    }
    count_allocation(pointer, bytes, stream, arena);
    statistics.sample(pool);
    return pointer;
  }

  void free(const moorage_block& block) {
    const Statistics::Totals totals = statistics.freed(block.bytes, block.requested_bytes);
    const auto address = reinterpret_cast<std::uintptr_t>(block.pointer);
    if (history_.is_wanted()) [[unlikely]] {
      history_.record(History::Entry::FREE_REQUESTED, index_, address, block.requested_bytes,
                      block.stream, private_pools.id_of(block.arena),
                      history_.gather(History::Entry::FREE_REQUESTED));
    }
    if (const auto* tracer = c10::impl::GPUTrace::get_trace()) [[unlikely]] {
      (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, address);
    }
    c10::reportMemoryUsageToProfiler(block.pointer, -static_cast<std::int64_t>(block.bytes),
                                     totals.allocated, totals.reserved, device());
    // PyTorch frees from destructors, and has no use for a failure there.
    moorage_free(block.pointer, MOORAGE_STREAM_ORIGIN);
  }

  /// Makes a block live again where it once was.
  void claim(const moorage_block& block) {
    check(moorage_arena_claim(client_, block.arena, block.pointer, block.requested_bytes));
    count_allocation(block.pointer, block.requested_bytes, block.stream, block.arena);
  }

  /// Allocates exactly these addresses, which must be free for this stream and arena.
  void allocate_at(void* pointer, std::size_t bytes, cudaStream_t stream, moorage_arena arena) {
    const bool is_free = moorage_arena_claim(client_, arena, pointer, bytes) == MOORAGE_OK;
    TORCH_CHECK(
        is_free, "Could not allocate ", bytes, " bytes at ", pointer, ": ", moorage_last_error(),
        ". Other libraries share the pool; a MemPool keeps freed addresses for its own tensors.");
    moorage_block block;
    check(moorage_block_get(pointer, &block, sizeof block));
    if (block.stream != stream) {
      moorage_free(pointer, MOORAGE_STREAM_ORIGIN);
      TORCH_CHECK(false, "Could not allocate ", bytes, " bytes at ", pointer,
                  ": they belong to another stream. Make that stream current first.");
    }
    count_allocation(pointer, bytes, stream, arena);
  }

  /// Returns up to `bytes` of idle memory to the driver.
  void trim(std::size_t bytes) {
    statistics.sample(pool);
    const std::uint64_t held = stats_of(pool).held_bytes;
    check(moorage_client_trim(client_, held - std::min<std::uint64_t>(held, bytes)));
  }

  [[nodiscard]] std::vector<moorage_block> live_blocks_in(moorage_arena arena) const {
    std::vector<moorage_block> blocks = blocks_of(pool);
    std::erase_if(blocks, [&](const moorage_block& block) {
      return block.arena != arena || block.state != MOORAGE_BLOCK_LIVE || !owns(block);
    });
    return blocks;
  }

  /// Runs of adjacent blocks with one stream and arena. Other libraries' blocks are left out. A
  /// history that is being kept gets entries for those that have changed.
  std::vector<caching::SegmentInfo> survey() {
    const History::Context context = history_.gather(History::Entry::SEGMENT_FREE);
    const std::lock_guard lock{segments_mutex_};
    std::vector<Segment> runs;
    std::vector<caching::SegmentInfo> segments;
    for (const moorage_block& block : blocks_of(pool)) {
      if (block.state != MOORAGE_BLOCK_FREE && !owns(block)) continue;
      const auto address = reinterpret_cast<std::size_t>(block.pointer);
      const Segment run{address, address + block.bytes, block.stream, block.arena};
      if (runs.empty() || runs.back().end != address || !runs.back().serves_like(run)) {
        runs.push_back(run);
        segments.push_back(empty_segment_for(run));
      }
      runs.back().end = run.end;
      append(segments.back(), block);
    }
    record(segments_.become(runs), context);
    return segments;
  }

  /// The most that one more block may be.
  std::size_t available() {
    std::uint64_t bytes = 0;
    check(moorage_pool_available(pool, &bytes));
    return std::min<std::size_t>(bytes, cap_ - std::min(cap_.load(), statistics.allocated_bytes()));
  }

  [[nodiscard]] double fraction() const { return fraction_; }
  void set_fraction(double fraction) {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction:", fraction,
                ". Please set within [0, 1].");
    fraction_ = fraction;
    if (fraction == 1) {
      cap_ = SIZE_MAX;
      return;
    }
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index_));
    cap_ = static_cast<std::size_t>(fraction * static_cast<double>(properties.totalGlobalMem));
  }

  [[nodiscard]] bool owns(const moorage_block& block) const { return block.client == client_; }
  [[nodiscard]] c10::Device device() const { return {c10::kCUDA, index_}; }

  moorage_pool* const pool;
  Statistics statistics;
  PrivatePools private_pools;

 private:
  static moorage_client* client_in(moorage_pool* pool) {
    moorage_client* client = nullptr;
    check(moorage_client_get(pool, "torch", &client));
    return client;
  }

  /// They release, for one, tensors that another process has finished with.
  static bool run_free_memory_callbacks() {
    bool freed = false;
    for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      freed = c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute() || freed;
    }
    return freed;
  }

  [[nodiscard]] caching::SegmentInfo empty_segment_for(const Segment& run) {
    caching::SegmentInfo segment;
    segment.device = index_;
    segment.address = run.start;
    segment.stream = run.stream;
    segment.owner_private_pool_id = private_pools.id_of(run.arena);
    segment.is_large = segment.is_expandable = true;
    return segment;
  }

  void append(caching::SegmentInfo& segment, const moorage_block& block) {
    caching::BlockInfo& info = segment.blocks.emplace_back();
    info.size = block.bytes;
    info.requested_size = block.requested_bytes;
    info.allocated = block.state == MOORAGE_BLOCK_LIVE;
    info.active = block.state != MOORAGE_BLOCK_FREE;
    info.context_when_allocated = history_.context_of(block.pointer);
    segment.total_size += info.size;
    segment.allocated_size += info.allocated ? info.size : 0;
    segment.active_size += info.active ? info.size : 0;
    segment.requested_size += info.requested_size;
  }

  /// Needs `segments_mutex_`.
  void record(const Segments::Changes& changes, const History::Context& context) {
    if (!history_.is_enabled()) return;
    const auto add_entries = [&](History::Entry::Action action, const std::vector<Segment>& all) {
      for (const Segment& segment : all) {
        history_.record(action, index_, segment.start, segment.size(), segment.stream,
                        private_pools.id_of(segment.arena), context);
      }
    };
    add_entries(History::Entry::SEGMENT_FREE, changes.ended);
    add_entries(History::Entry::SEGMENT_ALLOC, changes.begun);
  }

  /// The part of counting that only histories and private pools need.
  [[gnu::noinline]] void place(const Segment& block, std::size_t requested) {
    const History::Context context = history_.gather(History::Entry::ALLOC);
    const c10::MempoolId_t id = private_pools.id_of(block.arena);
    const std::lock_guard lock{segments_mutex_};
    if (page_bytes_ == 0) page_bytes_ = std::max<std::size_t>(1, stats_of(pool).page_bytes);
    const Segments::Changes changes = segments_.cover(block, page_bytes_);
    if (block.arena != 0) private_pools.count_reserved(id, changes.gained_bytes);
    record(changes, context);
    if (history_.is_wanted()) {
      history_.record(History::Entry::ALLOC, index_, block.start, requested, block.stream, id,
                      context);
    }
  }

  void count_allocation(void* pointer, std::size_t requested, void* stream, moorage_arena arena) {
    const std::size_t bytes =
        (requested + MOORAGE_ALIGNMENT - 1) & ~std::size_t{MOORAGE_ALIGNMENT - 1};
    const Statistics::Totals totals = statistics.allocated(bytes, requested);
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    if (arena != 0 || history_.is_wanted()) [[unlikely]] {
      place({address, address + bytes, stream, arena}, requested);
    }
    if (const auto* tracer = c10::impl::GPUTrace::get_trace()) [[unlikely]] {
      (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, address);
    }
    c10::reportMemoryUsageToProfiler(pointer, static_cast<std::int64_t>(bytes), totals.allocated,
                                     std::max(totals.allocated, totals.reserved), device());
  }

  c10::DeviceIndex index_;
  History& history_;
  moorage_client* client_;
  std::atomic<double> fraction_{1};
  std::atomic<std::size_t> cap_{SIZE_MAX};  ///< Bytes.

  std::mutex segments_mutex_;  ///< Taken before those of the private pools and the history.
  Segments segments_;
  std::size_t page_bytes_ = 0;
};

}  // namespace moorage::torch_bridge
