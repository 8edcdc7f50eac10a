// PyTorch's CUDA allocator on the shared pool. It is compiled against the installed PyTorch, 2.11
// or later. Methods that only later releases declare are written without `override`.
#include <pthread.h>

#include "device_memory.hpp"
#include "shared_blocks.hpp"

namespace moorage::torch_bridge {
namespace {

using c10::DeviceIndex;
using c10::MempoolId_t;

void delete_block(void* pointer);

struct Checkpoint : caching::AllocatorState {
  moorage_arena arena = 0;
  std::vector<moorage_block> live;
};

class Allocator final : public caching::CUDAAllocator {
 public:
  /// `native` keeps serving what cannot come from the pool; see PrivatePools.
  explicit Allocator(caching::CUDAAllocator& native) : native_{native} {}

  void init(int device_count) override {
    native_.init(device_count);
    for (auto index = static_cast<int>(devices_.size()); index < device_count; ++index) {
      moorage_pool* pool = nullptr;
      check(moorage_pool_get(index, &pool));
      devices_.push_back(std::make_unique<DeviceMemory>(index, pool, history_));
      devices_.back()->set_fraction(caching::CUDAAllocatorConfig::per_process_memory_fraction());
    }
  }
  bool initialized() override { return !devices_.empty(); }
  /// PyTorch checks this against the backend named in its settings.
  std::string name() override { return native_.name(); }
  void enable(bool value) override {
    native_.enable(value);
    enabled_ = value;
  }
  [[nodiscard]] bool isEnabled() const override { return enabled_; }

  // Blocks.

  c10::DataPtr allocate(std::size_t bytes) override {
    // Most workers see one GPU, and need not call the driver to learn which is current (-1).
    const DeviceIndex device = devices_.size() == 1 ? 0 : -1;
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    DeviceMemory& memory = on(stream.device_index());
    cudaStream_t handle = stream.stream();
    const PrivatePools::Route route = memory.private_pools.route(handle);
    if (route.foreign || !enabled_.load(std::memory_order_relaxed)) return native_.allocate(bytes);
    // An external stream's id is its address, which is even; those of PyTorch's own are odd.
    void* pointer = take(memory, bytes, handle, (stream.id() & 1) != 0, route.arena);
    return {pointer, pointer, delete_block, stream.device()};
  }
  void* raw_alloc(std::size_t bytes) override {
    return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream().stream());
  }
  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    DeviceMemory& memory = on(c10::cuda::current_device());
    const PrivatePools::Route route = memory.private_pools.route(stream);
    if (route.foreign) return native_.raw_alloc_with_stream(bytes, stream);
    return take(memory, bytes, stream, false, route.arena);
  }
  void raw_delete(void* pointer) override {
    if (pointer == nullptr || forked) return;
    moorage_block block;
    if (!is_watched() && moorage_try_free(pointer, &block, sizeof block) != 0) [[likely]] {
      on(static_cast<DeviceIndex>(block.device))
          .statistics.freed(block.bytes, block.requested_bytes);
    } else if (moorage_block_get(pointer, &block, sizeof block) == MOORAGE_OK) {
      on(static_cast<DeviceIndex>(block.device)).free(block);
    } else {
      native_.raw_delete(pointer);
    }
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return delete_block; }

  using caching::CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (data.get_deleter() != delete_block) return native_.recordStream(data, stream);
    if (data.get() == nullptr) return;
    moorage_block block;
    check(moorage_block_get(data.get(), &block, sizeof block));
    if (block.device == stream.device_index() && block.stream == stream.stream()) return;
    check(moorage_record_peer_stream(data.get(), stream.stream(), stream.device_index()));
  }

  void* getBaseAllocation(void* pointer, std::size_t* bytes) override {
    moorage_block block;
    if (moorage_block_get(pointer, &block, sizeof block) != MOORAGE_OK) {
      return native_.getBaseAllocation(pointer, bytes);
    }
    if (bytes != nullptr) *bytes = block.bytes;
    return pointer;
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
  }

  // Amounts.

  void emptyCache(MempoolId_t id) override {
    native_.emptyCache(id);
    // Trimming may wait for the device, which would ruin a capture.
    const auto is_routing = [](const auto& memory) { return memory->private_pools.is_routing(); };
    if (std::ranges::any_of(devices_, is_routing) &&
        c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
      return;
    }
    for (const auto& memory : devices_) {
      memory->statistics.sample(memory->pool);
      check(moorage_pool_trim(memory->pool, 0));
    }
  }
  void cacheInfo(DeviceIndex device, std::size_t* largest) override {
    *largest = on(device).available();
  }
  double getMemoryFraction(DeviceIndex device) override { return on(device).fraction(); }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    on(device).set_fraction(fraction);
  }
  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    return on(device).statistics.sample(on(device).pool);
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    on(device).statistics.reset_accumulated(on(device).pool);
  }
  void resetPeakStats(DeviceIndex device) override {
    on(device).statistics.reset_peaks(on(device).pool);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native_.getExpandableSegmentSizes(device);
  }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    native_.attachOutOfMemoryObserver(observer);
    const std::lock_guard lock{observers_mutex_};
    observers_.push_back(std::move(observer));
  }
  /// The pool never refuses ahead of a real shortage, so there is nothing to observe.
  using RejectionObserver =
      std::function<void(std::int64_t, std::size_t, std::size_t, std::size_t)>;
  // NOLINTNEXTLINE(modernize-use-override,performance-*)
  void attachOomRejectionObserver(RejectionObserver /*observer*/) {}

  // Snapshots and history.

  caching::SnapshotInfo snapshot(MempoolId_t id, bool include_traces) override {
    // The native one brings the settings, and the segments of foreign pools.
    caching::SnapshotInfo result = native_.snapshot(id, false);
    result.device_traces.resize(devices_.size());
    for (const auto& memory : devices_) {
      memory->add_segments(result.segments, id);
      if (history_.is_enabled()) {
        history_.record(History::Entry::SNAPSHOT, memory->device().index(), 0,
                        memory->statistics.allocated_bytes(), nullptr, id);
      }
    }
    if (include_traces) history_.copy_into(result);
    return result;
  }
  void recordHistory(bool enabled, caching::CreateContextFn recorder, std::size_t most_entries,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    history_.configure(enabled, recorder, most_entries, when, clear, skipped);
  }
  bool isHistoryEnabled() override { return history_.is_enabled(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    if (history_.is_enabled()) history_.annotate(c10::cuda::current_device(), fields);
  }
  void pushCompileContext(std::string& text) override { History::compile_contexts.push_back(text); }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }
  bool supportsUserMetadata() { return true; }  // NOLINT(modernize-use-override)
  void setUserMetadata(const std::string& text) override { History::user_metadata = text; }
  std::string getUserMetadata() override { return History::user_metadata; }
  History::Context getContextForPointer(const void* pointer) {  // NOLINT(modernize-use-override)
    return history_.context_of(pointer);
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native_.attachAllocatorTraceTracker(tracker);
    history_.attach(std::move(tracker));
  }

  // Private pools.

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                          std::shared_ptr<caching::CUDAAllocator> source) override {
    on(device).private_pools.retain(id, source != nullptr);
    if (is_foreign(device, id)) native_.createOrIncrefPool(device, id, std::move(source));
  }
  void beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                           std::function<bool(cudaStream_t)> filter) override {
    if (is_foreign(device, id)) native_.beginAllocateToPool(device, id, filter);
    on(device).private_pools.begin(id, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    if (is_foreign(device, id)) native_.endAllocateToPool(device, id);
    on(device).private_pools.end(id);
  }
  void releasePool(DeviceIndex device, MempoolId_t id) override {
    if (forked) return;
    if (is_foreign(device, id)) native_.releasePool(device, id);
    on(device).private_pools.release(id);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    return on(device).private_pools.uses(id);
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool lends) override {
    on(device).private_pools.lend_when_short(id, lends);
  }
  /// In an arena, splitting a block strands nothing, which is what this setting is there to avoid.
  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    if (is_foreign(device, id)) native_.setNoSplit(device, id);
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                const std::unordered_set<void*>& expected) override {
    const std::vector<moorage_block> live = on(device).live_blocks_in(arena_of(device, id));
    return live.size() == expected.size() && std::ranges::all_of(live, [&](const auto& block) {
             return expected.contains(block.pointer);
           });
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t id) override {
    auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->arena = arena_of(device, id);
    checkpoint->live = on(device).live_blocks_in(checkpoint->arena);
    return checkpoint;
  }
  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    const auto* checkpoint = dynamic_cast<const Checkpoint*>(state.get());
    TORCH_CHECK(checkpoint != nullptr, "this checkpoint was made by another allocator");
    DeviceMemory& memory = on(device);
    caching::CheckpointDelta delta;
    for (const moorage_block& block : memory.live_blocks_in(checkpoint->arena)) {
      memory.free(block);
      delta.ptrs_freed.push_back(block.pointer);
    }
    for (const moorage_block& block : checkpoint->live) {
      memory.claim(block);
      delta.dataptrs_allocd.emplace_back(block.pointer, block.pointer, delete_block,
                                         memory.device());
    }
    return delta;
  }

  // Other processes and devices.

  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    moorage_block block;
    const bool ours = moorage_block_get(pointer, &block, sizeof block) == MOORAGE_OK;
    return ours ? SharedBlocks::share(pointer) : native_.shareIpcHandle(pointer);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (!SharedBlocks::recognises(handle)) return native_.getIpcDevPtr(std::move(handle));
    return shared_blocks_.open(handle, c10::cuda::current_device());
  }
  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    native_.enablePeerAccess(device, owner);
    check(moorage_pool_allow_peer(on(owner).pool, device));
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device,
                          std::size_t bytes, cudaStream_t stream, bool peers) override {
    // Mapped pages are out of reach of a plain copy unless their device has granted access.
    if (peers || to_device == from_device) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  /// In a forked child, our locks may be held by threads that did not come along.
  static inline bool forked = false;

 private:
  DeviceMemory& on(DeviceIndex device) {
    if (device < 0 || static_cast<std::size_t>(device) >= devices_.size()) reject(device);
    return *devices_[static_cast<std::size_t>(device)];
  }
  /// Apart, so that `on` is small enough to be inlined.
  [[noreturn, gnu::noinline]] static void reject(int device) {
    TORCH_CHECK(false, "Invalid device argument ", device, ": did you call init?");
  }

  /// Whoever watches must hear of a free before another thread can be given the same address.
  [[nodiscard]] bool is_watched() const {
    return history_.is_wanted() || c10::impl::GPUTrace::get_trace() != nullptr ||
           c10::memoryProfilingEnabled();
  }

  bool is_foreign(DeviceIndex device, MempoolId_t id) {
    return on(device).private_pools.route_of(id).foreign;
  }

  moorage_arena arena_of(DeviceIndex device, MempoolId_t id) {
    const moorage_arena arena = on(device).private_pools.route_of(id).arena;
    TORCH_CHECK(arena != 0, "Could not find pool of id");
    return arena;
  }

  void* take(DeviceMemory& memory, std::size_t bytes, cudaStream_t stream, bool lasting,
             moorage_arena arena) {
    if (bytes == 0) return nullptr;
    std::string shortage;
    void* pointer = memory.allocate(bytes, stream, lasting, arena, shortage);
    if (pointer == nullptr) [[unlikely]] {
      refuse(memory, bytes, stream, shortage);
    }
    return pointer;
  }

  [[noreturn]] void refuse(DeviceMemory& memory, std::size_t bytes, cudaStream_t stream,
                           const std::string& shortage) {
    const c10::Device device = memory.device();
    const auto [free, total] = getMemoryInfo(device.index());
    memory.statistics.failed();
    if (history_.is_wanted()) {
      history_.record(History::Entry::OOM, device.index(), free, bytes, stream, {0, 0});
    }
    const caching::DeviceStats stats = memory.statistics.sample(memory.pool);
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(bytes),
                                     static_cast<std::size_t>(stats.allocated_bytes[0].current),
                                     static_cast<std::size_t>(stats.reserved_bytes[0].current),
                                     device);
    // Observers take the GIL, and may take a snapshot: no lock may be held.
    std::unique_lock lock{observers_mutex_};
    const std::vector<caching::OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    const auto allowed = static_cast<std::size_t>(memory.fraction() * static_cast<double>(total));
    for (const auto& observer : observers) observer(device.index(), bytes, allowed, free);
    // Libraries recognise the first sentence, full stop included.
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                     c10::CachingAllocator::format_size(bytes), ". ", shortage);
  }

  caching::CUDAAllocator& native_;
  std::atomic<bool> enabled_{true};
  History history_;
  std::vector<std::unique_ptr<DeviceMemory>> devices_;  ///< Filled once, as PyTorch starts CUDA.
  SharedBlocks shared_blocks_;
  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

Allocator* installed = nullptr;  // Never destroyed: tensors may be freed at any time during exit.

void delete_block(void* pointer) { installed->raw_delete(pointer); }

}  // namespace
}  // namespace moorage::torch_bridge

/// Null on success, or the reason why not.
extern "C" MOORAGE_API const char* moorage_torch_install() noexcept {
  using namespace moorage::torch_bridge;
  if (installed != nullptr) return nullptr;
  caching::CUDAAllocator* native = caching::get();
  if (native->initialized()) return "PyTorch had started CUDA already";
  installed = new (std::nothrow) Allocator{*native};
  if (installed == nullptr) return "there is no host memory left";
  pthread_atfork(nullptr, nullptr, [] { Allocator::forked = installed->initialized(); });
  caching::allocator.store(installed);
  // `torch.accelerator` looks in this second registry.
  c10::SetAllocator(c10::kCUDA, installed);
  return nullptr;
}
