#include "guard/allocation_hooks.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "guard/behaviours.hpp"
#include "guard/entry_points.hpp"

namespace moorage::guard {
namespace {

/// The functions that have been given out for one symbol, and how the code of each began.
/// Thread-safe, and takes no lock.
class GivenOut {
 public:
  void add(void* function) {
    if (std::ranges::count(entries_, function, function_of) > 0) return;
    const std::size_t index = count_++;
    if (index >= entries_.size()) return;
    std::memcpy(entries_[index].code.data(), function, kCodeBytes);
    entries_[index].function = function;
  }

  /// One whose code has changed since, or null.
  [[nodiscard]] void* hooked() const {
    for (const Entry& entry : entries_) {
      void* function = entry.function;
      if (function != nullptr && std::memcmp(entry.code.data(), function, kCodeBytes) != 0) {
        return function;
      }
    }
    return nullptr;
  }

 private:
  /// Enough for a landing pad and the start of a jump, on x86-64 and AArch64.
  static constexpr std::size_t kCodeBytes = 8;
  struct Entry {
    std::atomic<void*> function;  ///< Set after `code`.
    std::array<unsigned char, kCodeBytes> code;
  };
  static void* function_of(const Entry& entry) { return entry.function; }

  std::array<Entry, 16> entries_{};
  std::atomic<std::size_t> count_{0};
};

constinit GivenOut given_to_allocate;
constinit GivenOut given_to_free;

}  // namespace

void note_given_out(std::string_view symbol, void* function) noexcept {
  if (symbol == "cuMemAlloc_v2") given_to_allocate.add(function);
  if (symbol == "cuMemFree_v2") given_to_free.add(function);
}

bool is_allocation_hooked() noexcept { return given_to_allocate.hooked() != nullptr; }

bool ask_allocation_hook(std::uint64_t bytes) noexcept {
  const auto take = reinterpret_cast<Real<CUdeviceptr*, size_t>>(given_to_allocate.hooked());
  // Both calls would ruin a capture.
  if (take == nullptr || is_any_capture_open) return false;
  void* give = given_to_free.hooked();
  if (give == nullptr) give = guarded("cuMemFree_v2", driver_symbol("cuMemFree_v2"));
  CUdeviceptr address = 0;
  return give != nullptr && take(&address, bytes) == CUDA_SUCCESS &&
         reinterpret_cast<Real<CUdeviceptr>>(give)(address) == CUDA_SUCCESS;
}

}  // namespace moorage::guard
