#include "driver/gpu/globals.hpp"

#include <algorithm>
#include <map>
#include <sstream>

#include "base/files.hpp"
#include "base/mutex.hpp"
#include "driver/gpu/stream.hpp"

namespace moorage::gpu {
namespace {

constexpr std::uint64_t kRunOfGlobals = AddressSearch::kLargestCopied;
constexpr std::uint64_t kGlobalAlignment = 256;
/// The driver sets its addresses aside in steps of a few GiB at most.
constexpr std::uint64_t kLargestRegionOfGlobals = 64_GiB;
constexpr std::size_t kMostNamedGlobals = 256;

struct Global {
  AddressSearch::Range range;
  int ordinal = 0;
  bool is_listed = false;
};

struct NamedGlobals {
  Mutex<Rank::table> mutex;
  std::map<std::uint64_t, Global> by_start;
};

NamedGlobals& named() {
  static auto* const instance = new NamedGlobals;
  return *instance;
}

std::optional<Global> global_at(std::uint64_t address) {
  unsigned type = 0;
  unsigned is_managed = 0;  // The CPU may write it at any time.
  int owner = -1;
  CUdeviceptr start = 0;
  std::size_t bytes = 0;
  std::array which{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                   CU_POINTER_ATTRIBUTE_IS_MANAGED};
  std::array<void*, 5> values{&type, &owner, &start, &bytes, &is_managed};
  if (cuda().cuPointerGetAttributes(5, which.data(), values.data(), address) != CUDA_SUCCESS ||
      type != CU_MEMORYTYPE_DEVICE || is_managed != 0 || bytes >= kRunOfGlobals ||
      address - start >= bytes) {
    return std::nullopt;
  }
  return Global{{start, start + bytes}, owner};
}

/// Most variables are the texts of assertions. A pointer is null, all ones or an address.
bool may_hold_address(AddressSearch::Range global) {
  const std::uint64_t bytes = global.end - global.start;
  if (bytes % sizeof(std::uint64_t) != 0) return false;
  std::vector<std::uint64_t> words(bytes / sizeof(std::uint64_t));
  // If this fails the words are zeros, and the variable is kept.
  cuda().cuMemcpyDtoH(words.data(), global.start, bytes);
  return std::ranges::any_of(words, [](std::uint64_t word) { return (word + 1) >> 48 == 0; });
}

}  // namespace

std::vector<AddressSearch::Range> find_globals(AddressSearch::Range window, int ordinal,
                                               std::set<std::uint64_t>& known) {
  std::vector<AddressSearch::Range> all;
  std::set<std::uint64_t> met;
  const auto take_run = [&](std::uint64_t run) {
    for (std::uint64_t at = run; at < run + kRunOfGlobals;) {
      const auto global = global_at(at);
      if (global ? global->ordinal != ordinal : at == run && !known.contains(run)) return;
      if (global) met.insert(run);
      if (global && may_hold_address(global->range)) all.push_back(global->range);
      at = round_up(global ? global->range.end : at + 1, kGlobalAlignment);
    }
  };
  std::istringstream regions{read_regular_file("/proc/self/maps", 64_MiB).value_or("")};
  std::uint64_t start = 0;
  std::uint64_t end = 0;
  char dash = 0;
  for (std::string rest; std::getline(regions >> std::hex >> start >> dash >> end, rest);) {
    if (start < window.start || end > window.end || end - start > kLargestRegionOfGlobals) continue;
    for (std::uint64_t run = round_up(start, kRunOfGlobals); run < end; run += kRunOfGlobals) {
      if (!known.contains(run)) take_run(run);
    }
  }
  for (const std::uint64_t run : known) take_run(run);
  known = std::move(met);
  return all;
}

bool name_global(std::uint64_t address) {
  const std::optional<Global> global = global_at(address);
  if (!global || global->ordinal != device_of(nullptr)) return false;
  auto& [mutex, by_start] = named();
  const std::lock_guard lock{mutex};
  const auto known = by_start.find(global->range.start);
  if (known != by_start.end() && known->second.range.end == global->range.end) {
    return known->second.is_listed;
  }
  if (by_start.size() < kMostNamedGlobals) by_start[global->range.start] = *global;
  return false;
}

std::vector<AddressSearch::Range> named_globals(int ordinal) {
  auto& [mutex, by_start] = named();
  const std::lock_guard lock{mutex};
  std::erase_if(by_start, [](const auto& entry) { return !global_at(entry.first); });
  std::vector<AddressSearch::Range> all;
  for (auto& [start, global] : by_start) {
    if (global.ordinal != ordinal) continue;
    global.is_listed = true;
    all.push_back(global.range);
  }
  return all;
}

}  // namespace moorage::gpu
