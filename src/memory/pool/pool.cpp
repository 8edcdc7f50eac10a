#include "memory/pool/pool.hpp"

#include <algorithm>
#include <utility>

#include "memory/pool/accounts/misuse.hpp"

namespace moorage::pool {
namespace {

/// Opens the budget, and gives the size of the pool's pages.
std::uint64_t open_budget(const gpu::Device& device, const Settings& settings, Budget& budget) {
  budget.open(device, settings);
  if (!maps_pages(device, settings)) return kSmallestPage;
  return std::max(page_size_for(budget.capacity(), settings.has_pager), gpu::smallest_page(device));
}

Lane& lane_of(std::uint64_t address) {
  Lane* lane = lane_directory.find(address);
  if (lane == nullptr) throw Misuse{NotALiveBlock{address}};
  return *lane;
}

template <typename T>
T if_live(std::optional<T> found, std::uint64_t address) {
  if (!found) throw Misuse{NotALiveBlock{address}};
  return *std::move(found);
}

}  // namespace

// ---- Its life

Pool::Running::Running(gpu::Device started, Pool& pool)
    : device{std::move(started)},
      space{device, pool.budget_, open_budget(device, pool.settings_, pool.budget_)},
      reclaimer{space, pool.settings_, pool.lanes_, pool.mutex_},
      part{pool,        pool.mutex_, pool.settings_, pool.accounts_,
           pool.lanes_, reclaimer,   pool.provider_},
      exports{part, pool.arenas_} {}

Pool::Pool(const Settings& settings, std::unique_ptr<Observer> observer, RoomProvider& provider)
    : ordinal_{settings.device}, observer_{std::move(observer)}, provider_{provider} {
  budget_.host_ledger = {[this](std::uint64_t bytes) { return provider_.claim_host(bytes); },
                         [this](std::uint64_t bytes) { provider_.release_host(bytes); }};
  budget_.on_device_change = [this] { provider_.held_changed(); };
  configure(settings);
}

Pool::~Pool() {
  if (!has_started()) return;
  running_->registrations.end_all();
  lanes_.forget_pages();
  gpu::if_possible([this] {
    // It keeps the context open while the rest goes.
    const gpu::Device device = running_->device;
    const auto scope = device.enter();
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

Pool::Running& Pool::start_cuda() {
  observer_->will_start();
  try {
    // Before the mutex: opening the context waits for a reset, which needs that.
    gpu::Device device{ordinal_};
    const std::lock_guard lock{mutex_};
    if (has_started()) return *running_;
    observer_->starting(settings_, device);
    watches_blocks_ = observer_->watches_blocks();
    first_settings_ = settings_;
    {
      const gpu::Device::Scope scope{device};
      running_.emplace(device, *this);
    }
    started_.store(true, std::memory_order_release);
    lanes_.open(running_->heap.largest_small());
    observer_->started(*this, accounts_.meter);
    return *running_;
  } catch (...) {
    observer_->gave_up();
    throw;
  }
}

gpu::Device::Scope Pool::enter() {
  exports().collect();
  return running_->device.enter();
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
  running_->registrations.end_all();
  running_->placer.forget_stock();
  running_->space.keeps_host_pages = false;
  const bool has_objects = maps_pages() && std::ranges::count(live, 0, &RangeView::tag) > 0;
  const bool needs_fence =
      has_objects && !has_survivors && running_->reclaimer.has_unfinished_frees();
  lock.unlock();
  const gpu::OwnCalls own;
  const gpu::Relaxed relaxed;
  // Another context's work may never end, and then no page can be retired.
  const auto is_held_up = [&] {
    const gpu::QueuedWork work = fences().await_all(Vigil::kLong);
    return work == gpu::QueuedWork::unfinished || work == gpu::QueuedWork::behind_capture;
  };
  const bool keeps_objects = has_survivors || (needs_fence && is_held_up());
  // An object of a library may outlive the reset, and free its block at any time. That is harmless
  // only if no new block gets the address: its whole page is retired, or else the block is kept, as
  // where a survivor may share the page.
  for (const RangeView& block : live) {
    const bool is_kept = block.tag == 0 ? keeps_objects : has_survivors && survives(block.tag);
    if (!is_kept) free_unused(block.extent.start);
  }
  if (const std::lock_guard only_for_this{mutex_}; !maps_pages()) exports().forget_lingering();
  exports().collect();
  lock.lock();
  Reclaimer::Asker asker;
  if (keeps_objects || !has_objects) asker.patience = Wait::kMoment;
  running_->reclaimer.trim(0, 0, asker, lock);
  for (const RangeView& block : live) {
    if (block.tag == 0 && !keeps_objects) running_->heap.retire_address(block.extent.start);
  }
  return has_survivors;
}

// ---- Blocks, off the common path

std::uint64_t Pool::announce(Grant grant, const Client& client, std::uint64_t bytes,
                             gpu::Stream stream) {
  if (grant && watches_blocks_) observer_->allocated(client, grant.address, bytes, stream);
  return settle(grant, client);
}

[[gnu::noinline]] std::uint64_t Pool::try_allocate_watched(Lane& lane, const Client& client,
                                                           std::uint64_t bytes, gpu::Stream stream,
                                                           Tag tag) {
  const Order order = order_of(client, bytes, {.tag = tag});
  return announce(lane.try_allocate(stream, client.trusted_holders(), order), client, bytes,
                  stream);
}

/// The observer hears of the free before the address can be allocated again.
[[gnu::noinline]] bool Pool::try_free_watched(Lane& lane, std::uint64_t address, RangeView& view) {
  Range* const range = lane.try_retire_watched(address, view);
  if (range == nullptr) return false;
  observer_->freed(address, view.requested, view.stream);
  lane.release(range, gpu::Fences::now());
  return true;
}

std::optional<LaneKind> Pool::kind_for(const Client& client, gpu::Stream stream,
                                       const Wishes& wishes) {
  if (stream == MOORAGE_STREAM_ANY) return AnyStreamLane{.is_aligned = wishes.is_aligned};
  return running_->streams.kind_for(client, stream);
}

std::uint64_t Pool::try_allocate_unheld(const Client& client, std::uint64_t bytes,
                                        gpu::Stream stream, const Wishes& wishes) {
  if (!has_started() || bytes - 1 >= RangeHeap::kMaxSize || stream == MOORAGE_STREAM_ORIGIN)
    return 0;
  stream = gpu::normalised(stream);
  const std::optional<LaneKind> kind = kind_for(client, stream, wishes);
  Lane* lane = kind ? lanes_.guess(*kind) : nullptr;
  if (lane == nullptr) return 0;
  // A held stream that the common path could not find goes on, to be remembered again.
  const std::uint32_t unless_held_by = stream == nullptr ? 0 : client.trusted_holders();
  return announce(lane->try_allocate({*kind}, unless_held_by, order_of(client, bytes, wishes)),
                  client, bytes, stream);
}

Pool::Allocation Pool::allocate(const Client& client, std::uint64_t bytes, gpu::Stream stream,
                                const Wishes& wishes) {
  if (bytes == 0) return {};
  if (stream == MOORAGE_STREAM_ORIGIN) throw Misuse{WrongStream::origin_to_allocate};
  stream = gpu::normalised(stream);
  if (wishes.arena == 0) {
    if (const std::uint64_t address = try_allocate_unheld(client, bytes, stream, wishes))
      return {address};
    if (const Grant grant = try_host_pages(client, bytes, stream, wishes)) {
      return {announce(grant, client, bytes, stream)};
    }
  }
  provider_.will_place(*this);
  const Grant grant = place(client, bytes, stream, wishes);
  if (gpu_size()) gpu::if_possible([this] { stay_within_gpu_size(); });
  note_host_pages();
  return {announce(grant, client, bytes, stream), true};
}

/// The common path does not look at the size, so the lanes must not have more than that to give.
void Pool::stay_within_gpu_size() {
  const std::uint64_t page = table().page_bytes();
  const std::uint64_t surplus = excess(budget_.taken(Store::device) + table().host_bytes(),
                                       round_up(*gpu_size(), page) + page);
  if (surplus > 0) release(Amount::up_to(surplus), Wait::a_moment());
}

void Pool::note_host_pages() {
  if (running_->heap.remaps() ? table().host_bytes() > 0 : budget_.taken(Store::host) > 0) {
    if (budget_.limit(Store::host) > 0 && !has_overflowed_.exchange(true)) {
      observer_->overflowed(budget_.taken(Store::device), budget_.limit(Store::host));
    }
    provider_.placed_beside_host_pages(*this);
  }
}

Grant Pool::try_host_pages(const Client& client, std::uint64_t bytes, gpu::Stream stream,
                           const Wishes& wishes) {
  if (!has_overflowed_ || bytes > RangeHeap::kMaxSize) return {};
  const std::optional<LaneKind> kind = kind_for(client, stream, wishes);
  if (!kind) return {};
  const std::lock_guard lock{mutex_};
  return running_->placer.reuse_host_pages(*kind, order_of(client, bytes, wishes));
}

Grant Pool::place(const Client& client, std::uint64_t bytes, gpu::Stream stream,
                  const Wishes& wishes) {
  ArenaId arena = wishes.arena;
  // The stream is looked at first, in the caller's context.
  const gpu::Device& gpu = device();
  gpu.prepare();
  running_->reclaimer.rule().notice(stream);
  const std::optional<LaneKind> plain = running_->reclaimer.rule().kind_for(stream);
  const gpu::StreamId by_handle = gpu::identify_by_handle(gpu, stream);
  const bool is_held = stream != nullptr && [&] {
    const std::lock_guard lock{mutex_};
    return (lanes_.held(stream).holders & client.bit()) != 0;
  }();
  std::optional<gpu::Capture> capture;
  if (!plain && !is_held && arena == 0) capture.emplace(gpu, stream);

  Session session{*this, true};
  pages::RangeLock& marks = running_->space.marks();
  const std::uint64_t landings = marks.landings();
  if (capture) arena = arenas_.of(*capture);
  Placer::Request request{.order = order_of(client, bytes, wishes),
                          .stream = stream,
                          .arena = open_arena_of(arena),
                          .is_capturing = !plain};
  if (stream == MOORAGE_STREAM_ANY) {
    request.kind = AnyStreamLane{arena, wishes.is_aligned};
  } else if (arena != 0) {
    request.kind = ArenaLane{arena, by_handle};
  } else if (plain) {
    request.kind = *plain;
  } else if (const LaneTable::Held held = lanes_.held(stream); held.holders != 0) {
    request.kind = held.kind;
  } else {
    throw Misuse{WrongStream::capturing_to_hold};  // It was released meanwhile.
  }

  Placer& placer = running_->placer;
  const std::uint64_t left = left_of_gpu_size();
  if (placer.stock(session.lock) && bytes <= std::min(left, RangeHeap::kMaxSize)) {
    if (settings_.has_pager && !request.is_capturing && table().host_bytes() == 0) {
      stranded().make_room(bytes, Stranded::Need::to_stay_on_gpu, session.lock);
    }
    const auto has_found_more = [&] {
      // Pages in flight hide memory, so no request fails before a try with none.
      if (marks.has_flown_since(landings) && session.lock.hold_pages_still(marks)) return true;
      if (exports().lift_seals()) return true;
      return !request.is_capturing &&
             (stranded().make_room(bytes, Stranded::Need::not_to_fail, session.lock) ||
              registrations().end_idle(client));
    };
    do {
      if (const Grant grant = placer.place(request, session.lock)) return grant;
    } while (has_found_more());
  }
  ++accounts_.failures;
  Shortage shortage = placer.explain(request, stats());
  shortage.observer = observer_.get();
  if (bytes > left) shortage.gpu_size = *gpu_size();
  shortage.left_of_gpu_size = left;
  session.lock.unlock();
  observer_->refused(*this, shortage, stream);
  throw shortage;  // NOLINT(misc-throw-by-value-catch-by-reference): the observer sees it first.
}

void Pool::claim(const Client& client, ArenaId arena, std::uint64_t address, std::uint64_t bytes) {
  Session session{*this, true};
  static_cast<void>(open_arena_of(arena));
  gpu::Stream stream = nullptr;
  const auto attempt = [&] {
    Lane* lane = lane_directory.find(address);
    if (lane == nullptr || &lane->pool() != this || lane->key().arena() != arena) return Grant{};
    stream = lane->stream();
    return lane->claim(order_of(client, bytes, {}), address);
  };
  Grant grant;
  if (bytes - 1 < RangeHeap::kMaxSize && address % RangeHeap::kUnit == 0) {
    Reclaimer& reclaimer = running_->reclaimer;
    grant = attempt();
    if (!grant && reclaimer.waiting_room().bytes() > 0) {
      reclaimer.wait({}, false, session.lock);
      grant = attempt();
    }
  }
  if (!grant) throw Misuse{NotFree{address, bytes, arena}};
  announce(grant, client, bytes, stream);
}

void Pool::free(std::uint64_t address, gpu::Stream stream, Users users) {
  free(lane_of(address), address, gpu::normalised(stream), users);
}

void Pool::free_unused(std::uint64_t address) {
  free(lane_of(address), address, MOORAGE_STREAM_ANY, std::nullopt);
}

void Pool::free_finished(std::uint64_t address) {
  Lane& lane = lane_of(address);
  const ReuseRule& rule = lane.pool().running_->reclaimer.rule();
  const Lane::Owner owner = if_live(lane.owner_of(address), address);
  // A caller whose work is still queued is usually lucky alone, so the block's stream is heeded if
  // it can be marked. Otherwise the block would wait for the whole device.
  if (!owner.is_held_tenant && rule.is_own_stream(owner.kind, CU_STREAM_PER_THREAD)) {
    free(lane, address, CU_STREAM_PER_THREAD, Users::one_stream);
  } else {
    free(lane, address, MOORAGE_STREAM_ORIGIN,
         owner.is_held_tenant ? std::optional{Users::one_stream} : std::nullopt);
  }
}

void Pool::wait_and_free(std::uint64_t address, const std::shared_ptr<gpu::Context>& context) {
  Lane& lane = lane_of(address);
  Running& running = *lane.pool().running_;
  const bool is_unused =
      running.reclaimer.rule().wait_for_context(context ? context : running.device.context());
  free(lane, address, MOORAGE_STREAM_ANY, is_unused ? std::nullopt : std::optional{Users::any});
}

/// With no `users`, all the work that could use the block is known to have finished. With
/// MOORAGE_STREAM_ORIGIN, that may leave the work on earlier blocks at its addresses.
void Pool::free(Lane& lane, std::uint64_t address, gpu::Stream stream, std::optional<Users> users) {
  Pool& pool = lane.pool();
  Lane::Retired block = if_live(lane.retire(address), address);
  Range* const range = block.range;
  const RangeView view = block.view;

  if (pool.watches_blocks_) {
    const bool is_named = stream != MOORAGE_STREAM_ORIGIN && stream != MOORAGE_STREAM_ANY;
    pool.observer_->freed(address, view.requested, is_named ? stream : view.stream);
  }
  if (block.was_pinned && !pool.exports().unpin(view.extent, range)) return;
  if (users) return pool.streams().release(lane, std::move(block), stream, *users);
  stream == MOORAGE_STREAM_ORIGIN ? lane.release_unused(range) : lane.release(range, Epoch::none);
}

bool Pool::try_describe_and_free(std::uint64_t address, moorage_block& block) {
  Lane* lane = lane_directory.find(address);
  if (lane == nullptr) return false;
  Pool& pool = lane->pool();
  RangeView view;
  const bool is_freed = pool.watches_blocks_
                            ? pool.try_free_watched(*lane, address, view)
                            : lane->try_free(address, MOORAGE_STREAM_ORIGIN, &view);
  if (is_freed) block = pool.block_of(view);
  return is_freed;
}

void Pool::record_stream(std::uint64_t address, gpu::Stream stream, std::optional<int> device) {
  stream = gpu::normalised(stream);
  Lane& lane = lane_of(address);
  Pool& pool = lane.pool();
  const int ordinal = device.value_or(pool.ordinal_);
  if (ordinal != pool.ordinal_) require_gpu(ordinal);
  ReuseRule& rule = pool.running_->reclaimer.rule();
  const LaneKind kind = if_live(lane.owner_of(address), address).kind;
  const bool is_named = stream != MOORAGE_STREAM_ANY && ordinal == pool.ordinal_;
  if (stream == MOORAGE_STREAM_ORIGIN || (is_named && rule.is_own_stream(kind, stream))) return;
  if (!lane.add_user(address, rule.user_for(stream, ordinal))) throw Misuse{NotALiveBlock{address}};
}

Pool& Pool::owner_of(std::uint64_t address) { return lane_of(address).pool(); }

moorage_block Pool::describe(std::uint64_t address) {
  Lane& lane = lane_of(address);
  return lane.pool().block_of(if_live(lane.describe(address), address));
}

moorage_block Pool::describe_around(std::uint64_t address) {
  Lane* lane = lane_directory.find(address);
  const auto view = lane != nullptr ? lane->describe_around(address) : std::nullopt;
  if (!view) throw Misuse{NotInALiveBlock{address}};
  return lane->pool().block_of(*view);
}

std::optional<Region> Pool::region_around(std::uint64_t address) {
  Lane* lane = lane_directory.find(address);
  return lane != nullptr ? lane->pool().exports().region_around(*lane, address) : std::nullopt;
}

// ---- Streams, arenas and peers

void Pool::hold(const Client& client, gpu::Stream stream, bool holds) {
  stream = gpu::normalised(stream);
  if (gpu::is_per_thread(stream) || stream == MOORAGE_STREAM_ANY ||
      stream == MOORAGE_STREAM_ORIGIN) {
    throw Misuse{WrongStream::not_created_to_hold};
  }
  if (stream != nullptr && (holds || has_started())) streams().hold(client, stream, holds);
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
  if (!running_->device.is_reachable_from(ordinal)) throw Misuse{NotAPeer{ordinal, ordinal_}};
  running_->reclaimer.rule().allow_peer(ordinal);
  running_->heap.allow_peer(ordinal);
}

void Pool::require_gpu(int ordinal) {
  const int count = gpu::Device::count();
  if (ordinal < 0 || ordinal >= count) throw Misuse{NoSuchGpu{ordinal, count}};
}

// ---- Limits and figures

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
  running_->reclaimer.trim(bytes, 0, {}, session.lock);
}

Released Pool::release(Amount amount, Wait wait) {
  if (!has_started()) return {};
  if (amount.kind == Amount::Kind::all_but) running_->space.keeps_host_pages = false;
  // The call that lacks memory may be the one that opens the context again.
  const bool is_for_call = amount.kind == Amount::Kind::for_call;
  if (holds_nothing() || (is_for_call && budget_.taken(Store::device) == 0)) return {};
  if (!maps_pages() && wait.kind != Wait::Kind::for_all_work) {
    // Freeing a chunk waits for all queued work, with the mutex held. That work may itself be
    // waiting for the program, which would then wait for the mutex.
    const auto scope = running_->device.enter();
    if (fences().await_all(wait.patience) == gpu::QueuedWork::unfinished) {
      return {0, std::min(amount.bytes, excess(budget_.taken_in_all(), accounts_.live_bytes()))};
    }
  }
  Session session{*this};
  return running_->releaser.release(amount, wait, session.lock);
}

void Pool::empty_cache(const Client& client, std::uint64_t keep_bytes) {
  if (!has_started()) return;
  if (keep_bytes == 0) {
    caches().empty(client.bit());
    registrations().empty_cache_of(client);
  }
  const std::vector<RangeView> live = live_ranges();
  const bool would_wait =
      client.cache != Cache::none && (keep_bytes == 0 ? accounts_.note_emptied(client.account, live)
                                                      : accounts_.has_freed(client.account, live));
  release(Amount::all_but(keep_bytes),
          would_wait ? Wait::for_all_work() : Wait::at_most(Vigil::kLong));
}

moorage_stats Pool::stats() {
  moorage_stats stats = accounts_.stats(budget_);
  if (!has_started()) return stats;
  const HeapCounters& counters = running_->heap.counters();
  stats.waiting_bytes = running_->reclaimer.waiting_room().bytes() + exports().lingering_bytes();
  stats.page_bytes = running_->heap.page_bytes();
  stats.driver_takes = counters.takes;
  stats.driver_returns = counters.returns;
  stats.remapped_bytes = counters.remapped;
  stats.waits = running_->reclaimer.waits();
  return stats;
}

void Pool::reset_peaks() {
  accounts_.meter.reset_peaks();
  budget_.reset_peak();
}

std::optional<std::uint64_t> Pool::idle_bytes() {
  if (!has_started() || !maps_pages()) return 0;
  exports().try_collect();
  const std::unique_lock lock{mutex_, std::try_to_lock};
  if (!lock) return std::nullopt;
  const std::uint64_t kept = running_->placer.device_bytes_in_use() + registrations().free_bytes();
  return excess(budget_.taken(Store::device), kept) +
         round_down(stranded().bytes(), table().page_bytes());
}

std::uint64_t Pool::delayed_bytes() {
  if (!has_started()) return 0;
  const std::lock_guard lock{mutex_};
  return running_->reclaimer.delayed_bytes();
}

std::uint64_t Pool::available() {
  const std::uint64_t to_restore = bytes_to_restore();
  const Session session{*this};
  Reclaimer& reclaimer = running_->reclaimer;
  const std::uint64_t by_splitting =
      reclaimer.rule().sees_no_capture() ? round_down(stranded().bytes(), table().page_bytes()) : 0;
  return excess(running_->heap.available(reclaimer.reclaimable(false)) + by_splitting, to_restore);
}

std::optional<std::uint64_t> Pool::available_at_start(std::uint64_t free_bytes,
                                                      std::uint64_t in_turns,
                                                      std::uint64_t total_bytes) {
  const std::lock_guard lock{mutex_};
  if (has_started()) return std::nullopt;
  // In whole pages, or it would look like a leak beside a later figure.
  const bool pages_out = settings_.uses_host_pages();
  if (pages_out) free_bytes += in_turns;
  const std::uint64_t page = pages_out || settings_.memory == MOORAGE_MEMORY_DEVICE
                                 ? page_size_for(std::min(settings_.limit, total_bytes), pages_out)
                                 : kSmallestPage;
  return round_down(
      std::min(excess(free_bytes, Budget::headroom_for(settings_, total_bytes)), settings_.limit),
      page);
}

std::uint64_t Pool::live_host_bytes() {
  if (!has_started() || table().host_bytes() == 0) return 0;
  const Session session{*this};
  return running_->reclaimer.live_host_bytes();
}

std::uint64_t Pool::bytes_to_restore() {
  return accounts_.paging.is_asleep || budget_.limit(Store::host) == 0 ? live_host_bytes() : 0;
}

std::vector<RangeView> Pool::live_ranges() {
  const std::lock_guard lock{mutex_};
  return lanes_.live_ranges();
}

std::vector<moorage_block> Pool::blocks() {
  if (!has_started()) return {};
  const std::lock_guard lock{mutex_};
  std::vector<moorage_block> all;
  for (const RangeView& range : running_->reclaimer.ranges()) all.push_back(block_of(range));
  std::ranges::sort(all, {}, &moorage_block::pointer);
  return all;
}

}  // namespace moorage::pool
