#include "guard/entry_points.hpp"

#include <algorithm>
#include <array>

#include "driver/table/entry_points.hpp"
#include "guard/allocation_hooks.hpp"
#include "guard/behaviours.hpp"
#include "guard/gpu_size.hpp"
#include "guard/graphs.hpp"
#include "guard/held_calls.hpp"
#include "guard/newer_calls.hpp"
#include "guard/other_devices.hpp"
#include "guard/queueing.hpp"
#include "guard/synchronization.hpp"
#include "guard/unknown_calls.hpp"
#include "guard/virtual_memory.hpp"

namespace moorage::guard {
namespace {

template <auto Behaviour>
class Hook;

/// Makes functions that do `Behaviour` around a real one. There can be several real ones: the
/// driver has variants, and another preloaded library may stand between the guard and the driver.
template <typename... Arguments, CUresult (*Behaviour)(Real<Arguments...>, Arguments...)>
class Hook<Behaviour> {
 public:
  static void* around(void* real) { return around_in(real, std::make_index_sequence<slots>{}); }

 private:
  static constexpr std::size_t slots = 12;
  static inline constinit std::array<std::atomic<void*>, slots> reals{};

  template <std::size_t Slot>
  static CUresult stand_in(Arguments... arguments) {
    // A thread that comes through a reference which another has just mended has taken no lock, and
    // on Arm it may see the two writes in either order.
    void* real = nullptr;
    while (real == nullptr) real = reals[Slot].load(std::memory_order_relaxed);
    // The slots share one body if they can jump to it, which needs a register to spare.
    if constexpr (sizeof...(Arguments) < 6) return shared_call(arguments..., real);
    return call(arguments..., real);
  }

  [[gnu::noinline]] static CUresult shared_call(Arguments... arguments, void* address) {
    return call(arguments..., address);
  }

  [[gnu::always_inline]] static CUresult call(Arguments... arguments, void* address) {
    const auto real = reinterpret_cast<Real<Arguments...>>(address);
    if (inside_driver) [[unlikely]] {
      return real(arguments...);
    }
    return Behaviour(real, arguments...);
  }

  template <std::size_t... Slots>
  static void* around_in(void* real, std::index_sequence<Slots...>) {
    const std::array stand_ins{reinterpret_cast<void*>(&stand_in<Slots>)...};
    if (std::ranges::count(stand_ins, real) > 0) return real;
    for (std::size_t slot = 0; slot < slots; ++slot) {
      void* taken = nullptr;
      if (reals[slot].compare_exchange_strong(taken, real) || taken == real) return stand_ins[slot];
    }
    note_missed("it loaded too many copies of the driver");
    return real;
  }
};

CUresult get_proc_address(Real<const char*, void**, int, cuuint64_t> real, const char* name,
                          void** function, int version, cuuint64_t flags);
CUresult get_proc_address_v2(
    Real<const char*, void**, int, cuuint64_t, CUdriverProcAddressQueryResult*> real,
    const char* name, void** function, int version, cuuint64_t flags,
    CUdriverProcAddressQueryResult* outcome);

using Around = void* (*)(void* real);

/// For each row of the table; null if it has no behaviour.
template <NullStream Null>
constexpr Around kHooks[]{
#define ROW(symbol, since, variant, loader, simulator, kind, ...) \
  Around{__VA_OPT__(&Hook<&(__VA_ARGS__)>::around)},
#include "driver/table/entry_points.def"
#undef ROW
};

/// `symbol` may be a plain name.
void* make_stand_in(const char* symbol, EntryVariant entry, void* real) {
  real = holdable(symbol, real);
  if (entry.row == nullptr || entry.row->kind == CallKind::undeclared) {
    return around_unknown(symbol, real);
  }
  const std::size_t index = index_of(*entry.row);
  const Around around = entry.is_per_thread ? kHooks<NullStream::per_thread>[index]
                                            : kHooks<NullStream::legacy>[index];
  if (around == nullptr) return real;
  void* const stand_in = around(real);
  note_given_out(entry.row->symbol, stand_in);
  return stand_in;
}

struct Origin {
  std::atomic<void*> stand_in;
  std::atomic<void*> real;
};
/// Filled from the front. It has room for as many functions as the guard can follow.
constinit std::array<Origin, 4096> origins{};

void* stand_in_for(const char* symbol, EntryVariant entry, void* real) {
  void* const stand_in = make_stand_in(symbol, entry, real);
  if (stand_in == real) return real;
  for (Origin& origin : origins) {
    void* taken = origin.stand_in;
    if (taken == nullptr && origin.stand_in.compare_exchange_strong(taken, stand_in)) {
      taken = stand_in;
    }
    if (taken != stand_in) continue;
    origin.real = real;
    break;
  }
  return stand_in;
}

template <typename... Rest>
CUresult look_up(Real<const char*, void**, int, cuuint64_t, Rest...> real, const char* name,
                 void** function, int version, cuuint64_t flags, Rest... rest) {
  const CUresult result = pass_on(real, name, function, version, flags, rest...);
  if (result != CUDA_SUCCESS || *function == nullptr) return result;
  EntryVariant entry =
      find_version(name, version, (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0);
  if (entry.row != nullptr && version > kNewestCuda) {
    // If the function has changed since, its arguments may have too.
    void* known = nullptr;
    pass_on(real, name, &known, kNewestCuda, flags, Rest{}...);
    if (known != *function) entry = {};
  }
  *function = stand_in_for(name, entry, *function);
  return result;
}

CUresult get_proc_address(Real<const char*, void**, int, cuuint64_t> real, const char* name,
                          void** function, int version, cuuint64_t flags) {
  return look_up(real, name, function, version, flags);
}

CUresult get_proc_address_v2(
    Real<const char*, void**, int, cuuint64_t, CUdriverProcAddressQueryResult*> real,
    const char* name, void** function, int version, cuuint64_t flags,
    CUdriverProcAddressQueryResult* outcome) {
  return look_up(real, name, function, version, flags, outcome);
}

}  // namespace

bool is_guarded(const char* symbol) noexcept {
  const EntryPoint* row = is_named_like_driver(symbol) ? find_symbol(symbol).row : nullptr;
  return row != nullptr && row->kind != CallKind::harmless;
}

void* guarded(const char* symbol, void* real) noexcept {
  if (real == nullptr || !is_named_like_driver(symbol)) return real;
  return stand_in_for(symbol, find_symbol(symbol), real);
}

const void* unguarded(const void* address) noexcept {
  for (const Origin& origin : origins) {
    const void* const stand_in = origin.stand_in;
    if (stand_in == nullptr) break;
    // Another preloaded library may have handed one stand-in back to be guarded again.
    if (stand_in == address && origin.real != nullptr) return unguarded(origin.real);
  }
  return address;
}

}  // namespace moorage::guard
