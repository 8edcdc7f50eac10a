#include "memory/sharing/remains.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "driver/gpu/other_contexts.hpp"
#include "driver/link/guard_link.hpp"
#include "memory/program/program_memory.hpp"

namespace moorage::peers {
namespace {

/// With more, the sentence would not fit in an answer.
constexpr std::size_t kMostParts = 5;

struct Remainder {
  std::uint64_t bytes;
  std::string words;
};

std::string_view reason_for(program::Pin pin) {
  switch (pin) {
    case program::Pin::communication:
      return "which it uses to communicate";
    case program::Pin::properties:
      return "which is of a kind that the pool cannot make";
    case program::Pin::shared:
      return "which another process or device can reach";
    case program::Pin::peer:
      return "which another GPU can reach";
    case program::Pin::aliases:
      return "which is mapped at too many addresses to move";
  }
  return "";
}

std::vector<Remainder> remainders_of(pool::Pool& pool) {
  std::vector<Remainder> all;
  for (const auto& [pin, client, bytes] : program::program_memory().pinned_in(pool)) {
    all.push_back({bytes, fmt::format("of {}, {}", client->name, reason_for(pin))});
  }
  if (const GuardLink* guard = guard_link()) {
    std::array<OutsideUse, 64> uses{};
    const std::size_t count = guard->outside_use(pool.ordinal(), uses.data(), uses.size());
    for (const OutsideUse& use : std::span{uses}.first(count)) {
      all.push_back({use.bytes, fmt::format("of {}, which is outside the pool", use.library)});
    }
  }
  if (const std::uint64_t bytes = pool.provider().held_by_separate_pools(); bytes > 0) {
    all.push_back({bytes, "in separate pools, which do not sleep"});
  }
  return all;
}

}  // namespace

bool has_pinned_pages(pool::Pool& pool) {
  return std::ranges::any_of(
      pool.table().backing_of({0, program::kFirstTableAddress}),
      [](const pages::Backing& one) { return one.pins > 0 && one.store == pages::Store::device; });
}

std::string remains_beside(pool::Pool& pool) {
  std::vector<Remainder> all = remainders_of(pool);
  std::ranges::stable_sort(all, std::greater{}, &Remainder::bytes);
  for (; all.size() > kMostParts; all.pop_back()) {
    all.end()[-2] = {all.end()[-2].bytes + all.back().bytes, "of other such memory"};
  }
  std::vector<std::string> parts;
  parts.reserve(all.size() + 1);
  for (const auto& [bytes, words] : all) parts.push_back(format_bytes(bytes) + " " + words);
  if (!gpu::other_contexts().on(pool.ordinal()).empty() ||
      (pool.has_started() && gpu::is_primary_context_open(pool.ordinal()))) {
    parts.emplace_back("its context, with the kernels' code and any arrays or managed memory");
  }
  return parts.empty() ? "" : fmt::format(" Still on the GPU: {}.", join(parts, "; "));
}

}  // namespace moorage::peers
