// An RMM memory resource on the shared pool, compiled against the installed RMM (26.10).
// RMM's own way in from Python takes the GIL on every call, which deadlocks C++ threads.
#include <deque>
#include <moorage/resource.hpp>
#include <optional>
#include <rmm/error.hpp>
#include <rmm/resource_ref.hpp>

namespace {

/// Differs from moorage's only in the exception, which RMM's users catch by type.
class Resource : public moorage::resource {
 public:
  explicit Resource(int device) : resource{"rmm", device} {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): resources are used by value.
  void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment) const {
    return translated([&] { return resource::allocate(stream, bytes, alignment); });
  }
  void* allocate_sync(std::size_t bytes, std::size_t alignment) const {
    return translated([&] { return resource::allocate_sync(bytes, alignment); });
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  template <typename Allocate>
  static void* translated(Allocate allocate) {
    try {
      return allocate();
    } catch (const moorage::out_of_memory& error) {
      throw rmm::out_of_memory{error.what()};
    }
  }
};

/// The one data member of RMM's Python class `DeviceMemoryResource`.
using Slot = std::optional<std::optional<rmm::device_async_resource_ref>>;

}  // namespace

/// Points the slot, which is `slot_bytes` long, at the pool of `device`. Needs the GIL.
/// Null on success, or the reason why not.
extern "C" MOORAGE_API const char* moorage_rmm_bind(void* slot, std::size_t slot_bytes,
                                                    int device) noexcept {
  if (slot_bytes != sizeof(Slot)) return "RMM's Python class has an unknown layout";
  try {
    // Never destroyed: buffers may be freed at any time during exit.
    static auto* const resources = new std::deque<Resource>;
    static_cast<Slot*>(slot)->emplace(resources->emplace_back(device));
    return nullptr;
  } catch (const std::exception&) {
    return moorage_last_error();
  }
}
