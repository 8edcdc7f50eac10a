#include "pool/pool.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "pool/exports.hpp"
#include "pool/fence.hpp"
#include "pool/process_state.hpp"
#include "pool/publication.hpp"

namespace moorage::pool {
namespace {

constexpr std::size_t kLongestName = 31;
/// The driver needs some memory of its own beside what an allocation asks for.
constexpr std::uint64_t kYieldMargin = 64_MiB;

CUstream normalised(CUstream stream) { return stream == CU_STREAM_LEGACY ? nullptr : stream; }

/// Stands in for a stream's id in arenas, since asking for the id would ruin a capture.
std::uint64_t handle_id_of(CUstream stream) {
  if (stream == MOORAGE_STREAM_ANY) return kAnyStreamId;
  if (stream == CU_STREAM_PER_THREAD) return static_cast<std::uint64_t>(gettid()) | 1ULL << 61;
  return reinterpret_cast<std::uint64_t>(stream) | 1ULL << 62;
}

bool is_capturing(CUstream stream) {
  return stream != nullptr && stream != MOORAGE_STREAM_ANY && stream != MOORAGE_STREAM_ORIGIN &&
         may_be_capturing(stream);
}

/// Handles are reused after a stream is destroyed; ids are not. Needs a current context, and the
/// stream not being captured.
std::uint64_t id_of(CUstream stream) {
  if (stream == nullptr) return kLegacyStreamId;
  if (stream == MOORAGE_STREAM_ANY) return kAnyStreamId;
  if (stream == MOORAGE_STREAM_ORIGIN) {
    throw RequestError{"MOORAGE_STREAM_ORIGIN is only for freeing; name a stream"};
  }
  unsigned long long id = 0;
  cuda().check(cuda().cuStreamGetId(stream, &id), "identifying a stream");
  return id;
}

/// False if that cannot be told. Needs the lane's lock and a current context.
bool serves(const Lane& lane, CUstream stream) {
  if (lane.holders != 0) return stream == lane.stream;
  if (lane.key.arena != 0) return handle_id_of(stream) == lane.key.stream_id;
  return !is_capturing(stream) && id_of(stream) == lane.key.stream_id;
}

/// Needs CUDA started.
void require_device(int ordinal) {
  int count = 0;
  cuda().check(cuda().cuDeviceGetCount(&count), "counting the GPUs");
  if (ordinal < 0 || ordinal >= count) {
    throw RequestError{
        fmt::format("there is no GPU {}; give a CUDA ordinal below {}", ordinal, count)};
  }
}

}  // namespace

Pool::Pool(PoolSettings settings) : settings_{std::move(settings)} {}

Pool::~Pool() {
  if (!started()) return;
  forget_exports_of(this);
  try {
    const Device::Scope scope{*device_};
    supply_.reset();
  } catch (const CudaError&) {
    supply_.reset();  // The context is gone, and its memory with it.
  }
}

const Device& Pool::start() {
  if (started()) return *device_;
  if (settings_.follow_environment) reread_settings();
  if (!device_) device_.emplace(settings_.device);
  const Device::Scope scope{*device_};
  watch_process_state();
  if (!settings_.own_uuid.empty() && !settings_.own_uuid.ends_with(device_->uuid())) {
    settings_.size = 0;
  }
  supply_.emplace(*device_, settings_, lanes_, ledger_, counters_);
  if (!settings_.log_path.empty()) log_.emplace(settings_.log_path, settings_.device);
  started_.store(true, std::memory_order_release);
  record_start(*this, ledger_);
  return *device_;
}

void Pool::follow_environment() {
  if (started()) return;
  const std::unique_lock lock{mutex_, std::try_to_lock};  // Whoever has it is starting the pool.
  if (lock && !started()) reread_settings();
}

void Pool::reread_settings() {
  PoolSettings now = PoolSettings::from_environment(settings_.device);
  settings_.memory = now.memory;
  settings_.size = now.size;
  limit_ = settings_.limit = now.limit;
  settings_.headroom = now.headroom;
  settings_.host_limit = now.host_limit;
  settings_.own_uuid = std::move(now.own_uuid);
}

Client& Pool::client(std::string_view name) {
  const auto is_plain = [](char c) { return c > ' ' && c <= '~'; };
  if (name.empty() || name.size() > kLongestName || !std::ranges::all_of(name, is_plain)) {
    throw RequestError{fmt::format(
        "{} cannot name a library in the pool; use 1 to {} ASCII characters, with no space",
        quote(name), kLongestName)};
  }
  const std::lock_guard lock{clients_mutex_};
  for (unsigned account = 1; account < client_count_; ++account) {
    if (clients_[account].name == name) return clients_[account];
  }
  if (client_count_ == kAccounts) {
    throw RequestError{fmt::format("no room for client '{}': a pool has at most {}; reuse a name",
                                   name, kAccounts - 1)};
  }
  const unsigned account = client_count_++;
  return clients_[account] = {.pool = this,
                              .account = static_cast<std::uint8_t>(account),
                              .quick_bit = settings_.log_path.empty() ? 1U << account : 0,
                              .name = std::string{name}};
}

std::uint64_t Pool::allocate(const Client& client, std::uint64_t bytes, CUstream stream,
                             std::uint64_t arena) {
  if (bytes == 0) return 0;
  if (arena == 0) {
    if (const std::uint64_t address = try_allocate_by_id(client, bytes, stream)) return address;
  }

  const std::uint64_t address = allocate_from_supply(client, bytes, normalised(stream), arena);
  // Only the shared pools follow the environment. Another may end, and its context with it.
  if (settings_.follow_environment) device_->adopt_thread();
  return address;
}

std::uint64_t Pool::allocate_from_supply(const Client& client, std::uint64_t bytes, CUstream stream,
                                         std::uint64_t arena) {
  const Session session{*this};
  if (!stocked_ && !supply_->stock(settings_.size)) refuse(settings_.size, "take its initial");
  stocked_ = true;
  const LaneKey key = key_for(client, stream, arena);
  Lane& lane = lanes_.get(key, stream, key.arena == 0 ? nullptr : arenas_.state(key.arena));
  Supply::Found found;
  if (bytes <= RangeHeap::kMaxSize) {
    found = supply_->find(lane, round_up(bytes, RangeHeap::kUnit), stream);
  }
  if (found.range == nullptr) {
    if (log_) log_->write("allocate failure", 0, bytes, stream);
    refuse(bytes, "allocate");
  }
  return finish(*found.lane, found.range, client, bytes);
}

/// Needs a Session.
LaneKey Pool::key_for(const Client& client, CUstream stream, std::uint64_t arena) {
  if (arena == 0 && is_capturing(stream)) {
    const Lane* held = lanes_.find_held(stream);
    if (held != nullptr && (held->holders & 1U << client.account) != 0) return held->key;
    arena = arenas_.of_capture(stream);
  }
  return {.stream_id = arena == 0 ? id_of(stream) : handle_id_of(stream), .arena = arena};
}

/// For streams that the client does not hold: a few quick driver calls, but still no shared lock.
std::uint64_t Pool::try_allocate_by_id(const Client& client, std::uint64_t bytes, CUstream stream) {
  if (!started() || bytes - 1 >= RangeHeap::kMaxSize) return 0;
  if (stream == CU_STREAM_LEGACY) return try_allocate(client, bytes, nullptr);
  LaneKey key;
  if (stream == MOORAGE_STREAM_ANY) {
    key.stream_id = kAnyStreamId;
  } else if (stream != nullptr) {
    const Device::Current current{*device_};
    if (is_capturing(stream)) return 0;
    key.stream_id = id_of(stream);
  }
  Lane* lane = lanes_.by_id(key.stream_id);
  if (lane == nullptr) return 0;
  std::unique_lock lock{lane->lock};
  // A held stream that the common path could not find goes on, to be remembered again.
  if (lane->key != key || (lane->holders & client.quick_bit) != 0) return 0;
  Range* range = lane->heap.take(round_up(bytes, RangeHeap::kUnit));
  if (range == nullptr) return 0;
  const std::uint64_t address =
      hand_out(lock, *lane, range, client, bytes, log_ || key.stream_id == kAnyStreamId);
  if (log_) log_->write("allocate", address, bytes, stream);
  return address;
}

/// Needs the pool's mutex.
std::uint64_t Pool::finish(Lane& lane, Range* range, const Client& client, std::uint64_t bytes) {
  std::unique_lock lock{lane.lock};
  const std::uint64_t address =
      hand_out(lock, lane, range, client, bytes, log_ || lane.key.stream_id == kAnyStreamId);
  if (log_) log_->write("allocate", address, bytes, lane.stream);
  return address;
}

Pool::LockedBlock::LockedBlock(std::uint64_t address) : lane{page_directory.find(address)} {
  if (lane != nullptr) {
    lock = lane->lock_settled();
    slot = &lane->index.find(address);
    if (*slot != nullptr) return;
  }
  throw RequestError{
      fmt::format("{:#x} is not the start of a live block; it was freed already, or came from "
                  "another allocator",
                  address)};
}

void Pool::free(std::uint64_t address, CUstream stream) {
  if (stream == CU_STREAM_LEGACY && try_free(address, nullptr)) return;
  stream = normalised(stream);
  LockedBlock block{address};
  Lane& lane = *block.lane;
  Pool& pool = lane.pool;
  // What can fail comes first, so that the block is still live if it does.
  const Device::Current current{*pool.device_};
  const bool named = stream != MOORAGE_STREAM_ORIGIN && stream != MOORAGE_STREAM_ANY;
  const bool own = named && serves(lane, stream);
  const bool of_graph = own && (lane.key.arena & kCaptureArena) != 0;
  const bool only_graph_used_it = of_graph && capture_on(stream).arena == lane.key.arena;

  Range* range = lane.retire(*block.slot);
  lane.attached_blocks -= range->has_attachments ? 1 : 0;
  const Range freed = *range;
  const LaneKey key = lane.key;
  CUstream origin = lane.stream;
  std::vector<DeviceStream> others;
  if (auto entry = lane.other_streams.extract(address)) others = std::move(entry.mapped());
  block.lock.unlock();

  if (freed.has_attachments) forget_export(address);
  if (pool.log_) pool.log_->write("free", address, freed.requested, named ? stream : origin);

  if (named && !own) others.push_back({stream, pool.settings_.device});
  if (key.stream_id == kAnyStreamId || stream == MOORAGE_STREAM_ANY) {
    others.push_back({MOORAGE_STREAM_ANY, pool.settings_.device});
  }
  if (!others.empty()) {
    const Device::Scope scope{*pool.device_};
    pool.supply_->waiting_room().admit(lane, range, others);
    return;
  }
  block.lock.lock();
  lane.heap.release_as_of(range, only_graph_used_it ? 0 : lane.epoch);
  // Nobody has promised that this stream will exist later, so mark its end while we can.
  const bool can_fence = of_graph ? !is_capturing(stream) : own && key.arena == 0;
  if (can_fence && lane.holders == 0) record_fence(lane, stream);
}

void Pool::record_stream(std::uint64_t address, CUstream stream, std::optional<int> device) {
  stream = normalised(stream);
  // The handle of a per-thread stream would mean another stream on the thread that frees.
  if (stream == CU_STREAM_PER_THREAD) stream = MOORAGE_STREAM_ANY;
  const LockedBlock block{address};
  Lane& lane = *block.lane;
  if (device) require_device(*device);
  const int own_device = lane.pool.settings_.device;
  const DeviceStream user{stream, device.value_or(own_device)};
  if (stream == MOORAGE_STREAM_ORIGIN) return;
  if (lane.holders != 0 && user == DeviceStream{lane.stream, own_device}) return;
  std::vector<DeviceStream>& others = lane.other_streams[address];
  if (std::ranges::find(others, user) == others.end()) others.push_back(user);
  lane.attach(**block.slot);
}

moorage_ticket Pool::export_block(std::uint64_t address) {
  LockedBlock block{address};
  block.lane->attach(**block.slot);
  const Extent extent = (*block.slot)->extent();
  block.lock.unlock();
  Pool& pool = block.lane->pool;
  const Session session{pool};
  return export_pages(address, pool.supply_->store().pages_of(extent), pool.device_->context(),
                      &pool);
}

void Pool::hold(const Client& client, CUstream stream, bool holds) {
  stream = normalised(stream);
  if (stream == nullptr) return;
  if (stream == CU_STREAM_PER_THREAD || stream == MOORAGE_STREAM_ANY) {
    throw RequestError{"only a stream that you created can be held"};
  }
  const Session session{*this};
  Lane* held = lanes_.find_held(stream);
  if (held == nullptr && !holds) return;
  if (held == nullptr && is_capturing(stream)) {
    throw RequestError{"a stream cannot be held while it is being captured; hold it beforehand"};
  }
  Lane& lane = held != nullptr ? *held : lanes_.get({.stream_id = id_of(stream)}, stream);
  const std::uint32_t bit = 1U << client.account;
  lanes_.set_holders(lane, holds ? lane.holders | bit : lane.holders & ~bit);
  if (lane.holders == 0 && !may_be_capturing(stream)) {
    const auto lock = lane.lock_settled();
    record_fence(lane, stream);
  }
}

std::uint64_t Pool::open_arena() {
  const std::lock_guard lock{mutex_};
  return arenas_.open();
}

void Pool::close_arena(std::uint64_t arena) {
  const std::lock_guard lock{mutex_};
  arenas_.close(arena);
}

void Pool::claim(const Client& client, std::uint64_t arena, std::uint64_t address,
                 std::uint64_t bytes) {
  const Session session{*this};
  Lane* lane = page_directory.find(address);
  const bool valid = lane != nullptr && &lane->pool == this &&
                     lane->arena_is_open == arenas_.state(arena) &&
                     bytes - 1 < RangeHeap::kMaxSize && address % RangeHeap::kUnit == 0;
  Range* range = valid
                     ? supply_->claim(*lane, {address, address + round_up(bytes, RangeHeap::kUnit)})
                     : nullptr;
  if (range == nullptr) {
    throw RequestError{
        fmt::format("the {} bytes at {:#x} are not free in arena {}", bytes, address, arena)};
  }
  finish(*lane, range, client, bytes);
}

void Pool::trim(std::uint64_t keep_bytes) {
  if (!started()) return;
  const Session session{*this};
  supply_->shrink(std::max(keep_bytes, settings_.size), settings_.size);
}

std::uint64_t Pool::yield(std::uint64_t bytes) {
  if (!started()) return 0;
  const Session session{*this};
  const std::uint64_t held = counters_.held;
  const std::uint64_t lacking = excess(bytes, device_->free_bytes());
  supply_->shrink(excess(held, lacking + kYieldMargin), 0);
  return held - counters_.held;
}

void Pool::allow_peer(int ordinal) {
  if (ordinal == settings_.device) return;
  const Session session{*this};
  require_device(ordinal);
  int is_peer = 0;
  cuda().check(cuda().cuDeviceCanAccessPeer(&is_peer, ordinal, settings_.device),
               "asking whether two GPUs are peers");
  if (is_peer == 0) {
    throw RequestError{
        fmt::format("GPU {} cannot reach the memory of GPU {}; copy the data instead", ordinal,
                    settings_.device)};
  }
  supply_->store().allow_peer(ordinal);
}

void Pool::flush_log() {
  if (started() && log_) log_->flush();
}

}  // namespace moorage::pool
