#pragma once

#include "device_memory.hpp"
#include "native_blocks.hpp"

namespace moorage::torch_bridge {

using c10::DeviceIndex;
using c10::MempoolId_t;

/// The deleter of every block, which calls `raw_delete`.
void delete_block(void* pointer);

/// The allocator's state, and its methods that make and free blocks.
class BlockMethods : public caching::CUDAAllocator {
 public:
  /// `native` keeps serving what cannot come from the pool; see PrivatePools.
  explicit BlockMethods(caching::CUDAAllocator& native)
      : native_{native}, native_caches_{native.name() == "native"} {}

  void init(int device_count) override {
    native_.init(device_count);
    // A program may set this after it has imported PyTorch.
    is_uncached_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    if (is_uncached_) enabled_ = false;
    if (native_caches_ && devices_.empty()) {
      native_.attachAllocatorTraceTracker([this](const auto& entry) { history_.adopt(entry); });
    }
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
    enabled_ = value && !is_uncached_;
  }
  [[nodiscard]] bool isEnabled() const override {
    return is_uncached_ ? native_.isEnabled() : enabled_.load();
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    // Most workers see one GPU, and need not call the driver to learn which is current (-1).
    const DeviceIndex device = devices_.size() == 1 ? 0 : -1;
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    DeviceMemory& memory = on(stream.device_index());
    cudaStream_t handle = stream.stream();
    const PrivatePools::Route route = memory.private_pools.route(handle);
    if (route.native || !enabled_.load(std::memory_order_relaxed)) {
      return adopt(native_.allocate(bytes));
    }
    // An external stream's id is its address, which is even; those of PyTorch's own are odd.
    void* pointer = take(memory, bytes, handle, (stream.id() & 1) != 0, route.arena);
    return {pointer, pointer, delete_block, stream.device()};
  }
  c10::DataPtr allocateWithAddress(std::size_t bytes,
                                   void* pointer) {  // NOLINT(modernize-use-override)
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    DeviceMemory& memory = on(stream.device_index());
    const PrivatePools::Route route = memory.private_pools.route(stream.stream());
    if (route.native || !enabled_) {
      c10::DataPtr data;
      [&](auto& native) {
        if constexpr (requires { native.allocateWithAddress(bytes, pointer); }) {
          data = native.allocateWithAddress(bytes, pointer);
        }
      }(native_);
      return adopt(std::move(data));
    }
    if (bytes == 0) return {nullptr, nullptr, delete_block, stream.device()};
    memory.allocate_at(pointer, bytes, stream.stream(), route.arena);
    return {pointer, pointer, delete_block, stream.device()};
  }
  void* raw_alloc(std::size_t bytes) override {
    return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream().stream());
  }
  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    DeviceMemory& memory = on(c10::cuda::current_device());
    const PrivatePools::Route route = memory.private_pools.route(stream);
    if (!route.native && enabled_) return take(memory, bytes, stream, false, route.arena);
    void* pointer = native_.raw_alloc_with_stream(bytes, stream);
    return adopt({pointer, pointer, native_.raw_deleter(), memory.device()}).release_context();
  }
  void raw_delete(void* pointer) override {
    if (pointer == nullptr || forked) return;
    if (native_blocks_.were_any() && free_if_native(pointer)) return;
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
    if (const auto origin = native_blocks_.find(data.get())) {
      // It accepts only its own deleter. With no context, this handle frees nothing.
      return native_.recordStream({data.get(), nullptr, origin->deleter, data.device()}, stream);
    }
    moorage_block block;
    check(moorage_block_get(data.get(), &block, sizeof block));
    if (block.device == stream.device_index() && block.stream == stream.stream()) return;
    check(moorage_record_peer_stream(data.get(), stream.stream(), stream.device_index()));
  }

  void* getBaseAllocation(void* pointer, std::size_t* bytes) override {
    moorage_block block;
    if (!is_in_pool(pointer, block)) return native_.getBaseAllocation(pointer, bytes);
    if (bytes != nullptr) *bytes = block.bytes;
    return pointer;
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    native_.attachOutOfMemoryObserver(observer);
    const std::lock_guard lock{observers_mutex_};
    observers_.push_back(std::move(observer));
  }
  /// Only the native allocator refuses ahead of a real shortage.
  using RejectionObserver =
      std::function<void(std::int64_t, std::size_t, std::size_t, std::size_t)>;
  // NOLINTNEXTLINE(modernize-use-override,performance-*)
  void attachOomRejectionObserver(RejectionObserver observer) {
    if (native_caches_) MOORAGE_IF_DECLARED(native_, attachOomRejectionObserver(observer));
  }

  /// In a forked child, our locks may be held by threads that did not come along.
  static inline bool forked = false;

 protected:
  DeviceMemory& on(DeviceIndex device) {
    if (device < 0 || static_cast<std::size_t>(device) >= devices_.size()) reject(device);
    return *devices_[static_cast<std::size_t>(device)];
  }

  bool is_in_pool(void* pointer, moorage_block& block) {
    return !native_blocks_.find(pointer) &&
           moorage_block_get(pointer, &block, sizeof block) == MOORAGE_OK;
  }

  /// Takes charge of a block that the native allocator has just made.
  [[gnu::noinline]] c10::DataPtr adopt(c10::DataPtr data) {
    if (data.get() == nullptr) return data;
    native_blocks_.add(data.get(), {data.device().index(), data.get_deleter()});
    absorb_native_figures(data.device().index());
    void* pointer = data.release_context();
    return {pointer, pointer, delete_block, data.device()};
  }

  void absorb_native_figures(DeviceIndex device) {
    if (native_caches_ && native_blocks_.were_any()) {
      on(device).statistics.absorb(native_.getDeviceStats(device));
    }
  }

  caching::CUDAAllocator& native_;
  const bool native_caches_;  ///< Otherwise it is the cudaMallocAsync backend, which can do little.
  NativeBlocks native_blocks_;
  History history_;
  std::vector<std::unique_ptr<DeviceMemory>> devices_;  ///< Filled once, as PyTorch starts CUDA.

 private:
  /// Apart, so that `on` is small enough to be inlined.
  [[noreturn, gnu::noinline]] static void reject(int device) {
    TORCH_CHECK(false, "Invalid device argument ", device, ": did you call init?");
  }

  /// Whoever watches must hear of a free before another thread can be given the same address.
  [[nodiscard]] bool is_watched() const {
    return history_.is_wanted() || c10::impl::GPUTrace::get_trace() != nullptr ||
           c10::memoryProfilingEnabled();
  }

  [[gnu::noinline]] bool free_if_native(void* pointer) {
    const auto origin = native_blocks_.remove(pointer);
    if (!origin) return false;
    origin->deleter(pointer);
    absorb_native_figures(origin->device);
    return true;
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
      history_.record(History::Entry::OOM, device.index(), free, bytes, stream, {0, 0},
                      history_.gather(History::Entry::OOM));
    }
    const Statistics::Totals totals = memory.statistics.sample(memory.pool);
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(bytes), totals.allocated,
                                     totals.reserved, device);
    // Observers take the GIL, and may take a snapshot: no lock may be held.
    std::unique_lock lock{observers_mutex_};
    const std::vector<caching::OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    const auto allowed = static_cast<std::size_t>(memory.fraction() * static_cast<double>(total));
    for (const auto& observer : observers) observer(device.index(), bytes, allowed, free);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes < std::size_t{1} << 60,
                     "CUDA out of memory. Tried to allocate more than 1EB memory.");
    // Libraries recognise these words of PyTorch's, full stops included.
    using c10::CachingAllocator::format_size;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                     format_size(bytes), ". GPU ", static_cast<int>(device.index()),
                     " has a total capacity of ", format_size(total), ". ", shortage);
  }

  std::atomic<bool> enabled_{true};  ///< Otherwise the native allocator serves everything.
  bool is_uncached_ = false;
  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace moorage::torch_bridge
