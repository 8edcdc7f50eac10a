// What a pool does with blocks, off the common path.
#include <utility>

#include "memory/pool/accounts/misuse.hpp"
#include "memory/pool/pool.hpp"

namespace moorage::pool {
namespace {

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

/// Nothing if the stream may be being captured, unless the client holds it: then it has promised to
/// name an arena for what the graph needs.
std::optional<LaneKind> Pool::kind_for(const Client& client, gpu::Stream stream,
                                       const Wishes& wishes) {
  if (stream == MOORAGE_STREAM_ANY) return AnyStreamLane{.is_aligned = wishes.is_aligned};
  if (Lane* lane = lanes_.guess_held(stream)) {
    if (const auto key = lane->key_if_held(stream, client.bit())) return key->kind;
  }
  return running_->reclaimer.rule().kind_for(stream);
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
  observer_->will_place(*this);
  const Grant grant = place(client, bytes, stream, wishes);
  if (budget_.taken(Store::host) > 0 && budget_.limit(Store::host) > 0 &&
      (!running_->heap.remaps() || table().host_bytes() > 0)) {
    if (!has_overflowed_.exchange(true)) {
      observer_->overflowed(budget_.taken(Store::device), budget_.limit(Store::host));
    }
    observer_->placed_beside_host_pages(*this);
  }
  return {announce(grant, client, bytes, stream), true};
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
  pages::RangeLock& marks = session.running.space.marks();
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

  const std::uint64_t stock = round_down(settings_.size, session.running.heap.page_bytes());
  const auto take_stock = [&] {
    is_stocked_ = is_stocked_ || stock == 0 || session.running.heap.stock(stock);
    return is_stocked_;
  };
  if (!is_stocked_) session.running.placer.with_loans(stock, session.lock, take_stock);
  if (is_stocked_ && bytes <= RangeHeap::kMaxSize) {
    if (settings_.has_pager && !request.is_capturing && table().host_bytes() == 0) {
      unstrand_for(bytes, Need::to_stay_on_gpu, session);
    }
    // Pages in flight hide memory, so no request fails before a try with none.
    do {
      if (const Grant grant = session.running.placer.place(request, session.lock)) return grant;
    } while ((marks.has_flown_since(landings) && session.lock.hold_pages_still(marks)) ||
             lift_seals() ||
             (!request.is_capturing && (unstrand_for(bytes, Need::not_to_fail, session) ||
                                        end_registrations_for(client, bytes))));
  }
  refuse(session, request);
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
    Reclaimer& reclaimer = session.running.reclaimer;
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
  Running& running = *pool.running_;
  Range* const range = block.range;
  const RangeView view = block.view;

  if (pool.watches_blocks_) {
    const bool is_named = stream != MOORAGE_STREAM_ORIGIN && stream != MOORAGE_STREAM_ANY;
    pool.observer_->freed(address, view.requested, is_named ? stream : view.stream);
  }
  if (block.was_pinned && !pool.unpin_block(view.extent, range)) return;
  if (!users) {
    stream == MOORAGE_STREAM_ORIGIN ? lane.release_unused(range) : lane.release(range, 0);
    return;
  }
  const auto obstacles = running.reclaimer.rule().obstacles_of(std::move(block), stream, *users);
  if (obstacles.any()) {
    running.reclaimer.waiting_room().admit(lane, range, view.extent, obstacles);
    return;
  }
  lane.release(range, gpu::Fences::now(), *users);
  if (users != Users::one_stream || !pool.needs_mark(lane, stream, view.extent.size())) return;
  if (stream != MOORAGE_STREAM_ORIGIN) {
    pool.mark_frees(lane, stream);
  } else if (view.extent.size() >= kSmallestPage) {
    const std::lock_guard lock{pool.mutex_};
    running.reclaimer.rule().mark(lane);
  }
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

moorage_block Pool::block_of(const RangeView& range) {
  moorage_block block{.pointer = reinterpret_cast<void*>(range.extent.start),
                      .bytes = range.extent.size(),
                      .state = MOORAGE_BLOCK_FREE,
                      .device = ordinal_,
                      .stream = range.stream,
                      .arena = range.arena};
  if (range.state != Range::State::free) {
    block.state = range.state == Range::State::live ? MOORAGE_BLOCK_LIVE : MOORAGE_BLOCK_WAITING;
    block.requested_bytes = range.requested;
    block.client = reinterpret_cast<moorage_client*>(&clients_.of_account(range.account));
  }
  return block;
}

}  // namespace moorage::pool
