#include "memory/paging/pager.hpp"

#include <algorithm>

namespace moorage::paging {

Pager::Pager(pool::Pool& pool, Mode mode)
    : Residency{pool, mode, forecast_, traffic_, [this] { prefetcher_.start(); }},
      forecast_{pool},
      traffic_{pool, forecast_},
      prefetcher_{*this, forecast_, traffic_} {}

bool Pager::is_reached_by(const Work& work, const CallArguments& arguments) const {
  pool::Pool& ours = pool();
  const auto is_ours = [&](const auto& found) { return found.pool == &ours; };
  return arguments.is_opaque || !work.is_stream_known || ours.fences().covers_peers() ||
         std::ranges::any_of(arguments.mentions, is_ours) ||
         std::ranges::any_of(arguments.spans, is_ours) ||
         std::ranges::any_of(arguments.escapes, is_ours) || ours.device().context()->is_current() ||
         gpu::device_of(work.stream).value_or(ours.ordinal()) == ours.ordinal();
}

void Pager::prepare(const Work& work, const CallArguments& arguments, Launch& launch) {
  if (launch.step == 0) forecast_.record(work, arguments, launch);
  if (launch.step == 0) return;
  traffic_.note_work();
  if (is_displaced()) wake();

  const pool::PageTable& table = pool().table();
  // Once this launch has claimed them, they could not come in until it had finished.
  for (const Extent& slice : launch.footprint.next_slices) {
    const std::vector<Extent> next = table.on_host(slice);
    if (!next.empty()) traffic_.guarded([&] { static_cast<void>(await_prefetch(next)); });
  }
  std::vector<Extent> absent;
  for (const Touch& touch : launch.footprint.touches) {
    for (const Extent& run : table.on_host(touch.extent)) absent.push_back(run);
  }
  launch.uses_host = !absent.empty();
  if (!launch.uses_host) return;
  traffic_.guarded([&] {
    // A costly kind would otherwise be queued a thousand times before its first time is known.
    const auto is_known = [&] { return !forecast_.is_being_tried(launch.kind); };
    if (total_size(absent) >= table.page_bytes() / 2) static_cast<void>(traffic_.await(is_known));
    const std::vector<Extent> wanted = await_prefetch(absent);
    if (wanted.empty()) return;
    fetch(lock());
    if (traffic_.may_move()) forecast_.note_fetched(wanted);
  });
}

std::vector<Extent> Pager::await_prefetch(const std::vector<Extent>& absent) {
  if (!traffic_.may_move()) return {};
  std::vector<Extent> wanted = forecast_.wanted_of(absent, room());
  if (wanted.empty() || mode() != Mode::paged) return wanted;
  prefetcher_.hurry();
  if (traffic_.await_pages(wanted)) wanted.clear();
  return wanted;
}

void Pager::admit(const Work& work, const CallArguments& arguments, Launch& launch) {
  // The pager may have been engaged since the call began.
  if (launch.step == 0) forecast_.record(work, arguments, launch);
  traffic_.admit(work, arguments, launch, mode() == Mode::paged);
}

void Pager::note_escapes(const CallArguments& arguments) {
  if (mode() == Mode::paged) traffic_.note_escapes(arguments);
}

}  // namespace moorage::paging
