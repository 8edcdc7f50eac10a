#pragma once

#include <gtest/gtest.h>

#include <set>

#include "base/bytes.hpp"
#include "memory/paging/policy.hpp"

namespace moorage::paging {

inline constexpr std::uint64_t kPage = 2_MiB;
inline constexpr Kind kOnePass = 0;
inline constexpr Kind kManyPasses = 1;
inline constexpr Kind kAlsoManyPasses = 2;

inline PageId page_number(std::uint64_t number) { return PageId{number * kPage}; }
inline Extent pages_from(std::uint64_t first, std::uint64_t count = 1) {
  return {first * kPage, (first + count) * kPage};
}
inline Touch lasting(std::uint64_t first, std::uint64_t count = 1) {
  return {pages_from(first, count), 1, true};
}

/// A GPU that holds the first `capacity` of some pages, and does at once what the policy says.
class Model {
 public:
  Model(std::uint64_t pages, std::uint64_t capacity, Terms terms = {}) : terms_{std::move(terms)} {
    for (std::uint64_t page = 0; page < pages; ++page) {
      (page < capacity ? on_device : on_host).insert(page_number(page));
    }
  }

  void launch(Kind kind, const std::vector<Touch>& touches) {
    history.add(kind, touches);
    const Outlook outlook{history, passes_};
    for (const PageId page : on_host) tally.missed += outlook.distance(page) == 0 ? 1U : 0U;
    const Moves moves = plan(
        outlook, {{on_host.begin(), on_host.end()}, {on_device.begin(), on_device.end()}}, terms_);
    ASSERT_EQ(moves.in.size(), moves.out.size());
    for (const PageId page : moves.out) ASSERT_EQ(on_device.erase(page), 1U);
    for (const PageId page : moves.in) ASSERT_EQ(on_host.erase(page), 1U);
    on_device.insert(moves.in.begin(), moves.in.end());
    on_host.insert(moves.out.begin(), moves.out.end());
    tally.swaps += moves.in.size();
    for (const PageId page : on_host) tally.in_place += outlook.cost_now(page);
  }

  /// What `count` rounds cost, after three to learn from.
  template <typename Round>
  auto warm(int count, Round round) {
    for (int i = 0; i < 3; ++i) round();
    tally = {};
    for (int i = 0; i < count; ++i) round();
    return tally;
  }

  History history{kPage};
  std::set<PageId> on_host;
  std::set<PageId> on_device;
  struct {
    std::uint64_t swaps = 0;
    std::uint64_t missed = 0;  ///< Pages that were on the host when a launch came for them.
    float in_place = 0;
  } tally;

 private:
  Terms terms_;
  std::vector<float> passes_{1, 30, 30};
};

}  // namespace moorage::paging
