#include "pool/backlog.hpp"

#include <utility>

#include "pool/lane.hpp"

namespace moorage::pool {
namespace {

void prefetch(const void* address) { __builtin_prefetch(address, 1); }

}  // namespace

void Backlog::push(Lane& lane, std::uint64_t address) {
  empty_ = false;
  const unsigned oldest = next_++ % kDepth;
  const unsigned halfway = (oldest + kDepth / 2) % kDepth;
  prefetch(static_cast<const void*>(&lane.index.bucket(address)));
  prefetch(lane.index.bucket(addresses_[halfway]));

  Range* unindexed = nullptr;
  if (Range*& slot = lane.index.find(std::exchange(addresses_[oldest], address)); slot != nullptr) {
    unindexed = lane.retire(slot);
    prefetch(unindexed->before);
    prefetch(unindexed->after);
  }
  if (const Range* coming = ranges_[halfway]) {
    for (const Range* neighbour : {coming->before, coming->after}) {
      if (neighbour->state != Range::State::free) continue;
      for (const Range* link :
           {neighbour->before, neighbour->after, neighbour->next, neighbour->previous}) {
        prefetch(link);
      }
    }
  }
  if (Range* ready = std::exchange(ranges_[oldest], unindexed))
    lane.heap.release(ready, lane.epoch);
}

void Backlog::finish(Lane& lane) {
  for (unsigned stage = 0; stage < 2 * kDepth; ++stage) push(lane, 0);
  empty_ = true;
}

}  // namespace moorage::pool
