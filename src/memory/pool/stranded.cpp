#include "memory/pool/stranded.hpp"

#include <algorithm>
#include <map>

#include "memory/pool/order/lane_directory.hpp"

namespace moorage::pool {
namespace {

/// The stranded bytes of each page that has any.
std::map<std::uint64_t, std::uint64_t> stranded_by_page(LaneTable& lanes, const PageTable& table) {
  std::map<std::uint64_t, std::uint64_t> found;
  const std::uint64_t page_bytes = table.page_bytes();
  if (page_bytes == kSmallestPage) return found;
  const auto count = [&](Extent parts) {
    if (parts.empty()) return;
    const Backing backing = *table.find(parts.start);
    if (backing.store == Store::device &&
        (backing.extent.size() < page_bytes || backing.pins == 0)) {
      found[round_down(parts.start, page_bytes)] += parts.size();
    }
  };
  for (Lane* lane : lanes.in_use()) {
    if (lane->in_open_arena()) continue;
    for (const auto [free, epoch] : lane->free_pages(kSmallestPage)) {
      const std::uint64_t end_of_head = std::min(round_up(free.start, page_bytes), free.end);
      count({free.start, end_of_head});
      count({std::max(round_down(free.end, page_bytes), end_of_head), free.end});
    }
  }
  return found;
}

/// The whole pages that strand most, and together at least `bytes`.
ExtentSet pages_to_split(LaneTable& lanes, const PageTable& table, std::uint64_t bytes) {
  std::multimap<std::uint64_t, std::uint64_t, std::greater<>> by_bytes;
  for (const auto& [page, stranded] : stranded_by_page(lanes, table)) {
    if (table.is_whole(page)) by_bytes.emplace(stranded, page);
  }
  ExtentSet pages;
  for (const auto& [stranded, page] : by_bytes) {
    if (bytes == 0) break;
    pages.insert({page, page + table.page_bytes()});
    bytes = excess(bytes, stranded);
  }
  return pages;
}

/// What has been set aside, by page. Whatever is still here in the end goes back to its lane.
class Shedding {
 public:
  explicit Shedding(std::uint64_t page_bytes) : page_bytes_{page_bytes} {}
  Shedding(const Shedding&) = delete;
  Shedding& operator=(const Shedding&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only if the host's memory runs out.
  ~Shedding() {
    for (const auto& [page, all] : by_page_) {
      for (const SetAside& one : all) {
        lane_directory.assign(one.parts.extent, one.lane);
        one.put_back();
      }
    }
  }

  void add(SetAside one) {
    for (Extent rest = one.parts.extent; !rest.empty(); rest.start = one.parts.extent.end) {
      const std::uint64_t page = round_down(rest.start, page_bytes_);
      one.parts.extent = {rest.start, std::min(rest.end, page + page_bytes_)};
      by_page_[page].push_back(one);
    }
  }

  /// Those that keep least come first, since a full GPU may have room for no other.
  void split_all(const Splitter& split) {
    std::multimap<std::uint64_t, std::vector<Extent>> by_bytes;
    for (const auto& [page, all] : by_page_) {
      ExtentSet kept;
      kept.insert({page, page + page_bytes_});
      for (const SetAside& one : all) kept.remove(one.parts.extent);
      if (kept.bytes() > 0) by_bytes.emplace(kept.bytes(), kept.all());
    }
    for (const auto& [bytes, kept] : by_bytes) {
      const std::uint64_t page = round_down(kept.front().start, page_bytes_);
      // Not afterwards: by then the addresses may be another lane's.
      for (const SetAside& one : by_page_[page]) lane_directory.clear(one.parts.extent);
      if (!split(page, kept)) return;
      by_page_.erase(page);
    }
  }

 private:
  std::uint64_t page_bytes_;
  std::map<std::uint64_t, std::vector<SetAside>> by_page_;
};

}  // namespace

std::vector<SetAside> set_aside(Lane& lane, const ExtentSet& bounds) {
  std::vector<SetAside> all;
  for (const SizeClass size_class : {SizeClass::large, SizeClass::small}) {
    for (const FreePages& parts : lane.remove_parts(bounds, size_class)) {
      all.push_back({&lane, size_class, parts});
    }
  }
  return all;
}

std::uint64_t stranded_bytes(LaneTable& lanes, const PageTable& table) {
  std::uint64_t sum = 0;
  for (const auto& [page, bytes] : stranded_by_page(lanes, table)) sum += bytes;
  return sum;
}

void shed_stranded(LaneTable& lanes, const PageTable& table, std::uint64_t bytes,
                   const Splitter& split) {
  const ExtentSet pages = pages_to_split(lanes, table, bytes);
  Shedding shedding{table.page_bytes()};
  for (Lane* lane : lanes.in_use()) {
    for (const SetAside& one : set_aside(*lane, pages)) shedding.add(one);
  }
  shedding.split_all(split);
}

}  // namespace moorage::pool
