#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <set>

#include "base/mutex.hpp"
#include "driver/gpu/capture_gate.hpp"
#include "memory/pages/mover.hpp"
#include "memory/paging/claims.hpp"
#include "memory/paging/disguise.hpp"
#include "memory/paging/gate.hpp"
#include "memory/paging/policy.hpp"
#include "memory/paging/sighting.hpp"

namespace moorage::paging {

using pages::Mover;
using pages::Obstacle;
using pages::Outcome;

/// When a pool's live pages move.
enum class Mode : std::uint8_t {
  device,    ///< Only when it is told to sleep, and back again.
  overflow,  ///< Also when a launch needs them, with all launches held and the GPU drained.
  paged,     ///< Also ahead of need, beside running work.
};

/// Moves the live pages of one pool. It costs nothing until it is engaged, which is while the pool
/// has host pages. Thread-safe, and never destroyed.
///
/// Its locks come in this order: `moving_`, the gate, the pool's mutex, `mutex_`. Every wait for
/// the GPU is bounded. When one fails the pages stay where they are, which is slow but right.
class Pager {
 public:
  /// The pool has started and maps pages.
  Pager(pool::Pool& pool, Mode mode);

  [[nodiscard]] pool::Pool& pool() const { return pool_; }
  [[nodiscard]] Mode mode() const { return mode_; }
  [[nodiscard]] bool is_engaged() const { return is_engaged_; }
  [[nodiscard]] bool has_been_engaged() const { return has_been_engaged_; }
  [[nodiscard]] bool is_displaced() const { return is_displaced_; }
  [[nodiscard]] bool is_asleep() const { return pool_.paging_counters().is_asleep; }
  /// Of the pages behind the pool's addresses, not its spare ones.
  [[nodiscard]] std::uint64_t host_bytes() const { return pool_.table().host_bytes(); }
  /// From now on it sees all work.
  void engage();

  // ---- Commands. Any thread may give them, with no context and none of the pool's locks.

  /// Returns `bytes` of device pages to the driver: free ones first, and then those that are needed
  /// last. Each goes back as soon as it is empty. The next launch tries to bring them home.
  Outcome evict(std::uint64_t bytes);
  /// The same, when the memory is for this process, which need not try to get it back.
  Outcome make_room(std::uint64_t bytes);
  /// Evicts all.
  Outcome sleep();
  /// Brings home what the limit allows, borrowing room if need be, and ends a sleep. The host pages
  /// are kept for the next time, until a trim.
  Outcome wake();
  /// Calls `pin` with these pages on the GPU, where a pin keeps them, unless they cannot be moved.
  void pin_at_home(Extent pages, const std::function<void()>& pin);
  /// As `pool::Observer::split_pages`.
  void split_pages(std::chrono::seconds patience,
                   const std::function<void(const pool::Splitter&)>& action);
  /// Calls `action` while no page moves and these seem to be where they say, if that can be had.
  void with_disguises(std::span<const Disguise> disguises, const std::function<void()>& action);
  /// From `Mode::device` to `Mode::overflow`.
  void allow_overflow();
  /// The primary context, in which pages are copied, may be about to end. Once this returns, no
  /// page moves until `end_closing` or the next work in that context. The pager's thread leaves the
  /// driver alone until the first work after that.
  void begin_closing();
  void end_closing() { change(Phase::closing, Phase::resting); }
  /// The process is ending: the same for good.
  void stop();

  // ---- One call of the program, in this order. The last two are called inside the gate.

  struct Call {
    Footprint footprint;
    Kind kind = 0;
    std::uint64_t step = 0;
    bool is_ours = false;    ///< It is in the primary context of the pool's GPU.
    bool uses_host = false;  ///< Some of its memory was there when it was prepared.
    std::shared_ptr<Marker> marker;
  };
  /// Records it, and brings in the pages that are worth it.
  void prepare(const Work& work, const Sighting& sighting, Call& call);
  /// Whether it must go back to `prepare`, because pages have been given up meanwhile.
  [[nodiscard]] bool must_wake_first(const Call& call) const {
    return is_displaced_ && call.step > 0 && phase_ != Phase::stopped;
  }
  void admit(const Work& work, const Sighting& sighting, Call& call);
  void finish(gpu::Stream stream, bool was_queued, Call& call);

  void note_escapes(const Sighting& sighting);

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<Mutex<Rank::paging>>;

  /// What may be asked of the driver, from most to least.
  enum class Phase : std::uint8_t {
    working,
    resting,  ///< The pager's thread asks nothing until the next work.
    closing,  ///< No page moves either, since the context may be ending.
    stopped,  ///< For good.
  };
  /// It does nothing in any other phase.
  void change(Phase from, Phase to) { phase_.compare_exchange_strong(from, to); }

  /// All launches and captures held, and all queued work finished, unless there is an obstacle.
  /// Needs `moving_`.
  struct Standstill {
    explicit Standstill(Pager& pager);
    Standstill(const Standstill&) = delete;
    Standstill& operator=(const Standstill&) = delete;
    ~Standstill();

    Obstacle obstacle = Obstacle::none;

   private:
    Pager& pager_;
    Gate::Closed closed_;
    gpu::CaptureGate::Pass between_captures_;
    Clock::time_point began_;
  };

  // pager.cpp
  void record(const Work& work, const Sighting& sighting, Call& call);
  [[nodiscard]] std::vector<Extent> absent_of(const Footprint& footprint) const;
  [[nodiscard]] std::vector<Extent> wanted_of(const std::vector<Extent>& absent);
  [[nodiscard]] bool wait_for_mover(const std::vector<Extent>& wanted);
  void fetch_drained(const std::vector<Extent>& wanted);
  [[nodiscard]] std::optional<Sample> sample_for(const Call& call);
  void note_time(Kind kind, const Sample* sample, Ticket ticket);

  // pager_waits.cpp
  [[nodiscard]] Obstacle drain();
  [[nodiscard]] Obstacle wait_behind(gpu::Fences& fences);
  [[nodiscard]] bool may_wait();
  void rest_after_failure();
  [[nodiscard]] bool await(const std::function<bool()>& is_done);
  void poll();
  /// Runs an action that calls the driver. False if it failed.
  bool guarded(const std::function<void()>& action);
  void note_fault(const CudaError& error);

  // pager_thread.cpp
  void run();
  [[nodiscard]] bool move_ahead();
  void look_around();
  void settle();
  void disengage();

  // pager_splitting.cpp
  [[nodiscard]] bool outwait(Obstacle obstacle, Clock::time_point began,
                             std::chrono::seconds patience);

  // pager_commands.cpp
  Outcome command(const std::function<Outcome()>& action);
  enum class Reason : std::uint8_t { this_process, another_process, sleep };
  Outcome send_out(std::uint64_t bytes, Reason reason);
  void bring_home(Extent wanted);
  Outcome bring_in(bool may_borrow);
  Outcome move_drained(const Moves& moves, bool gives_back);

  // These two need `mutex_`.
  [[nodiscard]] Outlook outlook() const { return {history_, kinds_.passes()}; }
  [[nodiscard]] Placement placement() const;

  pool::Pool& pool_;
  const std::uint64_t page_bytes_;
  std::atomic<Mode> mode_;
  std::atomic<bool> is_engaged_{false};
  std::atomic<bool> has_been_engaged_{false};
  std::atomic<bool> is_displaced_{false};  ///< Its pages were given up, and work should fetch them.
  std::atomic<Phase> phase_{Phase::working};
  std::atomic<bool> has_moved_beside_work_{false};
  const int gpus_ = gpu::Device::count();
  /// Another GPU may have a copy of our pages queued. That needs no peer access, so the pool's own
  /// fences need not cover it.
  std::atomic<bool> is_copied_elsewhere_{false};
  std::atomic<std::size_t> room_{0};  ///< In pages, when last seen.
  std::once_flag has_thread_;

  /// Held for each move, and for every call that the pager's own thread makes to the driver.
  Mutex<Rank::moving> moving_;
  Mover mover_;
  int link_probes_ = 0;
  std::uint64_t work_at_standstill_ = 0;
  bool is_all_unchanged_ = false;  ///< As in `Mover::Orders`, while there is a standstill.
  Clock::duration calm_needed_;

  Mutex<Rank::paging> mutex_;  ///< Guards what follows.
  Condition has_work_;
  Condition has_landed_;
  History history_;
  Census census_;
  Kinds kinds_;
  Claims claims_;
  Progress progress_;
  unsigned calls_awaiting_pages_ = 0;  ///< No more take off until these have gone on.
  double link_rate_ = 0;               ///< In bytes a second; zero until it has been measured.
  Ticket link_shared_until_ = 0;       ///< Launches up to this one may have run beside the mover.
  std::uint64_t horizon_ = 0;          ///< The distance of the page that is needed last,
  std::uint64_t horizon_until_ = 0;    ///< believed until this step.
  std::set<PageId> unhelped_;          ///< Wanted since then, in vain.
  Clock::time_point no_moves_until_;
  Clock::duration last_rest_{};  ///< Zero once a batch has gone through.
  std::uint64_t most_live_ = 0;  ///< In bytes, as launches have seen it since the last look.
  Clock::time_point last_pressure_;
  /// A wait that was given up, and the fence that had not finished.
  struct Stuck {
    gpu::Epoch epoch = 0;
    Clock::time_point since;
    Clock::time_point last_seen;
  };
  std::optional<Stuck> stuck_;
  Clock::duration patience_;
};

}  // namespace moorage::paging
