#pragma once

#include <set>

#include "base/mutex.hpp"
#include "memory/paging/call_arguments.hpp"
#include "memory/paging/policy.hpp"
#include "memory/paging/progress.hpp"

namespace moorage::paging {

/// What one pager knows of one call of the program.
struct Launch {
  Footprint footprint;
  Kind kind = 0;
  std::uint64_t step = 0;  ///< Zero if the call has nothing to do with the pool.
  bool is_ours = false;    ///< It is in the primary context of the pool's GPU.
  bool uses_host = false;  ///< Some of its memory was there when it was prepared.
  std::shared_ptr<Marker> marker;
};

/// What a pool's past launches say about the pages that the next ones need. Thread-safe. `room` is
/// how many more pages the GPU can take.
class Forecast {
 public:
  explicit Forecast(pool::Pool& pool);

  /// Adds a call to the history, and fills `launch` in.
  void record(const Work& work, const CallArguments& arguments, Launch& launch);
  [[nodiscard]] std::uint64_t latest_step();
  /// The most bytes that have been live since the last call of this, as far as launches saw it.
  [[nodiscard]] std::uint64_t take_most_live();

  [[nodiscard]] Moves plan(std::size_t room, const Terms& terms);
  /// The pages in one store that may move, with the one that is needed last first.
  [[nodiscard]] std::vector<PageId> coldest_first(pages::Store store);
  /// A quick guess at the pages of `absent` that a plan would bring in. Most launches that use host
  /// pages are best left to, and a whole plan for each would cost more than they do.
  [[nodiscard]] std::vector<Extent> wanted_of(const std::vector<Extent>& absent, std::size_t room);
  /// Those of `wanted` that are still on the host are left out of the next guesses.
  void note_fetched(const std::vector<Extent>& wanted);
  void note_pages_moved();

  /// Something if the launch is to be timed, and then `note_time` must follow.
  [[nodiscard]] std::optional<Sample> sample_for(const Launch& launch);
  /// `sample` is null if no time is to be had.
  void note_time(Kind kind, const Sample* sample, bool shared_the_link);
  /// As `KernelCosts::is_being_tried`.
  [[nodiscard]] bool is_being_tried(Kind kind);
  void note_link_rate(double bytes_per_second);

 private:
  pool::Pool& pool_;
  const std::uint64_t page_bytes_;

  Mutex<Rank::forecast> mutex_;  ///< Guards what follows.
  History history_;
  BlockClassifier blocks_;
  KernelCosts costs_;
  double link_rate_ = 0;             ///< In bytes a second; zero until it has been measured.
  std::uint64_t horizon_ = 0;        ///< The distance of the page that is needed last,
  std::uint64_t horizon_until_ = 0;  ///< believed until this step.
  std::set<PageId> unhelped_;        ///< Wanted since then, in vain.
  std::uint64_t most_live_ = 0;
};

}  // namespace moorage::paging
