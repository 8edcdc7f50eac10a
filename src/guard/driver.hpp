#pragma once

#include <cuda.h>

#include <atomic>
#include <string>
#include <utility>

#include "guard/loader.hpp"

// The guard's own calls to the driver.

namespace moorage::guard {

/// Set while a call that the guard has seen is on its way to the driver. Calls that pass through
/// the guard again meanwhile come from the driver or from another preloaded library.
inline constinit thread_local bool inside_driver = false;

/// For a thread that will never return from the driver call that it is in, if it is in one.
void abandon_driver_call() noexcept;

/// The frame of `pass_on`. `function` comes last, so that the arguments stay in their registers.
///
/// If the thread is cancelled, the unwinder is the program's, and a destructor of ours would call
/// the guard's own copy, which cannot read its state. So the frame has a personality routine that
/// needs no unwinder.
template <typename Function, typename... Arguments>
[[gnu::noinline]] CUresult call_inside_driver(Arguments... arguments, Function function) {
  asm(".cfi_personality 0x1b, moorage_unwind_driver_call");  // DW_EH_PE_pcrel | DW_EH_PE_sdata4
  const bool was_inside = std::exchange(inside_driver, true);
  const CUresult result = function(arguments...);
  inside_driver = was_inside;
  return result;
}

/// Calls on to the driver, in which the thread may be cancelled.
template <typename Function, typename... Arguments>
[[gnu::always_inline]] inline CUresult pass_on(Function function, Arguments... arguments) {
  return call_inside_driver<Function, Arguments...>(arguments..., function);
}

/// As nvidia-smi writes it; empty if the driver does not say.
[[nodiscard]] std::string device_uuid(CUdevice device);
/// Whether this process can see the device.
[[nodiscard]] bool is_visible(std::string_view uuid);
/// False also if the driver does not say.
[[nodiscard]] bool primary_context_is_closed(CUdevice device);

struct CurrentContext {
  CUcontext handle = nullptr;
  CUdevice device = -1;
};
[[nodiscard]] CurrentContext current_context();
/// -1 if the driver does not say.
[[nodiscard]] CUdevice device_of(CUcontext context);

/// True also if the driver does not say.
[[nodiscard]] bool may_be_capturing(CUstream stream);

/// Whether a library that was opened with `dlmopen` has a copy of the driver to itself.
[[nodiscard]] bool has_driver_in_other_namespace();
/// Whether the driver has been initialised, found without initialising it.
[[nodiscard]] bool driver_is_running();

}  // namespace moorage::guard
