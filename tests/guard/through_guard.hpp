#pragma once

#include "guard/entry_points.hpp"
#include "guard/virtual_memory.hpp"

namespace moorage::guard {

/// The driver's function as a program gets it with the guard preloaded.
template <typename Signature>
Signature* through_guard(const char* symbol, Signature* real) {
  return reinterpret_cast<Signature*>(guarded(symbol, reinterpret_cast<void*>(real)));
}
#define GUARDED(symbol) through_guard(#symbol, symbol)

}  // namespace moorage::guard
