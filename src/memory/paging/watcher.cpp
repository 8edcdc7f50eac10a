#include "memory/paging/watcher.hpp"

#include <algorithm>
#include <array>

#include "base/mutex.hpp"
#include "driver/gpu/arguments.hpp"
#include "driver/gpu/capture_gate.hpp"
#include "driver/gpu/closing_gate.hpp"
#include "memory/paging/graphs.hpp"

namespace moorage::paging {
namespace {

/// Orders the additions to the rosters, and the changes to the watch.
constinit Mutex<Rank::leaf> watch_mutex;

/// At most one for each GPU. They are never removed, so reading needs no lock.
template <typename Member>
class Roster {
 public:
  void add(Member& member) {
    const std::lock_guard lock{watch_mutex};
    *std::ranges::find(slots_, nullptr, [](const auto& slot) { return slot.load(); }) = &member;
  }
  [[nodiscard]] bool is_empty() const { return slots_.front().load() == nullptr; }

  template <typename Action>
  void for_each(Action action) const {
    for (const std::atomic<Member*>& slot : slots_) {
      if (slot.load() == nullptr) return;
      action(*slot.load());
    }
  }

 private:
  std::array<std::atomic<Member*>, gpu::kMostDevices> slots_{};  ///< In order, and then nulls.
};

constinit Roster<Pager> pagers;
constinit Roster<Witness> witnesses;

/// One call of the program, from `before` to `after`.
struct Passage {
  std::optional<gpu::PrimaryPass> primary;
  Sighting sighting;
  gpu::Stream stream = nullptr;
  std::vector<std::pair<Pager*, Pager::Call>> calls;
  std::vector<Witness::Afterwards> afterwards;

  Pager::Call& call_for(Pager& pager) {
    const auto found = std::ranges::find(calls, &pager, &decltype(calls)::value_type::first);
    return found != calls.end() ? found->second : calls.emplace_back(&pager, Pager::Call{}).second;
  }
};
/// Not the object itself, which would be gone when destructors launch work at a thread's end.
constinit thread_local Passage* passage = nullptr;
/// The one that ended last. Its vectors have the room that the next call needs.
constinit std::atomic<Passage*> spare_passage{nullptr};

std::unique_ptr<Passage> take_passage() {
  std::unique_ptr<Passage> spare{spare_passage.exchange(nullptr)};
  return spare ? std::move(spare) : std::make_unique<Passage>();
}

void put_back(std::unique_ptr<Passage> ended) {
  ended->calls.clear();
  ended->afterwards.clear();
  ended->primary.reset();
  ended.reset(spare_passage.exchange(ended.release()));
}

void note_escapes(const Sighting& sighting) {
  if (!sighting.escapes.empty())
    pagers.for_each([&](Pager& pager) { pager.note_escapes(sighting); });
}

/// Work that is captured does not run, so it need not pass the gate.
bool add_if_captured(const Work& work) {
  const auto capture = gpu::graph_in_capture(work.stream);
  if (!capture) return false;
  Sighting sighting;
  sighting.take(work, true);
  note_escapes(sighting);
  graphs().add(*capture, sighting);
  return true;
}

bool is_any_paged() {
  bool is = false;
  pagers.for_each([&](const Pager& pager) { is = is || pager.mode() == Mode::paged; });
  return is;
}

// Host memory running out in these ends the process.
// NOLINTBEGIN(bugprone-exception-escape)

void before_work(const Work* work) noexcept {
  if (add_if_captured(*work)) return;
  passage = take_passage().release();
  passage->primary.emplace();
  passage->stream = work->stream;
  Sighting& sighting = passage->sighting;
  sighting.take(*work);
  note_escapes(sighting);
  // A process that is asked for its memory all the time must still get its work done.
  for (int rounds = 0;; ++rounds) {
    pagers.for_each([&](Pager& pager) {
      if (pager.is_engaged()) pager.prepare(*work, sighting, passage->call_for(pager));
    });
    gate().enter();
    const auto must_wake = [](const auto& call) {
      return call.first->must_wake_first(call.second);
    };
    if (rounds > 0 || std::ranges::none_of(passage->calls, must_wake)) break;
    gate().leave();
  }
  pagers.for_each([&](Pager& pager) {
    if (pager.is_engaged()) pager.admit(*work, sighting, passage->call_for(pager));
  });
  witnesses.for_each([&](Witness& witness) {
    if (auto then = witness.sees(*work, sighting)) passage->afterwards.push_back(std::move(then));
  });
}

void after_work(CUresult result) noexcept {
  std::unique_ptr<Passage> ended{std::exchange(passage, nullptr)};
  if (!ended) return;
  if (result == CUDA_SUCCESS) {
    for (const Witness::Afterwards& then : ended->afterwards) gpu::if_possible(std::cref(then));
  }
  for (auto& [pager, call] : ended->calls)
    pager->finish(ended->stream, result == CUDA_SUCCESS, call);
  gate().leave();
  put_back(std::move(ended));
}

void glimpse_work(const Work* work) noexcept {
  if (add_if_captured(*work) || !is_any_paged()) return;
  Sighting sighting;
  sighting.take_escapes(*work);
  note_escapes(sighting);
}

void note_kept(std::uint64_t address) noexcept {
  Sighting sighting;
  sighting.take_escape(address);
  note_escapes(sighting);
}

constexpr WorkListener kWorkListener{
    .before = before_work,
    .after = after_work,
    .glimpsed = glimpse_work,
    .instantiated = [](CUgraphExec executable,
                       CUgraph graph) noexcept { graphs().instantiated(executable, graph); },
    .kept = note_kept};

// NOLINTEND(bugprone-exception-escape)

}  // namespace

bool can_page() { return sees_all_work() && gpu::can_follow_work(); }

bool sees_all_work() {
  return guard_link() != nullptr && guard_link()->sees_all_work() &&
         gpu::capture_gate().is_informed();
}

const char* engine_in_use() { return guard_link()->engine_in_use(); }

bool has_unwatched_calls() { return guard_link()->unwatched_calls() > 0; }

std::uint64_t calls_so_far() { return guard_link()->calls_so_far(); }

void add_pager(pool::Pool& pool, Mode mode) {
  pagers.add(*std::make_unique<Pager>(pool, mode).release());
  update_watch();
}

Pager* pager_of(const pool::Pool& pool) {
  Pager* found = nullptr;
  pagers.for_each([&](Pager& pager) { found = &pager.pool() == &pool ? &pager : found; });
  return found;
}

void add_witness(Witness& witness) {
  witnesses.add(witness);
  update_watch();
}

void update_watch() {
  const std::lock_guard lock{watch_mutex};
  Watch what = witnesses.is_empty() ? Watch::nothing : Watch::all;
  pagers.for_each([&](const Pager& pager) {
    if (pager.mode() != Mode::device) what = std::max(what, Watch::addresses);
    if (pager.is_engaged()) what = Watch::all;
  });
  guard_link()->watch(&kWorkListener, what);
}

void wake_for_graphs() {
  if (!gpu::CaptureGate::is_surely_open()) return;
  pagers.for_each([](Pager& pager) {
    const int ordinal = pager.pool().ordinal();
    if (pager.is_displaced() && gpu::device_of(nullptr).value_or(ordinal) == ordinal) pager.wake();
  });
}

void bring_all_home() {
  pagers.for_each([](Pager& pager) { pager.pin_at_home({0, UINT64_MAX}, [] {}); });
}

void stop_pagers() {
  pagers.for_each([](Pager& pager) { pager.stop(); });
  witnesses.for_each([](Witness& witness) { witness.process_ends(); });
}

}  // namespace moorage::paging
