#pragma once

#include "driver/gpu/gate.hpp"

namespace moorage::gpu {

using PrimaryPass = ContextPass;

}  // namespace moorage::gpu
