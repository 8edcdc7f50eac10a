#include "guard/driver.hpp"

#include <array>

#include "base/files.hpp"
#include "base/text.hpp"
#include "records/process.hpp"

namespace moorage::guard {
namespace {

/// One of the driver's functions, looked up at its first use.
template <typename Signature>
struct Query {
  const char* symbol;
  std::atomic<void*> address{};

  template <typename... Arguments>
  bool operator()(Arguments... arguments) {
    auto* function =
        reinterpret_cast<Signature*>(cached(address, [&] { return driver_symbol(symbol); }));
    return function != nullptr && pass_on(function, arguments...) == CUDA_SUCCESS;
  }
};

// The first version gives a MIG slice its parent's UUID.
constinit Query<decltype(cuDeviceGetUuid)> ask_uuid{"cuDeviceGetUuid_v2"};
constinit Query<decltype(cuDeviceGetName)> ask_name{"cuDeviceGetName"};
constinit Query<decltype(cuDeviceGetCount)> ask_count{"cuDeviceGetCount"};
constinit Query<decltype(cuDevicePrimaryCtxGetState)> ask_state{"cuDevicePrimaryCtxGetState"};
constinit Query<decltype(cuCtxGetCurrent)> ask_context{"cuCtxGetCurrent"};
constinit Query<decltype(cuCtxGetDevice)> ask_device{"cuCtxGetDevice"};
constinit Query<decltype(cuCtxPushCurrent)> push_context{"cuCtxPushCurrent_v2"};
constinit Query<decltype(cuCtxPopCurrent)> pop_context{"cuCtxPopCurrent_v2"};
constinit Query<decltype(cuStreamIsCapturing)> ask_capture{"cuStreamIsCapturing"};

}  // namespace

std::string device_uuid(CUdevice device) {
  CUuuid uuid{};
  if (!ask_uuid(&uuid, device)) return "";
  std::array<char, 256> name{};
  ask_name(name.data(), static_cast<int>(name.size() - 1), device);
  const bool slice = std::string_view{name.data()}.find(" MIG ") != std::string_view::npos;
  return (slice ? "MIG-" : "GPU-") + format_uuid(uuid.bytes);
}

bool is_visible(std::string_view uuid) {
  int count = 0;
  if (uuid.empty() || !ask_count(&count)) return false;
  for (CUdevice device = 0; device < count; ++device) {
    if (status::same_device(device_uuid(device), uuid)) return true;
  }
  return false;
}

bool primary_context_is_closed(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  return ask_state(device, &flags, &active) && active == 0;
}

CurrentContext current_context() {
  CurrentContext current;
  if (ask_context(&current.handle) && current.handle != nullptr) ask_device(&current.device);
  return current;
}

CUdevice device_of(CUcontext context) {
  CUdevice device = -1;
  if (!push_context(context)) return device;
  ask_device(&device);
  pop_context(&context);
  return device;
}

bool may_be_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return !ask_capture(stream, &status) || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool driver_is_running() {
  if (loaded_driver() == nullptr) return false;
  CUcontext context = nullptr;
  if (ask_context(&context)) return true;
  // An exiting driver answers nothing, but what a context mapped is still there.
  const std::string maps = read_regular_file("/proc/self/maps", 16 << 20).value_or("");
  return maps.find("/dev/nvidia-uvm") != std::string::npos;
}

}  // namespace moorage::guard
