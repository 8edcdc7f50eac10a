// A pool's life, its arenas, and giving memory back.
#include "memory/pool/pool.hpp"

#include <algorithm>
#include <utility>

#include "memory/pool/accounts/misuse.hpp"

namespace moorage::pool {
namespace {

/// The driver needs some memory of its own beside what an allocation asks for.
constexpr std::uint64_t kYieldMargin = 64_MiB;
/// Stranded memory is slow to free, so a call that does not say what it needs gets only this much.
constexpr std::uint64_t kYieldForUnknownNeed = 1_GiB;
/// Even an idle context's fence waits for its slice of a GPU that another process is using.
constexpr std::chrono::milliseconds kBriefWait{25};

/// Opens the budget, and gives the size of the pool's pages.
std::uint64_t open_budget(const gpu::Device& device, const Settings& settings, Budget& budget) {
  budget.open(device, settings);
  if (!maps_pages(device, settings)) return kSmallestPage;
  return std::max(page_size_for(budget.capacity(), settings.has_pager), gpu::smallest_page(device));
}

gpu::Device::Scope scope_of(const gpu::Device& device) {
  device.prepare();
  return gpu::Device::Scope{device};
}

}  // namespace

Pool::Running::Running(gpu::Device started, Pool& pool)
    : device{std::move(started)},
      space{device, pool.budget_, open_budget(device, pool.settings_, pool.budget_)},
      reclaimer{space, pool.settings_, pool.lanes_, pool.mutex_},
      placer{pool.settings_, pool.budget_, pool.meter_,    pool.lanes_,
             heap,           reclaimer,    *pool.observer_} {}

Pool::Session::Session(Pool& pool, bool is_beside_moves)
    : running{pool.start()},
      scope_{pool.enter()},
      lock{pool.mutex_, is_beside_moves ? nullptr : &running.space.marks()} {}

gpu::Device::Scope Pool::enter() {
  {
    const std::lock_guard lock{mutex_};
    unpin_closed_arenas();
    unpin_closed_exports();
  }
  return scope_of(running_->device);
}

Pool::Pool(const Settings& settings, std::unique_ptr<Observer> observer)
    : ordinal_{settings.device}, observer_{std::move(observer)} {
  budget_.host_ledger = {[this](std::uint64_t bytes) { return observer_->claim_host(bytes); },
                         [this](std::uint64_t bytes) { observer_->release_host(bytes); }};
  configure(settings);
}

Pool::~Pool() {
  if (!has_started()) return;
  end_all_registrations();
  lanes_.forget_pages();
  gpu::if_possible([this] {
    // It keeps the context open while the rest goes.
    const gpu::Device device = running_->device;
    const auto scope = scope_of(device);
    gpu::if_possible([&] { running_->reclaimer.rule().fences().finish(gpu::Fences::now()); });
    running_.reset();
  });
}

void Pool::configure(const Settings& settings) {
  if (has_started()) return;
  const std::unique_lock lock{mutex_, std::try_to_lock};  // Whoever has it is starting the pool.
  if (!lock || has_started()) return;
  settings_ = settings;
  budget_.set_device_limit(settings.limit);
}

Pool::Running& Pool::start() {
  if (has_started()) return *running_;
  observer_->will_start();
  try {
    // Before the mutex: opening the context waits for a reset, which needs that.
    gpu::Device device{ordinal_};
    const std::lock_guard lock{mutex_};
    if (has_started()) return *running_;
    observer_->starting(settings_, device);
    watches_blocks_ = observer_->watches_blocks();
    {
      const gpu::Device::Scope scope{device};
      running_.emplace(device, *this);
    }
    started_.store(true, std::memory_order_release);
    lanes_.open(running_->heap.largest_small());
    observer_->started(*this, meter_);
    return *running_;
  } catch (...) {
    observer_->gave_up();
    throw;
  }
}

bool Pool::start_afresh(const std::function<bool(Tag)>& survivors) {
  if (!has_started()) return true;
  const std::vector<RangeView> live = live_ranges();
  PoolLock lock{mutex_, &space().marks()};
  const auto survives = [&](Tag tag) { return tag != 0 && survivors(tag); };
  const bool has_survivors =
      running_->heap.survive_reset() && std::ranges::any_of(live, survives, &RangeView::tag);
  lanes_.drop_holders(UINT32_MAX);
  arenas_.close_all();
  end_all_registrations();
  is_stocked_ = running_->space.keeps_host_pages = false;
  lock.unlock();
  // An object of a library may outlive the reset, and free its block at any time. That is harmless
  // only if no new block gets the address: its whole page is retired, or where a survivor may share
  // the page, the block is kept.
  for (const RangeView& block : live) {
    const bool is_kept = has_survivors && (block.tag == 0 || survives(block.tag));
    if (!is_kept) free_unused(block.extent.start);
  }
  const gpu::OwnCalls own;
  const gpu::Relaxed relaxed;
  lock.lock();
  if (!running_->heap.remaps()) unpin_lost_exports();
  unpin_closed_arenas();
  unpin_closed_exports();
  // Another context's work may never end. Only a page that is to be retired is worth a long wait.
  Reclaimer::Asker asker;
  if (has_survivors || std::ranges::count(live, 0, &RangeView::tag) == 0)
    asker.patience = kBriefWait;
  running_->reclaimer.trim(0, 0, asker, lock);
  for (const RangeView& block : live) {
    if (block.tag == 0 && !has_survivors) running_->heap.retire_address(block.extent.start);
  }
  return has_survivors;
}

ArenaId Pool::open_arena() {
  const std::lock_guard lock{mutex_};
  return arenas_.open();
}

void Pool::close_arena(ArenaId arena) {
  const std::lock_guard lock{mutex_};
  if (!arenas_.close(arena)) throw Misuse{ArenaNotOpen{arena}};
}

/// Null for no arena. Needs the mutex.
std::shared_ptr<Arena> Pool::open_arena_of(ArenaId arena) const {
  std::shared_ptr<Arena> found = arenas_.find(arena);
  if (arena != 0 && !found) throw Misuse{ArenaNotOpen{arena}};
  return found;
}

void Pool::allow_peer(int ordinal) {
  if (ordinal == ordinal_) return;
  const Session session{*this};
  require_gpu(ordinal);
  if (!session.running.device.is_reachable_from(ordinal)) throw Misuse{NotAPeer{ordinal, ordinal_}};
  session.running.reclaimer.rule().allow_peer(ordinal);
  session.running.heap.allow_peer(ordinal);
}

void Pool::require_gpu(int ordinal) {
  const int count = gpu::Device::count();
  if (ordinal < 0 || ordinal >= count) throw Misuse{NoSuchGpu{ordinal, count}};
}

void Pool::allow_overflow(bool has_pager) {
  const std::lock_guard lock{mutex_};
  settings_.has_pager = has_pager;
  budget_.allow_overflow();
}

void Pool::set_limit(std::uint64_t bytes) {
  start();
  {
    const std::lock_guard lock{mutex_};
    settings_.limit = bytes;
    settings_.size = std::min(settings_.size, bytes);
    budget_.set_device_limit(bytes);
  }
  if (budget_.taken(Store::device) <= bytes) return;
  Session session{*this};
  session.running.reclaimer.trim(bytes, 0, {}, session.lock);
}

void Pool::trim(std::uint64_t keep_bytes) {
  if (!has_started()) return;
  Session session{*this};
  session.running.space.keeps_host_pages = false;
  session.running.reclaimer.trim(std::max(keep_bytes, settings_.size), settings_.size, {},
                                 session.lock);
}

std::uint64_t Pool::yield(std::uint64_t bytes) {
  // The call that lacks memory may be the one that opens the context again.
  if (!has_started() || budget_.taken(Store::device) == 0) return 0;
  if (!can_release_within(Vigil::kLong)) return 0;
  Session session{*this};
  const std::uint64_t taken = budget_.taken(Store::device);
  const std::uint64_t lacking = excess(bytes, session.running.device.free_bytes());
  Reclaimer& reclaimer = session.running.reclaimer;
  reclaimer.trim(excess(taken, lacking + kYieldMargin), 0,
                 {.is_patient = true, .patience = reclaimer.patience()}, session.lock);
  if (const std::uint64_t short_by = excess(bytes, session.running.device.free_bytes());
      short_by > 0 && reclaimer.owes(short_by, false)) {
    reclaimer.trim(excess(budget_.taken(Store::device), short_by), 0,
                   {.is_patient = true, .patience = Vigil::kOwed}, session.lock);
  }
  // The guard asks for more than any GPU has when it cannot tell.
  const bool is_known = bytes <= session.running.device.total_bytes();
  const std::uint64_t rest =
      excess(is_known ? bytes : kYieldForUnknownNeed, session.running.device.free_bytes());
  const std::uint64_t stranded = rest > 0 ? stranded_bytes() : 0;
  if (rest > 0 && (!is_known || rest <= stranded)) {
    session.lock.unlock();
    free_stranded(rest + kYieldMargin, is_known ? patience_for(stranded) : std::chrono::seconds{});
  }
  return excess(taken, budget_.taken(Store::device));
}

/// Freeing a chunk waits for all queued work, with the mutex held. That work may itself be waiting
/// for the program, which would then wait for the mutex.
bool Pool::can_release_within(Vigil::Clock::duration patience) {
  if (running_->heap.remaps()) return true;
  const auto scope = scope_of(running_->device);
  return fences().await_all(patience) != gpu::QueuedWork::unfinished;
}

std::uint64_t Pool::give_back(std::uint64_t bytes) {
  if (!has_started()) return 0;
  if (!can_release_within(kBriefWait)) {
    const std::uint64_t taken = budget_.taken(Store::device) + budget_.taken(Store::host);
    return std::min(bytes, excess(taken, stats().live_bytes));
  }
  const Session session{*this};
  const std::uint64_t keep = std::max(excess(budget_.taken(Store::device), bytes), settings_.size);
  session.running.reclaimer.trim_without_waiting(keep, settings_.size);
  return std::min(excess(budget_.taken(Store::device), keep),
                  session.running.reclaimer.delayed_bytes() + pins_.lingering_bytes);
}

void Pool::wait_and_give_back(std::uint64_t bytes, Vigil::Clock::duration patience) {
  if (!has_started()) return;
  Session session{*this};
  const std::uint64_t keep = std::max(excess(budget_.taken(Store::device), bytes), settings_.size);
  session.running.reclaimer.trim(keep, settings_.size, {.patience = patience}, session.lock);
}

std::optional<std::uint64_t> Pool::idle_bytes() {
  if (!has_started() || !running_->heap.remaps()) return 0;
  const std::unique_lock lock{mutex_, std::try_to_lock};
  if (!lock) return std::nullopt;
  unpin_closed_exports();
  return excess(budget_.taken(Store::device),
                running_->placer.device_bytes_in_use() + registered_free_bytes()) +
         round_down(stranded_bytes(), running_->heap.page_bytes());
}

std::uint64_t Pool::delayed_bytes() {
  if (!has_started()) return 0;
  const std::lock_guard lock{mutex_};
  return running_->reclaimer.delayed_bytes();
}

}  // namespace moorage::pool
