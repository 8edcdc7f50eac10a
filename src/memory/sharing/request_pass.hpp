#pragma once

#include <string>

#include "driver/gpu/context.hpp"
#include "driver/gpu/gate.hpp"

namespace moorage::peers {

/// False if requests are paused. An error ends the request, and becomes `fault`.
template <typename Action>
bool as_request(Action action, std::string& fault) {
  const gpu::Pass pass{gpu::Passes::request};
  const bool may_begin = static_cast<bool>(pass);
  try {
    if (may_begin) action();
  } catch (const std::exception& error) {
    gpu::if_possible([&] { fault = error.what(); });
  }
  return may_begin;
}

}  // namespace moorage::peers
