#pragma once

#include <cstring>
#include <map>
#include <mutex>
#include <string_view>

#include "pool_access.hpp"

namespace moorage::torch_bridge {

/// Tensors sent through `torch.multiprocessing`. PyTorch carries a handle as an opaque string.
class SharedBlocks {
 public:
  static caching::ShareableHandle share(void* pointer) {
    moorage_ticket ticket;
    check(moorage_export(pointer, &ticket));
    return {
        0, std::string{kPrefix}.append(reinterpret_cast<const char*>(ticket.bytes), sizeof ticket)};
  }

  [[nodiscard]] static bool recognises(const std::string& handle) {
    return handle.starts_with(kPrefix) && handle.size() == kPrefix.size() + sizeof(moorage_ticket);
  }

  /// A block that arrives twice is mapped once, so that its tensors compare as aliases.
  std::shared_ptr<void> open(const std::string& handle, c10::DeviceIndex device) {
    const std::lock_guard lock{mutex_};
    std::erase_if(opened_, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<void>& known = opened_[{handle, device}];
    if (std::shared_ptr<void> block = known.lock()) return block;

    moorage_ticket ticket;
    std::memcpy(ticket.bytes, handle.data() + kPrefix.size(), sizeof ticket);
    void* pointer = nullptr;
    check(moorage_import(&ticket, device, &pointer));
    std::shared_ptr<void> block{pointer, moorage_import_close};
    known = block;
    return block;
  }

 private:
  /// The native allocator reads the first byte as a format version, and refuses this one.
  static constexpr std::string_view kPrefix = "moorage";

  std::mutex mutex_;
  std::map<std::pair<std::string, c10::DeviceIndex>, std::weak_ptr<void>> opened_;
};

}  // namespace moorage::torch_bridge
