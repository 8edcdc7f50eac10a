#include "memory/paging/searcher.hpp"

#include <unistd.h>

#include <algorithm>

#include "driver/gpu/globals.hpp"
#include "memory/paging/watcher.hpp"
#include "memory/program/program_memory.hpp"

namespace moorage::paging {
namespace {

/// A job that keeps losing trust spends one part in this many of its time on looking for variables.
constexpr int kRestPerLook = 32;

/// All that a kernel may reach from an address: its block, or its part of a graph's arena.
void add_block_around(std::uint64_t address, std::vector<Extent>& blocks) {
  pool::Lane* lane = pool::lane_directory.find(address);
  if (lane == nullptr) return;
  if (const auto block = lane->mark(address, 0)) blocks.push_back(block->extent);
  if (const auto region = pool::Pool::region_around(address)) blocks.push_back(region->extent);
}

}  // namespace

void Searcher::compile() {
  if (search_.kernel().is_compiled()) return;
  traffic_.guarded([this] {
    const auto scope = pool_.device().enter();
    search_.kernel().compile();
  });
}

void Searcher::search() {
  // Two threads would each wait for the other's pass.
  if (!search_.kernel().is_compiled() || is_draining_.exchange(true)) return;
  {
    const gpu::Gpus ours = gpu::only_gpu(pool_.ordinal());
    const gpu::Pass against_standstills{gpu::Passes::work, ours};
    const gpu::OwnCalls own;
    traffic_.guarded([&] {
      const gpu::Closing launches{gpu::Passes::work, ours};
      if (traffic_.drain(launches) != Obstacle::none) return;
      const gpu::BetweenCaptures between_captures;
      if (!between_captures) return;
      const auto began = Traffic::Clock::now();
      const auto scope = pool_.device().enter();
      search_drained();
      pool_.paging_counters().stalled_ns += nanoseconds_since(began);
    });
  }
  is_draining_ = false;
}

void Searcher::search_drained() {
  if (!search_.kernel().is_compiled()) return;
  const std::optional<Traffic::Unsearched> unsearched = traffic_.begin_search();
  if (!unsearched) return;
  Traffic::Findings findings{.hindrance = "the driver has failed to search its memory"};
  try {
    findings = find_in(*unsearched);
  } catch (const CudaError& error) {
    // Any other failure must not keep pages from moving in standstills.
    if (gpu::is_lasting(error)) throw;
  }
  traffic_.end_search(findings);
}

Traffic::Findings Searcher::find_in(const Traffic::Unsearched& unsearched) {
  constexpr std::uint64_t kGranule = gpu::AddressSearch::kGranuleBytes;
  const bool is_whole = std::ranges::count(unsearched.extents, pages::kEverywhere) > 0;
  const gpu::AddressSearch::Windows wanted = windows();
  if (unsearched.has_new_code) {
    const auto began = Traffic::Clock::now();
    globals_ = gpu::find_globals(search_.drivers_window(), pool_.ordinal(), runs_of_globals_);
    if (is_whole) traffic_.rest_from_whole_searches(kRestPerLook * (Traffic::Clock::now() - began));
  }
  std::vector<Range> globals = gpu::named_globals(pool_.ordinal());
  globals.insert(globals.end(), globals_.begin(), globals_.end());
  std::optional<std::vector<std::uint64_t>> found;
  {
    // Nobody unmaps what is in flight.
    const pages::RangeLock::Mark mapped = pool_.space().marks().take_off(pages::kEverywhere);
    const auto memory = memory_of(unsearched.extents);
    if (!memory) return {.hindrance = "it keeps giving way to other programs"};
    found = search_.find(*memory, globals, wanted);
  }
  if (!found) return {.hindrance = "too much of its data looks like addresses"};

  if (is_whole) granules_ = {};
  bool leads_elsewhere = false;
  for (const std::uint64_t address : *found) {
    const pool::Pool* owner = pool_.table().holds(address) ? &pool_ : pool_around(address);
    if (owner != &pool_ && (owner != nullptr || is_other_memory(address))) leads_elsewhere = true;
    const auto has_it = [&](Range pages) { return pages.start <= address && address < pages.end; };
    if (std::ranges::none_of(std::span{wanted}.last<2>(), has_it)) continue;
    granules_.unite({round_down(address, kGranule), round_down(address, kGranule) + kGranule});
  }
  if (leads_elsewhere)
    return {.hindrance = "its memory holds addresses of memory outside the pool"};
  std::vector<Extent> blocks = granules_.all();
  for (const Extent& run : granules_.all()) {
    add_block_around(run.start - 1, blocks);
    add_block_around(run.end - 1, blocks);
  }
  return {blocks};
}

/// No launch shows how much it uses of what the program has mapped itself, so that is all searched.
std::optional<std::vector<Searcher::Range>> Searcher::memory_of(
    const std::vector<Extent>& extents) {
  std::vector<Range> memory;
  const auto add = [&](Extent extent, std::uint64_t to_program) {
    return std::ranges::all_of(pool_.table().backing_of(extent), [&](const pages::Backing& one) {
      const Extent part = one.extent.common(extent);
      memory.push_back({part.start + to_program, part.end + to_program});
      return one.store != pages::Store::cold;
    });
  };
  for (const Extent& extent : extents) {
    const Extent in_pool{extent.start, std::min(extent.end, program::kFirstTableAddress)};
    if (!in_pool.empty() && !add(in_pool, 0)) return std::nullopt;
  }
  for (const program::Mapping& mapping :
       program::program_memory().mappings_in(pages::kEverywhere)) {
    const pool::Client* client = mapping.allocation->client;
    if (client == nullptr || client->pool != &pool_) continue;
    if (mapping.access == CU_MEM_ACCESS_FLAGS_PROT_NONE) continue;
    const Extent in_table = mapping.to_table(mapping.extent);
    if (!add(in_table, mapping.extent.start - in_table.start)) return std::nullopt;
  }
  return memory;
}

/// Data can look like addresses, and does so less often in narrow windows. The pool's addresses lie
/// in two clusters as a rule, one for each size class. They come last. The heap may have been
/// registered.
gpu::AddressSearch::Windows Searcher::windows() {
  constexpr std::uint64_t kLargestHeap = 1024_GiB;
  const auto heap_end = reinterpret_cast<std::uint64_t>(sbrk(0));
  gpu::AddressSearch::Windows all{search_.drivers_window(),
                                  Range{excess(heap_end, kLargestHeap), heap_end}};
  const std::vector<pages::Backing> pages =
      pool_.table().backing_of({0, program::kFirstTableAddress});
  if (pages.empty()) return all;
  std::size_t split = 0;
  std::uint64_t widest = 0;
  for (std::size_t at = 1; at < pages.size(); ++at) {
    const std::uint64_t gap = pages[at].extent.start - pages[at - 1].extent.end;
    if (gap <= widest) continue;
    widest = gap;
    split = at;
  }
  if (split > 0) all[2] = {pages.front().extent.start, pages[split - 1].extent.end + 1};
  all[3] = {pages[split].extent.start, pages.back().extent.end + 1};
  return all;
}

}  // namespace moorage::paging
