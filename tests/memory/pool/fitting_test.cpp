#include <gtest/gtest.h>

#include <random>

#include "memory/fit/range_heap.hpp"
#include "memory/fit/window.hpp"

namespace moorage::pool {

TEST(RangeHeap, AFullSearchFitsWithinASixtyFourthOfTheBestAndLosesNothing) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random{seed};
    RangeHeap heap;
    const Extent whole{1_GiB, 2_GiB};
    heap.add({whole});
    std::vector<Range*> live;
    std::vector<FreePages> lent;
    for (std::uint64_t step = 1; step < 1500; ++step) {
      std::map<std::uint64_t, std::uint64_t> free;
      std::uint64_t end = 0;
      heap.for_each([&](const Range& range) {
        ASSERT_GE(range.address, end);
        end = range.extent().end;
        if (range.state != Range::State::free) return;
        ASSERT_NE(range.after->state, Range::State::free);
        free[range.address] = range.size;
      });

      const std::uint64_t choice = random() % 100;
      if (choice < 55) {
        const std::uint64_t size = round_up(1 + random() % (512 << random() % 17), 512);
        std::uint64_t best = UINT64_MAX;
        for (const auto& [address, bytes] : free) {
          if (bytes >= size) best = std::min(best, bytes);
        }
        Range* range = heap.take_searching(size, SIZE_MAX);
        ASSERT_EQ(range != nullptr, best != UINT64_MAX);
        if (range == nullptr) continue;
        ASSERT_EQ(range->size, size);
        ASSERT_LE(free.at(range->address), best + best / 64);
        live.push_back(range);
      } else if (choice < 94 && !live.empty()) {
        std::swap(live[random() % live.size()], live.back());
        heap.release(live.back(), Epoch{step});
        live.pop_back();
      } else if (choice == 94) {
        for (const FreePages& pages : heap.remove_pages(2_MiB, Epoch{step})) lent.push_back(pages);
      } else if (!lent.empty()) {
        std::swap(lent[random() % lent.size()], lent.back());
        heap.add(lent.back());
        lent.pop_back();
      }
    }
    for (Range* range : live) heap.release(range, Epoch{9999});
    for (const FreePages& pages : lent) heap.add(pages);
    EXPECT_EQ(heap.spans(), std::vector{whole});
    EXPECT_NE(heap.take(whole.size()), nullptr);
  }
}

TEST(RangeHeap, AddedPagesDoNotMakeANeighbourLookOlder) {
  RangeHeap heap;
  heap.add({{2_MiB, 4_MiB}});
  heap.release(heap.take(2_MiB), Epoch{5});
  heap.add({{4_MiB, 6_MiB}});
  EXPECT_TRUE(heap.remove_pages(2_MiB, Epoch{4}).empty());
  EXPECT_EQ(heap.remove_pages(2_MiB, Epoch{5}).at(0).extent, (Extent{2_MiB, 6_MiB}));
}

TEST(RangeHeap, NoBlockRunsAcrossASeam) {
  RangeHeap heap;
  heap.add({{2_MiB, 4_MiB}});
  heap.add({{6_MiB, 8_MiB}});
  heap.add({{4_MiB, 6_MiB}}, false, false);
  EXPECT_EQ(heap.take(3_MiB), nullptr);
}

TEST(ExtentSet, AgreesWithABitmap) {
  std::mt19937 random{1};
  ExtentSet set;
  std::array<bool, 64> bits{};
  for (int step = 0; step < 3000; ++step) {
    const std::uint64_t start = random() % 56;
    const Extent extent{start, start + random() % 8};
    const bool inserts = random() % 2 == 0;
    set.remove(extent);
    if (inserts) set.insert(extent);
    std::fill(bits.begin() + extent.start, bits.begin() + extent.end, inserts);

    std::vector<Extent> expected;
    for (std::uint64_t at = 0; at < bits.size(); ++at) {
      if (!bits[at]) continue;
      if (expected.empty() || expected.back().end != at) expected.push_back({at, at});
      ++expected.back().end;
    }
    ASSERT_EQ(set.all(), expected);
    ASSERT_EQ(set.bytes(), std::ranges::count(bits, true));
  }
}

TEST(Window, LengthensWhatIsBackedAlready) {
  const std::vector<Piece> pieces{{{0, 32}, false}, {{45, 48}}, {{48, 56}, false}, {{56, 62}}};
  EXPECT_EQ(find_window(pieces, 17, 8)->extent, (Extent{45, 62}));
  EXPECT_EQ(find_window(pieces, 17, 8)->missing_bytes, 8);
  EXPECT_EQ(find_window(pieces, 18, 8)->missing_bytes, 24);
  EXPECT_FALSE(find_window(pieces, 33, 8));
}

}  // namespace moorage::pool
