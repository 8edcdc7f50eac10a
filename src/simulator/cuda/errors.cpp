// The names of the results that the simulated driver gives, or that a test is likely to inject.

#include <algorithm>
#include <array>

#include "simulator/cuda/api.hpp"

namespace {

struct ResultText {
  CUresult result;
  const char* name;
  const char* description;
};

#define MOORAGE_RESULT(name, description) \
  ResultText { CUDA_##name, "CUDA_" #name, description }
constexpr std::array kResultTexts{
    MOORAGE_RESULT(SUCCESS, "no error"),
    MOORAGE_RESULT(ERROR_INVALID_VALUE, "invalid argument"),
    MOORAGE_RESULT(ERROR_OUT_OF_MEMORY, "out of memory"),
    MOORAGE_RESULT(ERROR_NOT_INITIALIZED, "initialization error"),
    MOORAGE_RESULT(ERROR_DEINITIALIZED, "driver shutting down"),
    MOORAGE_RESULT(ERROR_DEVICE_UNAVAILABLE, "device busy or unavailable"),
    MOORAGE_RESULT(ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    MOORAGE_RESULT(ERROR_INVALID_DEVICE, "invalid device ordinal"),
    MOORAGE_RESULT(ERROR_INVALID_CONTEXT, "invalid device context"),
    MOORAGE_RESULT(ERROR_ECC_UNCORRECTABLE, "uncorrectable ECC error"),
    MOORAGE_RESULT(ERROR_PEER_ACCESS_UNSUPPORTED, "no peer access between these devices"),
    MOORAGE_RESULT(ERROR_OPERATING_SYSTEM, "a system call failed"),
    MOORAGE_RESULT(ERROR_INVALID_HANDLE, "invalid resource handle"),
    MOORAGE_RESULT(ERROR_ILLEGAL_STATE, "not possible in the present state"),
    MOORAGE_RESULT(ERROR_NOT_FOUND, "named symbol not found"),
    MOORAGE_RESULT(ERROR_NOT_READY, "device not ready"),
    MOORAGE_RESULT(ERROR_ILLEGAL_ADDRESS, "illegal memory access"),
    MOORAGE_RESULT(ERROR_PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
    MOORAGE_RESULT(ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    MOORAGE_RESULT(ERROR_LAUNCH_FAILED, "launch failure"),
    MOORAGE_RESULT(ERROR_NOT_PERMITTED, "operation not permitted"),
    MOORAGE_RESULT(ERROR_NOT_SUPPORTED, "operation not supported"),
    MOORAGE_RESULT(ERROR_STREAM_CAPTURE_UNSUPPORTED, "not permitted during a capture"),
    MOORAGE_RESULT(ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error broke the capture"),
    MOORAGE_RESULT(ERROR_STREAM_CAPTURE_MERGE, "would merge two captures"),
    MOORAGE_RESULT(ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream"),
    MOORAGE_RESULT(ERROR_STREAM_CAPTURE_UNJOINED, "the capture has unjoined work"),
    MOORAGE_RESULT(ERROR_STREAM_CAPTURE_ISOLATION, "would depend on work outside the capture"),
    MOORAGE_RESULT(ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for a capture"),
    MOORAGE_RESULT(ERROR_CAPTURED_EVENT, "the event was recorded in a capture"),
    MOORAGE_RESULT(ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread"),
    MOORAGE_RESULT(ERROR_UNKNOWN, "unknown error"),
};
#undef MOORAGE_RESULT

CUresult describe(CUresult result, const char** text, const char* ResultText::* field) {
  if (text == nullptr) return CUDA_ERROR_INVALID_VALUE;
  const auto* found = std::ranges::find(kResultTexts, result, &ResultText::result);
  *text = found != kResultTexts.end() ? found->*field : nullptr;
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUresult cuGetErrorName(CUresult result, const char** name) {
  return describe(result, name, &ResultText::name);
}

CUresult cuGetErrorString(CUresult result, const char** description) {
  return describe(result, description, &ResultText::description);
}
