#pragma once

#include "guard/loader.hpp"

#define MOORAGE_INTERPOSE extern "C" [[gnu::visibility("default")]]

namespace moorage::guard {

/// The C library's function that one of the guard's hides, or another preloaded library's.
template <typename Signature>
struct Next {
  const char* name;
  std::atomic<void*> address{};

  Signature* get() {
    return reinterpret_cast<Signature*>(cached(address, [&] { return next_symbol(name); }));
  }
};

}  // namespace moorage::guard
