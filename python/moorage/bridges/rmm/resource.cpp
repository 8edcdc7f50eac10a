// An RMM memory resource on the shared pool, compiled against the installed RMM (26.10).
// RMM's own way in from Python takes the GIL on every call, which deadlocks C++ threads.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <moorage/resource.hpp>
#include <optional>
#include <rmm/cuda_stream_view.hpp>
#include <rmm/error.hpp>
#include <rmm/resource_ref.hpp>
#include <string_view>

namespace {

/// Whether RMM, or a library that may allocate through it, runs the work of stream 0 on the calling
/// thread's own stream. _streams.py has the same list.
bool has_per_thread_users() {
  const auto is_set = [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0' && std::string_view{value} != "0";
  };
  return rmm::cuda_stream_view{}.is_per_thread_default() ||
         std::ranges::any_of(std::array{"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM",
                                        "NUMBA_CUDA_PER_THREAD_DEFAULT_STREAM",
                                        "CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"},
                             is_set);
}

/// Differs from moorage's in its streams, and in the exception, which RMM's users catch by type.
class Resource : public moorage::resource {
 public:
  /// Unless it `is_ordered`, its blocks may be used on any stream, as those of `cudaMalloc` may.
  Resource(const char* library, int device, bool is_ordered)
      : resource{library, device}, is_ordered_{is_ordered} {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): resources are used by value.
  void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment) const {
    return translated([&] { return resource::allocate(as_meant(stream), bytes, alignment); });
  }
  void deallocate(cuda::stream_ref stream, void* pointer, std::size_t bytes,
                  std::size_t alignment) const noexcept {
    resource::deallocate(as_meant(stream), pointer, bytes, alignment);
  }
  void* allocate_sync(std::size_t bytes, std::size_t alignment) const {
    return translated([&] { return resource::allocate_sync(bytes, alignment); });
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  /// RMM does not say who is calling, so a stream 0 whose meaning is in doubt counts as any stream.
  [[nodiscard]] cuda::stream_ref as_meant(cuda::stream_ref stream) const {
    // Asked at first use, because a program may set those variables after importing RMM.
    static const bool is_in_doubt = has_per_thread_users();
    const bool is_any = !is_ordered_ || (is_in_doubt && stream.get() == nullptr);
    return is_any ? cuda::stream_ref{MOORAGE_STREAM_ANY} : stream;
  }

  template <typename Allocate>
  static void* translated(Allocate allocate) {
    try {
      return allocate();
    } catch (const moorage::out_of_memory& error) {
      throw rmm::out_of_memory{error.what()};
    }
  }

  bool is_ordered_;
};

/// The one data member of RMM's Python class `DeviceMemoryResource`.
using Slot = std::optional<std::optional<rmm::device_async_resource_ref>>;

}  // namespace

/// Points the slot, which is `slot_bytes` long, at the pool of `device`. Needs the GIL.
/// Null on success, or the reason why not.
extern "C" MOORAGE_API const char* moorage_rmm_bind(void* slot, std::size_t slot_bytes,
                                                    const char* library, int device,
                                                    bool is_ordered) noexcept {
  if (slot_bytes != sizeof(Slot)) return "RMM's Python class has an unknown layout";
  try {
    // Never destroyed: buffers may be freed at any time during exit.
    static auto* const resources = new std::deque<Resource>;
    static_cast<Slot*>(slot)->emplace(resources->emplace_back(library, device, is_ordered));
    return nullptr;
  } catch (const std::exception&) {
    return moorage_last_error();
  }
}
