#include "driver/table/entry_points.hpp"

#include <algorithm>

namespace moorage {
namespace {

constexpr std::string_view suffix_or_none(std::string_view suffix) {
  return suffix != "__" ? suffix : "";
}

constexpr EntryPoint kEntryPoints[]{
#define ROW(symbol, since, variant, loader, simulator, kind, ...) \
  {#symbol, since, suffix_or_none("_" #variant), CallKind::kind},
#include "driver/table/entry_points.def"
#undef ROW
};

}  // namespace

std::span<const EntryPoint> entry_points() noexcept { return kEntryPoints; }

std::size_t index_of(const EntryPoint& row) noexcept {
  return static_cast<std::size_t>(&row - kEntryPoints);
}

std::span<const EntryPoint> versions_of(std::string_view name) noexcept {
  const auto name_of = [](const EntryPoint& row) { return plain_name(row.symbol); };
  const auto rows = std::ranges::equal_range(kEntryPoints, name, {}, name_of);
  return {rows.begin(), rows.end()};
}

EntryVariant find_symbol(std::string_view symbol) noexcept {
  for (const EntryPoint& row : versions_of(plain_name(symbol))) {
    if (!symbol.starts_with(row.symbol)) continue;
    const std::string_view suffix = symbol.substr(row.symbol.size());
    if (suffix.empty() || suffix == row.variant) return {&row, !suffix.empty()};
  }
  return {};
}

EntryVariant find_version(std::string_view name, int version, bool wants_per_thread) noexcept {
  EntryVariant found;
  for (const EntryPoint& row : versions_of(name)) {
    if (row.since > version) break;
    found = {&row, wants_per_thread && !row.variant.empty() && version >= kFirstCudaWithVariants};
  }
  return found;
}

}  // namespace moorage
