#pragma once

#include "block_methods.hpp"

namespace moorage::torch_bridge {

/// Adds the methods for amounts, statistics, snapshots and the history.
class ReportMethods : public BlockMethods {
 public:
  using BlockMethods::BlockMethods;

  void cacheInfo(DeviceIndex device, std::size_t* largest) override {
    *largest = on(device).available();
  }
  double getMemoryFraction(DeviceIndex device) override { return on(device).fraction(); }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    on(device).set_fraction(fraction);
    if (native_caches_) native_.setMemoryFraction(fraction, device);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native_.getExpandableSegmentSizes(device);
  }

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    DeviceMemory& memory = on(device);
    // Also those of the cudaMallocAsync backend, which are too slow to follow block by block.
    if (native_blocks_.were_any()) memory.statistics.absorb(native_.getDeviceStats(device));
    caching::DeviceStats stats = memory.statistics.report(memory.pool);
    memory.private_pools.for_each_reserved([&](MempoolId_t id, const auto& reserved) {
      MOORAGE_IF_DECLARED(stats, reserved_bytes_by_private_pools.emplace(id, reserved));
    });
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    DeviceMemory& memory = on(device);
    if (native_caches_) native_.resetAccumulatedStats(device);
    absorb_native_figures(device);
    memory.statistics.reset_accumulated(memory.pool);
    memory.private_pools.for_each_reserved([](MempoolId_t, auto& reserved) {
      for (auto& stat : reserved) stat.reset_accumulated();
    });
  }
  void resetPeakStats(DeviceIndex device) override {
    DeviceMemory& memory = on(device);
    if (native_caches_) native_.resetPeakStats(device);
    absorb_native_figures(device);
    memory.statistics.reset_peaks(memory.pool);
    memory.private_pools.for_each_reserved([](MempoolId_t, auto& reserved) {
      for (auto& stat : reserved) stat.reset_peak();
    });
  }

  caching::SnapshotInfo snapshot(MempoolId_t id, bool include_traces) override {
    // The native one brings the settings, and its own segments.
    caching::SnapshotInfo result = native_.snapshot(id, false);
    result.device_traces.resize(devices_.size());
    for (const auto& memory : devices_) {
      for (caching::SegmentInfo& segment : memory->survey()) {
        const MempoolId_t owner = segment.owner_private_pool_id;
        // Whoever made its owner turn native would register this segment, and never hear of its
        // end.
        if ((id == MempoolId_t{0, 0} || id == owner) &&
            !memory->private_pools.route_of(owner).native) {
          result.segments.push_back(std::move(segment));
        }
      }
      if (history_.is_enabled()) {
        history_.record(History::Entry::SNAPSHOT, memory->device().index(), 0,
                        memory->statistics.allocated_bytes(), nullptr, id, nullptr);
      }
    }
    std::ranges::sort(result.segments, {}, [](const caching::SegmentInfo& segment) {
      return std::pair{segment.device, segment.address};
    });
    if (include_traces) history_.copy_into(result);
    return result;
  }

  void recordHistory(bool enabled, caching::CreateContextFn recorder, std::size_t most_entries,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    // The history then starts from the segments that exist.
    if (enabled && !history_.is_enabled()) {
      for (const auto& memory : devices_) memory->survey();
    }
    history_.configure(enabled, recorder, most_entries, when, clear, skipped);
    // It gathers the stacks of its own blocks, and hands each entry over.
    if (native_caches_) native_.recordHistory(enabled, recorder, 1, when, clear, {});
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
    History::Context context = history_.context_of(pointer);
    [&](auto& native) {
      if constexpr (requires { native.getContextForPointer(pointer); }) {
        if (!context) context = native.getContextForPointer(pointer);
      }
    }(native_);
    return context;
  }
  void annotateMemory(const void* pointer,
                      const std::string& text) {  // NOLINT(modernize-use-override)
    moorage_block block;
    if (!is_in_pool(const_cast<void*>(pointer), block)) {
      return MOORAGE_IF_DECLARED(native_, annotateMemory(pointer, text));
    }
    const auto device = static_cast<DeviceIndex>(block.device);
    const auto action = c10::CachingDeviceAllocator::parseTraceEntryAction("annotate");
    History::Entry entry{action,
                         device,
                         reinterpret_cast<std::size_t>(pointer),
                         block.requested_bytes,
                         block.stream,
                         on(device).private_pools.id_of(block.arena),
                         c10::getApproximateTime(),
                         history_.gather(action)};
    entry.user_metadata_ = text;
    history_.adopt(entry);
  }
};

}  // namespace moorage::torch_bridge
