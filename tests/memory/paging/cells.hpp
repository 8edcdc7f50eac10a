#pragma once

#include <atomic>
#include <vector>

#include "driver/fixture.hpp"
#include "moorage/simulator.h"

/// Repeats a call of the program's own that an injected fault may hit.
#define PERSIST(call) moorage::testing::persist([&] { return call; }, #call)

namespace moorage::testing {

constexpr CUresult kInjected = CUDA_ERROR_OPERATING_SYSTEM;

template <typename Call>
void persist(Call call, const char* text) {
  CUresult result = call();
  for (int tries = 0; result == kInjected && tries < 100; ++tries) result = call();
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_DEINITIALIZED) {
    for (;;) pause();  // Another thread is ending the process.
  }
  throw Error{std::string{text} + " gave " + std::to_string(result) + "; " +
              moorage_sim_last_violation()};
}

/// Numbers of 8 bytes, evenly spread over a range. Kernels reach the whole range and use only the
/// cells, so that a test can be large without being slow.
struct Cells {
  CUdeviceptr address = 0;
  std::uint64_t stride = 0;
  std::uint64_t count = 0;

  [[nodiscard]] std::uint64_t bytes() const { return (count - 1) * stride + 8; }
  [[nodiscard]] CUdeviceptr at(std::uint64_t index) const { return address + index * stride; }
};

/// Calls `use` for each cell, as a kernel that makes several passes would: moving its pages pays.
template <typename Use>
void for_each_cell(const Cells& cells, bool writes, Use use) {
  for (int pass = 0; pass < 8; ++pass) {
    const void* reached = writes ? moorage_sim_write(cells.address, cells.bytes())
                                 : moorage_sim_read(cells.address, cells.bytes());
    if (reached == nullptr) return;
  }
  for (std::uint64_t index = 0; index < cells.count; ++index) {
    use(*reinterpret_cast<std::uint64_t*>(cells.at(index)), index);
  }
}

// Each of these is a kernel and its arguments. `change` is its effect on one cell.

struct Fill {
  Cells cells;
  std::uint64_t key;

  void change(std::uint64_t& cell, std::uint64_t index) const {
    cell = (key << 24 | index) * 0x9e3779b97f4a7c15;
  }
  void run() const {
    for_each_cell(cells, true, [&](auto& cell, auto index) { change(cell, index); });
  }
};

struct Stir {
  Cells cells;
  std::uint64_t amount;

  void change(std::uint64_t& cell, std::uint64_t /*index*/) const { cell = cell * 3 + amount; }
  void run() const {
    for_each_cell(cells, true, [&](auto& cell, auto index) { change(cell, index); });
  }
};

/// Stirs cells that its arguments do not name: `stir` has the address of their address.
struct StirThrough {
  Stir stir;
  std::uint64_t mask;

  void run() const {
    const void* entry = moorage_sim_read(stir.cells.address, 8);
    if (entry == nullptr) return;
    Stir found = stir;
    found.cells.address = *static_cast<const CUdeviceptr*>(entry) ^ mask;
    found.run();
  }
};

struct Store {
  CUdeviceptr address;
  std::uint64_t value;

  void run() const {
    for_each_cell({address, 8, 1}, true, [&](auto& cell, auto) { cell = value; });
  }
};

/// Only reads.
struct Expect {
  static inline std::atomic<std::uint64_t> failures{0};
  Cells cells;
  std::uint64_t digest;

  static std::uint64_t fold(std::uint64_t digest, std::uint64_t cell) { return digest * 31 + cell; }
  void run() const {
    std::uint64_t found = 0;
    std::uint64_t seen = 0;
    for_each_cell(cells, false, [&](auto& cell, auto) {
      found = fold(found, cell);
      ++seen;
    });
    if (seen > 0 && found != digest) ++failures;
  }
};

enum class Route { plain, packed, extended, cooperative };

template <typename Kernel>
void launch(Kernel kernel, CUstream stream, Route route = Route::plain) {
  static const auto handles = [] {
    const auto body = [](const void* data) { static_cast<const Kernel*>(data)->run(); };
    const std::size_t size = sizeof(Kernel);
    std::array<void*, 2> made{};
    moorage_sim_function(body, &size, 1, made.data());
    moorage_sim_kernel(body, &size, 1, &made[1]);
    return std::pair{static_cast<CUfunction>(made[0]), static_cast<CUfunction>(made[1])};
  }();
  const auto [function, other_handle] = handles;
  void* parameter = &kernel;
  std::size_t bytes = sizeof kernel;
  std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, &kernel, CU_LAUNCH_PARAM_BUFFER_SIZE,
                             &bytes, CU_LAUNCH_PARAM_END};
  const CUlaunchConfig config{1024, 1, 1, 256, 1, 1, 0, stream, nullptr, 0};
  switch (route) {
    case Route::plain:
      return PERSIST(
          cuLaunchKernel(function, 1024, 1, 1, 256, 1, 1, 0, stream, &parameter, nullptr));
    case Route::packed:
      return PERSIST(
          cuLaunchKernel(function, 1024, 1, 1, 256, 1, 1, 0, stream, nullptr, extra.data()));
    case Route::extended:
      return PERSIST(cuLaunchKernelEx(&config, other_handle, &parameter, nullptr));
    case Route::cooperative:
      return PERSIST(
          cuLaunchCooperativeKernel(function, 1024, 1, 1, 256, 1, 1, 0, stream, &parameter));
  }
}

/// A block's cells, and what they must hold when the work queued so far is done.
struct Array {
  /// The cells from `first` up to `last`, or to the end.
  struct Part {
    std::uint64_t first = 0;
    std::uint64_t last = UINT64_MAX;
  };

  Cells cells;
  std::vector<std::uint64_t> model = std::vector<std::uint64_t>(cells.count);

  [[nodiscard]] Cells cells_of(Part part) const {
    return {cells.at(part.first), cells.stride, std::min(part.last, cells.count) - part.first};
  }

  template <typename Kernel>
  void note(const Kernel& kernel) {
    const std::uint64_t first = (kernel.cells.address - cells.address) / cells.stride;
    for (std::uint64_t at = 0; at < kernel.cells.count; ++at) kernel.change(model[first + at], at);
  }

  template <typename Kernel>
  void apply(const Kernel& kernel, CUstream stream, Route route = Route::plain) {
    launch(kernel, stream, route);
    note(kernel);
  }

  void stir(CUstream stream = nullptr) { apply(Stir{cells, 1}, stream); }

  /// `entry` holds the array's address, XORed with `mask`.
  void stir_through(CUdeviceptr entry, std::uint64_t mask, CUstream stream) {
    launch(StirThrough{{{entry, cells.stride, cells.count}, 5}, mask}, stream);
    note(Stir{cells, 5});
  }

  void expect(Part part, CUstream stream) const {
    Expect kernel{cells_of(part), 0};
    for (std::uint64_t at = 0; at < kernel.cells.count; ++at) {
      kernel.digest = Expect::fold(kernel.digest, model[part.first + at]);
    }
    launch(kernel, stream);
  }
};

}  // namespace moorage::testing
