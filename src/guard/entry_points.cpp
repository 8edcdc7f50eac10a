#include "guard/entry_points.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "guard/behaviours.hpp"
#include "guard/graphs.hpp"
#include "guard/queueing.hpp"

namespace moorage::guard {
namespace {

/// The newest CUDA whose signatures are in the table.
constexpr int known_cuda = 13000;

void note_missed(const char* why) {
  feed_blindness();
  note_unseen_work();
  quietly([&] { monitor().missed(why); });
}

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
    void* const real = reals[Slot].load(std::memory_order_relaxed);
    // The slots share one body if they can jump to it, which needs a register to spare.
    if constexpr (sizeof...(Arguments) < 6) return shared_call(arguments..., real);
    return call(arguments..., real);
  }

  [[gnu::noinline]] static CUresult shared_call(Arguments... arguments, void* address) {
    return call(arguments..., address);
  }

  [[gnu::always_inline]] static CUresult call(Arguments... arguments, void* address) {
    const auto real = reinterpret_cast<Real<Arguments...>>(address);
    return inside_driver ? real(arguments...) : Behaviour(real, arguments...);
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

struct EntryPoint {
  std::string_view symbol;
  int since;
  void* (*around)(void* real);
};

CUresult get_proc_address(Real<const char*, void**, int, cuuint64_t> real, const char* name,
                          void** function, int version, cuuint64_t flags);
CUresult get_proc_address_v2(
    Real<const char*, void**, int, cuuint64_t, CUdriverProcAddressQueryResult*> real,
    const char* name, void** function, int version, cuuint64_t flags,
    CUdriverProcAddressQueryResult* outcome);

#define MOORAGE_ENTRY_POINT(symbol, since, behaviour) \
  EntryPoint{#symbol, since, &Hook<&(behaviour)>::around},
constexpr std::array entry_points{MOORAGE_GUARDED_FUNCTIONS(MOORAGE_ENTRY_POINT)};
#undef MOORAGE_ENTRY_POINT

std::string_view plain_name(std::string_view symbol) { return symbol.substr(0, symbol.find('_')); }

/// Whether the name is in one of the families of functions that queue work on device memory.
bool is_named_as_work(std::string_view name) {
  constexpr std::array<std::string_view, 9> families{
      "cuLaunch",          "cuGraphLaunch",      "cuGraphInstantiate",
      "cuMemcpy",          "cuMemset",           "cuMemBatchDecompress",
      "cuStreamWaitValue", "cuStreamWriteValue", "cuStreamBatchMemOp"};
  return std::ranges::any_of(families, [&](auto family) { return name.starts_with(family); }) &&
         !name.starts_with("cuLaunchHostFunc");
}

const EntryPoint* entry_point_for(const char* symbol) {
  // Every dlsym of every process comes here.
  if (symbol == nullptr || symbol[0] != 'c' || symbol[1] != 'u') return nullptr;
  const auto* found =
      std::ranges::find(entry_points, std::string_view{symbol}, &EntryPoint::symbol);
  return found != entry_points.end() ? found : nullptr;
}

/// The entry point that the driver gives for a plain name at a CUDA version, or null.
const EntryPoint* entry_point_for(std::string_view name, int version, cuuint64_t flags) {
  const bool is_per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  const EntryPoint* newest = nullptr;
  for (const EntryPoint& candidate : entry_points) {
    const std::string_view symbol = candidate.symbol;
    if (!symbol.starts_with(name) || plain_name(symbol) != name) continue;
    const bool is_variant = symbol.ends_with("_ptsz") || symbol.ends_with("_ptds");
    if (candidate.since <= version && (is_per_thread || !is_variant)) newest = &candidate;
  }
  return newest;
}

template <typename... Rest>
CUresult look_up(Real<const char*, void**, int, cuuint64_t, Rest...> real, const char* name,
                 void** function, int version, cuuint64_t flags, Rest... rest) {
  const CUresult result = pass_on(real, name, function, version, flags, rest...);
  if (result != CUDA_SUCCESS || *function == nullptr) return result;
  const EntryPoint* entry_point = entry_point_for(name, version, flags);
  if (entry_point == nullptr) {
    if (is_unknown_work(name)) note_unseen_work();
    return result;
  }
  void* known = *function;
  if (version > known_cuda) pass_on(real, name, &known, known_cuda, flags, Rest{}...);
  if (known == *function) {
    *function = entry_point->around(*function);
  } else if (std::strstr(name, "Ctx") != nullptr || std::strstr(name, "ProcAddress") != nullptr) {
    // Its arguments may have changed, so it is left alone.
    note_missed("it uses driver functions newer than this moorage; upgrade moorage");
  } else if (is_named_as_work(name)) {
    note_unseen_work();
  } else if (std::strstr(name, "Stream") != nullptr) {
    feed_blindness();
  }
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

bool is_guarded(const char* symbol) noexcept { return entry_point_for(symbol) != nullptr; }

bool is_unknown_work(const char* symbol) noexcept {
  if (symbol == nullptr || symbol[0] != 'c' || symbol[1] != 'u') return false;
  if (!is_named_as_work(symbol) || is_guarded(symbol)) return false;
  // The plain name of a function that has versions is its first, with addresses of 32 bits.
  return std::ranges::none_of(
      entry_points, [&](const EntryPoint& known) { return plain_name(known.symbol) == symbol; });
}

void* guarded(const char* symbol, void* real) noexcept {
  if (real != nullptr && is_unknown_work(symbol)) note_unseen_work();
  const EntryPoint* entry_point = entry_point_for(symbol);
  return entry_point != nullptr && real != nullptr ? entry_point->around(real) : real;
}

}  // namespace moorage::guard
