#include "pool/device.hpp"

#include <fmt/core.h>

#include "base/text.hpp"
#include "status/guard_link.hpp"

namespace moorage::pool {

Device::Device(int ordinal) : ordinal_{ordinal} {
  const Cuda& driver = cuda();
  driver.check(driver.cuInit(0), "starting CUDA");
  driver.check(driver.cuDeviceGet(&handle_, ordinal), fmt::format("finding GPU {}", ordinal));
  driver.check(driver.cuDeviceTotalMem(&total_bytes_, handle_), "reading the GPU's size");
  driver.check(driver.cuDevicePrimaryCtxRetain(&context_, handle_),
               fmt::format("opening a context on GPU {}", ordinal));
}

Device::~Device() { cuda().cuDevicePrimaryCtxRelease(handle_); }

void Device::adopt_thread() const {
  CUcontext current = nullptr;
  if (ordinal_ == 0 && cuda().cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == nullptr) {
    cuda().cuCtxSetCurrent(context_);
  }
}

CUmemLocation Device::location() const {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = ordinal_;
  return location;
}

std::uint64_t Device::free_bytes() const {
  std::size_t free = 0;
  std::size_t total = 0;
  cuda().check(cuda().cuMemGetInfo(&free, &total), "reading the GPU's free memory");
  return free;
}

int Device::attribute(CUdevice_attribute which, int fallback) const {
  int value = 0;
  return cuda().cuDeviceGetAttribute(&value, which, handle_) == CUDA_SUCCESS ? value : fallback;
}

std::string Device::uuid() const {
  CUuuid id{};
  cuda().check(cuda().cuDeviceGetUuid(&id, handle_), "reading the GPU's UUID");
  return format_uuid(id.bytes);
}

Device::Scope::Scope(const Device& device) {
  cuda().check(cuda().cuCtxPushCurrent(device.context_), "entering the GPU's context");
  cuda().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  if (const GuardLink* guard = guard_link()) was_marked_ = guard->mark_pool_thread(true);
}

Device::Scope::~Scope() {
  if (const GuardLink* guard = guard_link()) guard->mark_pool_thread(was_marked_);
  cuda().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  CUcontext popped = nullptr;
  cuda().cuCtxPopCurrent(&popped);
}

Device::Current::Current(const Device& device) {
  CUcontext current = nullptr;
  cuda().cuCtxGetCurrent(&current);
  if (current == device.context_) return;
  cuda().check(cuda().cuCtxPushCurrent(device.context_), "entering the GPU's context");
  pushed_ = true;
}

Device::Current::~Current() {
  CUcontext popped = nullptr;
  if (pushed_) cuda().cuCtxPopCurrent(&popped);
}

bool may_be_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return cuda().cuStreamIsCapturing(stream, &status) != CUDA_SUCCESS ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace moorage::pool
