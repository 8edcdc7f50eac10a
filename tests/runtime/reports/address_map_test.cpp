#include "runtime/reports/address_map.hpp"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace moorage::lines {
namespace {

TEST(AddressMap, AgreesWithAnOrderedMap) {
  for (const std::uint64_t addresses : {8U, 100U, 5000U}) {
    std::mt19937_64 random{addresses};
    std::vector<std::uint64_t> known(addresses);
    for (std::uint64_t& address : known) address = random() << 9;
    AddressMap<int> map;
    std::map<std::uint64_t, int> model;
    for (int turn = 0; turn < 30'000; ++turn) {
      const std::uint64_t address = known[random() % addresses];
      const auto old = model.extract(address);
      const bool puts = random() % 3 != 0;
      if (puts) model[address] = turn;
      ASSERT_EQ(puts ? map.put(address, turn) : map.take(address),
                old ? std::optional{old.mapped()} : std::nullopt);
    }
  }
}

}  // namespace
}  // namespace moorage::lines
