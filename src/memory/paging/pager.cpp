// What the pager does for each call of the program.
#include "memory/paging/pager.hpp"

#include <algorithm>

#include "memory/paging/graphs.hpp"
#include "memory/paging/tuning.hpp"

namespace moorage::paging {

Pager::Pager(pool::Pool& pool, Mode mode)
    : pool_{pool},
      page_bytes_{pool.table().page_bytes()},
      mode_{mode},
      mover_{pool.space(), pool.paging_counters()},
      calm_needed_{kShortestCalm},
      history_{page_bytes_},
      census_{page_bytes_, pool.budget().capacity()},
      claims_{page_bytes_},
      progress_{[this](Kind kind, const Sample* sample, Ticket ticket) {
        note_time(kind, sample, ticket);
      }},
      patience_{kLeastPatience} {}

Placement Pager::placement() const {
  const pool::PageTable& table = pool_.table();
  return {table.unpinned(pages::Store::host), table.unpinned(pages::Store::device), room_};
}

void Pager::prepare(const Work& work, const Sighting& sighting, Call& call) {
  if (call.step == 0) record(work, sighting, call);
  if (call.step == 0 || phase_ >= Phase::closing) return;
  change(Phase::resting, Phase::working);
  if (is_displaced_) wake();

  // Once this launch has claimed them, they could not come in until it had finished.
  for (const Extent& slice : call.footprint.next_slices) {
    const std::vector<Extent> next = pool_.table().on_host(slice);
    if (next.empty()) continue;
    guarded([&] {
      const std::vector<Extent> wanted = wanted_of(next);
      if (!wanted.empty()) static_cast<void>(wait_for_mover(wanted));
    });
  }
  const std::vector<Extent> absent = absent_of(call.footprint);
  call.uses_host = !absent.empty();
  if (!call.uses_host) return;
  guarded([&] {
    // A costly kind would otherwise be queued a thousand times before its first time is known.
    const auto is_known = [&] { return !kinds_.is_being_tried(call.kind); };
    if (total_size(absent) >= page_bytes_ / 2) static_cast<void>(await(is_known));
    const std::vector<Extent> wanted = wanted_of(absent);
    if (!wanted.empty() && !wait_for_mover(wanted)) fetch_drained(wanted);
  });
}

/// Leaves the call's step at zero if it has nothing to do with this pool.
void Pager::record(const Work& work, const Sighting& sighting, Call& call) {
  std::vector<Mention> mentions;
  for (const auto& [pool, mention] : sighting.mentions) {
    if (pool == &pool_) mentions.push_back(mention);
  }
  std::vector<Touch> touches;
  if (work.kind == Work::Kind::graph) touches = graphs().touches(work.graph, pool_);
  for (const auto& [pool, span] : sighting.spans) {
    if (pool == &pool_) touches.push_back({span});
  }
  call.is_ours = pool_.device().context()->is_current();
  const bool may_use_pool = call.is_ours || !mentions.empty() || !touches.empty() ||
                            pool_.fences().covers_peers() || gpu::OtherContexts::exist();
  if (!may_use_pool) return;

  const std::lock_guard lock{mutex_};
  call.step = history_.now() + 1;
  if (call.step % kStepsBetweenSurveys == 0)
    most_live_ = std::max(most_live_, pool_.stats().live_bytes);
  call.footprint = census_.footprint(
      {call.step, mixed(sighting.function, work.grid_blocks), sighting.scalars}, mentions);
  for (const Touch& touch : touches) {
    call.footprint.touches.push_back(touch);
    call.footprint.claims.push_back(touch.extent);
  }
  if (sighting.function != 0)
    call.kind = kinds_.of(sighting.function, work.grid_blocks, call.footprint.touches);
  history_.add(call.kind, call.footprint.touches);
}

std::vector<Extent> Pager::absent_of(const Footprint& footprint) const {
  std::vector<Extent> absent;
  for (const Touch& touch : footprint.touches) {
    for (const Extent& run : pool_.table().on_host(touch.extent)) absent.push_back(run);
  }
  return absent;
}

/// A quick guess at the pages that a plan would bring in. Most launches that use host pages are
/// best left to, and a whole plan for each would cost more than they do.
std::vector<Extent> Pager::wanted_of(const std::vector<Extent>& absent) {
  const std::lock_guard lock{mutex_};
  if (stuck_ || Clock::now() < no_moves_until_ || !gpu::CaptureGate::is_surely_open()) return {};
  const Outlook ahead = outlook();
  if (history_.now() >= horizon_until_) {
    horizon_ = 0;
    for (const PageId page : pool_.table().unpinned(pages::Store::device))
      horizon_ = std::max(horizon_, ahead.distance(page));
    horizon_until_ = history_.now() + kStepsBetweenSurveys;
    unhelped_.clear();
  }
  std::vector<Extent> wanted;
  for (const Extent& run : absent) {
    for (PageId page = round_down(run.start, page_bytes_); page < run.end; page += page_bytes_) {
      if (!unhelped_.contains(page) && (room_ > 0 || ahead.is_worth_a_swap(page, horizon_))) {
        wanted.push_back({page, page + page_bytes_});
      }
    }
  }
  return wanted;
}

/// In `paged`, lets the pager's thread fetch the pages while the GPU works through its queue. False
/// if it has not by the time that the queue is empty.
bool Pager::wait_for_mover(const std::vector<Extent>& wanted) {
  if (mode_ != Mode::paged) return false;
  const auto are_here = [&] {
    return std::ranges::all_of(wanted,
                               [this](Extent page) { return pool_.table().on_host(page).empty(); });
  };
  has_work_.notify_one();
  auto last_look = Clock::now();
  const bool has_ended = await([&] {
    const auto waited = Clock::now() - std::exchange(last_look, Clock::now());
    if (progress_.is_idle()) pool_.paging_counters().stalled_ns += nanoseconds_in(waited);
    return progress_.has_lost_track || are_here() ||
           (progress_.is_idle() && !claims_.is_any_in_flight());
  });
  return !has_ended || are_here();
}

void Pager::fetch_drained(const std::vector<Extent>& wanted) {
  const auto plan_now = [this] {
    const std::lock_guard lock{mutex_};
    return plan(outlook(), placement(), {.batch = kPagesPerDrain});
  };
  const std::lock_guard moving{moving_};
  // A drain also tells more of what each kind costs, so the plan is made again after it.
  if (is_engaged_ && phase_ != Phase::stopped && !plan_now().in.empty()) {
    const Standstill standstill{*this};
    if (standstill.obstacle != Obstacle::none) return;
    const auto scope = pool_.enter();
    room_ = pool_.space().room(pages::Store::device) / page_bytes_;
    move_drained(plan_now(), false);
  }
  const std::lock_guard lock{mutex_};
  for (const Extent& page : wanted) {
    if (!pool_.table().on_host(page).empty()) unhelped_.insert(page.start);
  }
}

void Pager::admit(const Work& work, const Sighting& sighting, Call& call) {
  // The pager may have been engaged since the call began.
  if (call.step == 0) record(work, sighting, call);
  if (gpus_ > 1 && work.kind != Work::Kind::kernel &&
      (sighting.is_opaque || !call.footprint.claims.empty()) &&
      (!work.is_stream_known || gpu::device_of(work.stream) != pool_.ordinal())) {
    is_copied_elsewhere_ = true;
  }
  if (call.step == 0) return;
  std::vector<Extent>& extents = call.footprint.claims;
  for (const auto& [pool, block] : sighting.escapes) {
    if (pool == &pool_) extents.push_back(block);
  }

  Lock lock{mutex_};
  const bool may_use_any = sighting.is_opaque || !call.is_ours;
  const auto is_clear = [&] {
    return !(may_use_any ? claims_.is_any_in_flight() : claims_.is_any_in_flight(extents));
  };
  if (!is_clear()) {
    const auto began = Clock::now();
    ++calls_awaiting_pages_;
    has_landed_.wait(lock, is_clear);
    --calls_awaiting_pages_;
    if (progress_.is_idle())
      pool_.paging_counters().stalled_ns += nanoseconds_in(Clock::now() - began);
  }
  if (!call.is_ours || !work.is_stream_known || phase_ == Phase::stopped) {
    progress_.has_lost_track = true;
    return;
  }
  // Without moves beside it, the GPU's progress matters only as a sign of life.
  const std::optional<Sample> sample = sample_for(call);
  if (mode_ != Mode::paged && !sample && !sighting.is_opaque && total_size(extents) < page_bytes_)
    return;
  call.marker = progress_.open(call.step, sample);
  if (mode_ == Mode::paged) {
    claims_.claim(extents, progress_.newest());
    if (sighting.is_opaque) claims_.claim_all(progress_.newest());
  }
  const bool is_time_to_poll = progress_.newest() % kLaunchesBetweenPolls == 0;
  lock.unlock();
  if (is_time_to_poll) guarded([this] { poll(); });
  if (call.marker) call.marker->before_launch(pool_.device().context(), work.stream);
}

void Pager::finish(gpu::Stream stream, bool was_queued, Call& call) {
  if (call.marker) call.marker->after_launch(pool_.device().context(), stream, was_queued);
}

/// Needs `mutex_`.
std::optional<Sample> Pager::sample_for(const Call& call) {
  if (!call.uses_host) return std::nullopt;
  double on_host = 0;
  double all = 0;
  for (const Touch& touch : call.footprint.touches) {
    on_host += touch.times * static_cast<double>(total_size(pool_.table().on_host(touch.extent)));
    all += touch.times * static_cast<double>(touch.extent.size());
  }
  if (on_host < kFewestBytesToTime || !kinds_.begin_sample(call.kind)) return std::nullopt;
  return Sample{.kind = call.kind, .host_bytes = on_host, .device_bytes = all - on_host};
}

/// Needs `mutex_`.
void Pager::note_time(Kind kind, const Sample* sample, Ticket ticket) {
  if (sample == nullptr) {
    kinds_.give_up(kind);
    return;
  }
  const double rate = link_rate_ > 0 ? link_rate_ : kUsualLinkRate;
  const bool shared_the_link = ticket <= link_shared_until_ || claims_.is_any_in_flight();
  kinds_.learn(*sample, shared_the_link ? rate / 2 : rate);
}

void Pager::note_escapes(const Sighting& sighting) {
  if (mode_ != Mode::paged) return;
  Lock lock{mutex_};
  for (const auto& [pool, block] : sighting.escapes) {
    if (pool != &pool_) continue;
    claims_.note_escape(block);
    // The launch that follows will not name the block, and so would not wait for it.
    has_landed_.wait(lock,
                     [this, extent = block] { return !claims_.is_any_in_flight({&extent, 1}); });
  }
}

}  // namespace moorage::paging
