#include "memory/paging/forecast.hpp"

#include <algorithm>

#include "memory/paging/graphs.hpp"
#include "memory/paging/tuning.hpp"
#include "memory/program/program_area.hpp"

namespace moorage::paging {

namespace {

/// A plan trades page for page. So it leaves out the program's memory that is larger than a page
/// and must move whole.
std::vector<PageId> swappable_in(const pool::PageTable& table, pages::Store store) {
  std::vector<PageId> pages = table.unpinned(store);
  std::erase_if(pages, [&](PageId page) {
    const std::uint64_t start = start_of(page);
    const auto first = start >= program::kFirstTableAddress ? table.find(start) : std::nullopt;
    return first && first->extent.start == start && first->extent.size() > table.page_bytes() &&
           (store != pages::Store::device || !first->area->may_cut(*first));
  });
  return pages;
}

}  // namespace

Forecast::Forecast(pool::Pool& pool)
    : pool_{pool},
      page_bytes_{pool.table().page_bytes()},
      history_{page_bytes_},
      blocks_{page_bytes_, pool.budget().capacity()} {}

void Forecast::record(const Work& work, const CallArguments& arguments, Launch& launch) {
  std::vector<Mention> mentions;
  for (const auto& [pool, mention] : arguments.mentions) {
    if (pool == &pool_) mentions.push_back(mention);
  }
  std::vector<Touch> touches;
  if (work.kind == Work::Kind::graph) touches = graphs().touches(work.graph, pool_);
  for (const auto& [pool, span] : arguments.spans) {
    if (pool == &pool_) touches.push_back({span});
  }
  launch.is_ours = pool_.device().context()->is_current();
  const bool may_use_pool = launch.is_ours || !mentions.empty() || !touches.empty() ||
                            pool_.fences().covers_peers() || gpu::OtherContexts::exist();
  if (!may_use_pool) return;

  const std::lock_guard lock{mutex_};
  launch.step = history_.now() + 1;
  if (launch.step % kStepsBetweenSurveys == 0) {
    most_live_ = std::max(most_live_, pool_.stats().live_bytes);
  }
  launch.footprint = blocks_.footprint(
      {launch.step, mixed(arguments.function, work.grid_blocks), arguments.scalars}, mentions);
  for (const Touch& touch : touches) {
    launch.footprint.touches.push_back(touch);
    launch.footprint.claims.push_back(touch.extent);
  }
  if (arguments.function != 0) {
    launch.kind = costs_.of(arguments.function, work.grid_blocks, launch.footprint.touches);
  }
  history_.add(launch.kind, launch.footprint.touches);
}

std::uint64_t Forecast::latest_step() {
  const std::lock_guard lock{mutex_};
  return history_.now();
}

std::uint64_t Forecast::take_most_live() {
  const std::lock_guard lock{mutex_};
  return std::max(std::exchange(most_live_, 0), pool_.stats().live_bytes);
}

Moves Forecast::plan(std::size_t room, const Terms& terms) {
  const Placement placement{swappable_in(pool_.table(), pages::Store::host),
                            swappable_in(pool_.table(), pages::Store::device), room};
  const std::lock_guard lock{mutex_};
  return paging::plan({history_, costs_.passes()}, placement, terms);
}

std::vector<PageId> Forecast::coldest_first(pages::Store store) {
  const std::lock_guard lock{mutex_};
  return paging::coldest_first({history_, costs_.passes()}, pool_.table().unpinned(store));
}

std::vector<Extent> Forecast::wanted_of(const std::vector<Extent>& absent, std::size_t room) {
  const std::lock_guard lock{mutex_};
  const Outlook ahead{history_, costs_.passes()};
  if (history_.now() >= horizon_until_) {
    horizon_ = 0;
    for (const PageId page : pool_.table().unpinned(pages::Store::device)) {
      horizon_ = std::max(horizon_, ahead.distance(page));
    }
    horizon_until_ = history_.now() + kStepsBetweenSurveys;
    unhelped_.clear();
  }
  std::vector<Extent> wanted;
  for (const Extent& run : absent) {
    for (const PageId page : pages::pages_in(run, page_bytes_)) {
      if (!unhelped_.contains(page) && (room > 0 || ahead.is_worth_a_swap(page, horizon_))) {
        wanted.push_back(extent_of(page, page_bytes_));
      }
    }
  }
  return wanted;
}

void Forecast::note_fetched(const std::vector<Extent>& wanted) {
  const std::lock_guard lock{mutex_};
  for (const Extent& page : wanted) {
    if (!pool_.table().on_host(page).empty()) unhelped_.insert(PageId{page.start});
  }
}

void Forecast::note_pages_moved() {
  const std::lock_guard lock{mutex_};
  horizon_until_ = 0;
}

std::optional<Sample> Forecast::sample_for(const Launch& launch) {
  if (!launch.uses_host) return std::nullopt;
  double on_host = 0;
  double all = 0;
  for (const Touch& touch : launch.footprint.touches) {
    on_host += touch.times * static_cast<double>(total_size(pool_.table().on_host(touch.extent)));
    all += touch.times * static_cast<double>(touch.extent.size());
  }
  const std::lock_guard lock{mutex_};
  if (on_host < kFewestBytesToTime || !costs_.begin_sample(launch.kind)) return std::nullopt;
  return Sample{.kind = launch.kind, .host_bytes = on_host, .device_bytes = all - on_host};
}

void Forecast::note_time(Kind kind, const Sample* sample, bool shared_the_link) {
  const std::lock_guard lock{mutex_};
  const double rate = link_rate_ > 0 ? link_rate_ : kUsualLinkRate;
  sample != nullptr ? costs_.learn(*sample, shared_the_link ? rate / 2 : rate)
                    : costs_.give_up(kind);
}

bool Forecast::is_being_tried(Kind kind) {
  const std::lock_guard lock{mutex_};
  return costs_.is_being_tried(kind);
}

void Forecast::note_link_rate(double bytes_per_second) {
  const std::lock_guard lock{mutex_};
  link_rate_ = std::max(link_rate_, bytes_per_second);
}

}  // namespace moorage::paging
