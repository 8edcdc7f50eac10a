#include "runtime/ipc/offers.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>

namespace moorage::peers {
namespace {

static_assert(Note::kPageUnit == pool::kSmallestPage);

Descriptor any_descriptor() { return Descriptor{open("/", O_PATH | O_CLOEXEC)}; }

/// The driver's result does not say. It may need a second descriptor while it works.
bool lacks_descriptors() {
  const Descriptor first = any_descriptor();
  return !first || !any_descriptor();
}

/// Gives a descriptor a number that the program will not miss, or closes it. A number above the
/// soft limit stays usable, and counts against nothing.
Descriptor out_of_the_way(Descriptor page) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return {};
  if (static_cast<rlim_t>(page.get()) < limit.rlim_cur / 4) return page;
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) != 0) return {};
  Descriptor moved{fcntl(page.get(), F_DUPFD_CLOEXEC, static_cast<int>(limit.rlim_cur))};
  setrlimit(RLIMIT_NOFILE, &limit);
  return moved;
}

}  // namespace

Offers& Offers::get() {
  static auto* const instance = new Offers;
  return *instance;
}

bool Offers::is_own(const Ticket& ticket) {
  const std::lock_guard lock{mutex_};
  return holder_ && holder_->name() == ticket.holder_name;
}

Ticket Offers::offer_block(pool::PinId pin, const pool::Region& region, pool::BlockPages pages) {
  const std::lock_guard lock{mutex_};
  Grant& grant = grant_for(pin, region, std::move(pages));
  Run& run = grant.run->second;
  Ticket ticket = ticket_for(run, grant.token);
  ticket.offset = region.extent.start - run.pages.extent.start;
  return ticket;
}

moorage_pages Offers::offer_pages(pool::PinId pin, const pool::Region& region,
                                  pool::BlockPages pages) {
  const std::lock_guard lock{mutex_};
  Run& run = grant_for(pin, region, std::move(pages)).run->second;
  const Ticket ticket = ticket_for(run, run.common_token);
  // Only the first asks, so that all get the same answer.
  if (!std::exchange(run.was_asked_to_keep, true) && run.pages.are_alike()) keep_descriptors(run);
  return {.ticket = encode(ticket),
          .offset = region.extent.start - run.pages.extent.start,
          .count = run.pages.handles.size(),
          .page_bytes = run.pages.handles.front().extent.size(),
          .descriptors = run.numbers.empty() ? nullptr : run.numbers.data()};
}

Offers::Grant& Offers::grant_for(pool::PinId pin, const pool::Region& region,
                                 pool::BlockPages pages) {
  if (!holder_ || holder_->is_lost()) replace_holder();
  if (const auto known = grants_.find(pin); known != grants_.end()) return known->second;
  const auto [run, is_new] = runs_.try_emplace({pages.extent.start, pages.extent.end});
  if (is_new) run->second = {region.pool, std::move(pages)};
  ++run->second.pins;
  return grants_.emplace(pin, Grant{run}).first->second;
}

void Offers::replace_holder() {
  holder_ = std::make_unique<HolderLink>();
  awaited_.clear();
  for (auto& [pin, grant] : grants_) {
    grant.is_untraceable = true;
    grant.token.reset();
  }
  for (auto& [bounds, run] : runs_) {
    run.tokens = 0;
    run.common_token.reset();
  }
}

/// Makes the token if there is none.
Ticket Offers::ticket_for(Run& run, std::optional<Secret>& token) {
  if (!token) {
    const Secret fresh = new_secret();
    try {
      if (run.tokens == 0) {
        run.number = ++last_run_;
        hand_over(run);
      }
      holder_->tell({Note::Kind::offer, run.number, {fresh}});
    } catch (const std::exception&) {
      review();  // At which the holder drops the pages that it has got so far.
      throw;
    }
    token = fresh;
    ++run.tokens;
  }
  return {.holder_process = holder_->process(),
          .bytes = run.pages.extent.size(),
          .holder_name = holder_->name(),
          .token = *token,
          .run = run.number};
}

void Offers::hand_over(const Run& run) {
  const gpu::Device::Scope scope{run.owner->device()};
  for (std::span rest{run.pages.handles}; !rest.empty();) {
    Note note{Note::Kind::pages, run.number};
    std::vector<Descriptor> batch;
    try {
      for (; !rest.empty() && batch.size() < Note::kMostPages; rest = rest.subspan(1)) {
        batch.push_back(gpu::export_page(rest.front().handle));
        note.page_bytes.push_back(rest.front().extent.size());
      }
    } catch (const CudaError&) {
      // Short of descriptors, it sends as many as it could open.
      if (batch.empty() && !lacks_descriptors()) throw;
      if (batch.empty()) throw Error{"too many open files to share GPU memory; raise `ulimit -n`"};
    }
    holder_->tell(note, batch);
  }
}

/// All of them or none.
void Offers::keep_descriptors(Run& run) {
  gpu::if_possible([&] {
    const gpu::Device::Scope scope{run.owner->device()};
    std::list<Unforked> kept;
    for (const pool::Backing& page : run.pages.handles) {
      if (kept.emplace_back(out_of_the_way(gpu::export_page(page.handle))).get() < 0) return;
    }
    run.kept = std::move(kept);
    for (const Unforked& page : run.kept) run.numbers.push_back(page.get());
  });
}

void Offers::end_grant(pool::PinId pin, const Grant& grant) {
  Run& run = grant.run->second;
  const bool is_last = --run.pins == 0;
  Withdrawn withdrawn{run.owner, grant.is_untraceable ? 1U : 0U};
  for (const auto& token : {grant.token, is_last ? run.common_token : std::nullopt}) {
    if (!token) continue;
    holder_->withdraw(*token);
    awaited_[*token] = pin;
    ++withdrawn.open_tokens;
    --run.tokens;
  }
  if (withdrawn.open_tokens > 0) withdrawn_[pin] = withdrawn;
  if (is_last) runs_.erase(grant.run);
}

void Offers::review() {
  for (const Secret& token : holder_->review()) {
    const auto awaited = awaited_.extract(token);
    const auto found = awaited ? withdrawn_.find(awaited.mapped()) : withdrawn_.end();
    if (found != withdrawn_.end() && --found->second.open_tokens == 0) withdrawn_.erase(found);
  }
}

std::vector<pool::PinId> Offers::withdraw(std::vector<pool::PinId> pins) {
  const std::lock_guard lock{mutex_};
  for (const pool::PinId pin : pins) {
    if (const auto grant = grants_.extract(pin)) end_grant(pin, grant.mapped());
  }
  const auto may_be_open = [this](pool::PinId pin) { return withdrawn_.contains(pin); };
  if (!awaited_.empty() && std::ranges::any_of(pins, may_be_open)) review();
  std::erase_if(pins, may_be_open);
  return pins;
}

void Offers::withdraw_all_of(const pool::Pool& owner) {
  const std::lock_guard lock{mutex_};
  if (!holder_) return;
  std::erase_if(grants_, [&](const auto& entry) {
    const bool is_its = entry.second.run->second.owner == &owner;
    if (is_its) end_grant(entry.first, entry.second);
    return is_its;
  });
  review();
  std::erase_if(withdrawn_, [&](const auto& entry) { return entry.second.owner == &owner; });
}

}  // namespace moorage::peers
