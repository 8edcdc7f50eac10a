#include "guard/driver.hpp"

#include <array>

#include "base/files.hpp"
#include "base/text.hpp"
#include "records/process.hpp"

namespace moorage::guard {
namespace {

/// Calls one of the driver's functions, which it looks up at its first use.
template <typename Signature, typename... Arguments>
bool query(const char* symbol, std::atomic<void*>& cache, Arguments... arguments) {
  auto* function =
      reinterpret_cast<Signature*>(cached(cache, [&] { return driver_symbol(symbol); }));
  return function != nullptr && pass_on(function, arguments...) == CUDA_SUCCESS;
}

/// The loader's functions, as the guard calls them: each says whether it succeeded. cuda.h turns
/// some names into versioned ones, here and where they are used alike.
namespace calls {
#define MOORAGE_QUERY_required(text, name)                     \
  template <typename... Arguments>                             \
  bool name(Arguments... arguments) {                          \
    static constinit std::atomic<void*> cache{};               \
    return query<decltype(::name)>(text, cache, arguments...); \
  }
#define MOORAGE_QUERY_optional(text, name)
#define MOORAGE_QUERY__(text, name)
#define ROW(symbol, since, variant, loader, ...) MOORAGE_QUERY_##loader(#symbol, symbol)
#include "driver/table/entry_points.def"
#undef ROW
}  // namespace calls

}  // namespace

std::string device_uuid(CUdevice device) {
  CUuuid uuid{};
  if (!calls::cuDeviceGetUuid(&uuid, device)) return "";
  std::array<char, 256> name{};
  calls::cuDeviceGetName(name.data(), static_cast<int>(name.size() - 1), device);
  const bool slice = std::string_view{name.data()}.find(" MIG ") != std::string_view::npos;
  return (slice ? "MIG-" : "GPU-") + format_uuid(uuid.bytes);
}

bool is_visible(std::string_view uuid) {
  int count = 0;
  if (uuid.empty() || !calls::cuDeviceGetCount(&count)) return false;
  for (CUdevice device = 0; device < count; ++device) {
    if (status::same_device(device_uuid(device), uuid)) return true;
  }
  return false;
}

bool primary_context_is_closed(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  return calls::cuDevicePrimaryCtxGetState(device, &flags, &active) && active == 0;
}

CurrentContext current_context() {
  CurrentContext current;
  if (calls::cuCtxGetCurrent(&current.handle) && current.handle != nullptr)
    calls::cuCtxGetDevice(&current.device);
  return current;
}

CUdevice device_of(CUcontext context) {
  CUdevice device = -1;
  if (!calls::cuCtxPushCurrent(context)) return device;
  calls::cuCtxGetDevice(&device);
  calls::cuCtxPopCurrent(&context);
  return device;
}

bool may_be_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return !calls::cuStreamIsCapturing(stream, &status) || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool driver_is_running() {
  if (loaded_driver() == nullptr) return false;
  CUcontext context = nullptr;
  if (calls::cuCtxGetCurrent(&context)) return true;
  // An exiting driver answers nothing, but what a context mapped is still there.
  const std::string maps = read_regular_file("/proc/self/maps", 16 << 20).value_or("");
  return maps.find("/dev/nvidia-uvm") != std::string::npos;
}

}  // namespace moorage::guard
