#include "runtime/native/answer.hpp"

#include <unistd.h>

#include "base/files.hpp"
#include "driver/table/cuda.hpp"
#include "memory/pool/accounts/misuse.hpp"
#include "memory/pool/accounts/shortage.hpp"
#include "runtime/process/messages.hpp"
#include "runtime/process/process_observer.hpp"

namespace moorage::native {
namespace {

/// A result code has no room for the reason.
void tell_once(std::atomic<bool>& was_told, const std::exception& error) {
  if (was_told.exchange(true)) return;
  const std::string text = runtime::message_of(error);
  write_quietly(STDERR_FILENO, (text.starts_with("moorage") ? "" : "moorage: ") + text + '\n');
}

}  // namespace

CUresult result_of(const std::exception& error) noexcept try {
  const Shield shield;
  static constinit std::atomic<bool> told_of_limit{false};
  static constinit std::atomic<bool> told_of_failure{false};
  if (const auto* refusal = dynamic_cast<const CudaError*>(&error)) return refusal->result();
  if (dynamic_cast<const pool::Misuse*>(&error) != nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (const auto* shortage = dynamic_cast<const pool::Shortage*>(&error)) {
    // Programs probe for a size that fits, and would meet a full GPU without us too. With
    // --lines the user has asked to be told.
    if (shortage->wanted <= shortage->device_free + shortage->stranded ||
        runtime::tracker_of(shortage->observer) != nullptr) {
      tell_once(told_of_limit, error);
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  tell_once(told_of_failure, error);
  return CUDA_ERROR_NOT_SUPPORTED;
} catch (const std::exception&) {
  return CUDA_ERROR_OUT_OF_MEMORY;
}

}  // namespace moorage::native
