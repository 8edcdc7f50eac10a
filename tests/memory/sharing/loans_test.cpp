#include "memory/sharing/loans.hpp"

#include <gtest/gtest.h>

namespace moorage::peers {
namespace {

constexpr std::uint64_t kLender = 1;
constexpr std::uint64_t kBorrower = 2;
constexpr std::chrono::seconds kTimeToTake{2};

/// A lender that held 100 has lent 60, and the borrower, which held 10, has taken it all.
struct Ledgers : ::testing::Test {
  Ledgers() {
    lender.note_held(100);
    lender.begin_giving(0);
    lender.promise(64);
    lender.note_held(40);
    lender.end_giving(64, 60);
    lender.lent(kBorrower, 60, now);
    borrower.note_held(10);
    borrower.borrowed(kLender, 60, true, now);
    borrower.note_held(70);
  }
  void settle(Clock::duration later = kTimeToTake) {
    now += later;
    const std::array cards{Card{.loans = lender.book(), .id = kLender},
                           Card{.loans = borrower.book(), .id = kBorrower}};
    lender.settle(kLender, cards, now, kTimeToTake);
    borrower.settle(kBorrower, cards, now, kTimeToTake);
  }

  Clock::time_point now{std::chrono::hours{1}};
  Loans lender;
  Loans borrower;
};

TEST_F(Ledgers, ALoanAndItsPromiseEndAsTheLenderRegainsTheMemory) {
  EXPECT_EQ(lender.promised(), 60U);
  lender.note_held(65);
  settle();
  EXPECT_EQ(lender.promised(), 35U);
  EXPECT_EQ(borrower.owed_to(kLender), 35U);
  lender.note_held(100);
  lender.note_held(40);
  settle();
  EXPECT_EQ(lender.promised(), 0U);
  EXPECT_FALSE(lender.has_any() || borrower.has_any());
}

TEST_F(Ledgers, ALenderThatReturnsOtherMemoryAndTakesItAgainHasRegainedNothing) {
  lender.note_held(10);
  lender.note_held(40);
  EXPECT_EQ(lender.promised(), 60U);
  EXPECT_EQ(lender.lent_bytes(), 60U);
}

TEST_F(Ledgers, WhatABorrowerLetsGoIsOwedAgainIfItTakesItBeforeTheLenderDoes) {
  borrower.note_held(20);
  settle();
  EXPECT_EQ(lender.lent_bytes(), 10U);
  EXPECT_EQ(lender.repaid_bytes(), 50U);
  lender.note_held(60);
  settle();
  borrower.note_held(90);
  settle();
  EXPECT_EQ(borrower.borrowed_bytes(), 40U);
  EXPECT_EQ(lender.lent_bytes(), 40U);
}

TEST_F(Ledgers, ABorrowerHasTimeToTakeANewLoanUnlessItEnds) {
  borrower.note_held(10);
  settle(kTimeToTake / 2);
  EXPECT_EQ(lender.repaid_bytes(), 0U);
  lender.settle(kLender, {}, now, kTimeToTake);
  EXPECT_EQ(lender.repaid_bytes(), 60U);
  EXPECT_EQ(lender.promised(), 60U);
}

TEST_F(Ledgers, CardsThatWereReadBeforeALoanDoNotEndIt) {
  borrower.settle(kBorrower, {}, now - kTimeToTake, kTimeToTake);
  EXPECT_EQ(borrower.borrowed_bytes(), 60U);
}

TEST_F(Ledgers, MemoryThatIsLentOnIsStillOwed) {
  borrower.begin_giving(0);
  borrower.note_held(10);
  borrower.end_giving(0, 60);
  EXPECT_EQ(borrower.owed_to(kLender), 60U);
}

TEST_F(Ledgers, NoMoreLoansAreMadeThanACardCanShow) {
  lender.begin_giving(0);
  lender.promise(20);
  lender.end_giving(20, 20);
  for (std::uint64_t peer = 10; peer < 9 + LoanBook::kMostLoans; ++peer) lender.lent(peer, 1, now);
  EXPECT_FALSE(lender.can_lend_to(99));
  EXPECT_TRUE(lender.can_lend_to(kBorrower));
}

TEST_F(Ledgers, ALoanCountsOnceAgainstEachBoundThatEitherSideIsWithin) {
  const std::array cards{
      Card{.host_bytes = 20, .loans = lender.book(), .id = kLender},
      Card{.host_bytes = 5, .loans = borrower.book(), .id = kBorrower, .cgroups = {7}}};
  EXPECT_EQ(host_overdraft(cards, std::array{HostBound{0, 65}, HostBound{7, 65}}), 0U);
  EXPECT_EQ(host_overdraft(cards, std::array{HostBound{0, 64}}), 1U);
  EXPECT_EQ(host_overdraft(cards, std::array{HostBound{7, 62}}), 3U);
}

}  // namespace
}  // namespace moorage::peers
