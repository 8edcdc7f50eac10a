#pragma once

#include "guard/behaviours.hpp"

namespace moorage::guard {

/// For the waits at which the driver's mempools release what their thresholds do not keep.
template <typename... Arguments>
CUresult synchronize(Real<Arguments...> real, Arguments... arguments) {
  const CUresult result = pass_on(real, arguments...);
  if (result == CUDA_SUCCESS) ask<&MemoryServer::synchronized>(server_to_ask());
  return result;
}

}  // namespace moorage::guard
