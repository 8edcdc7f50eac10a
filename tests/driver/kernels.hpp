#pragma once

#include <dlfcn.h>

#include <array>

#include "driver/fixture.hpp"
#include "moorage/simulator.h"

/// A control of the simulator, or null on a real driver.
#define CONTROL(name) \
  reinterpret_cast<decltype(&(name))>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

namespace moorage::testing {

/// The arguments of `add_through()`.
struct AddThrough {
  std::uint32_t amount = 0;
  CUdeviceptr table = 0;
};

/// A kernel for any driver. It adds `amount` to the 32-bit number whose address is at `table`.
inline CUfunction add_through() {
  if (const auto make = CONTROL(moorage_sim_function)) {
    const auto body = [](const void* data) {
      const auto& [amount, table] = *static_cast<const AddThrough*>(data);
      const auto* entry = static_cast<const CUdeviceptr*>(CONTROL(moorage_sim_read)(table, 8));
      if (entry == nullptr) return;
      if (void* sum = CONTROL(moorage_sim_write)(*entry, 4)) {
        *static_cast<std::uint32_t*>(sum) += amount;
      }
    };
    void* made = nullptr;
    EXPECT_EQ(make(body, std::array<std::size_t, 2>{4, 8}.data(), 2, &made), 0);
    return static_cast<CUfunction>(made);
  }
  constexpr const char* ptx = R"(
    .version 7.0
    .target sm_75
    .address_size 64
    .visible .entry add_through(.param .u32 amount, .param .u64 table) {
      .reg .u32 %r<2>;
      .reg .u64 %rd<2>;
      ld.param.u32 %r0, [amount];
      ld.param.u64 %rd0, [table];
      ld.u64 %rd1, [%rd0];
      atom.add.u32 %r1, [%rd1], %r0;
      ret;
    })";
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  EXPECT_OK(DRIVER(cuModuleLoadData)(&module, ptx));
  EXPECT_OK(DRIVER(cuModuleGetFunction)(&function, module, "add_through"));
  return function;
}

inline CUresult launch(CUfunction function, CUstream stream, AddThrough arguments) {
  std::array<void*, 2> parameters{&arguments.amount, &arguments.table};
  return DRIVER(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters.data(), nullptr);
}

}  // namespace moorage::testing
