#include "memory/sharing/cards.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "memory/sharing/requests.hpp"

namespace moorage::peers {

std::uint64_t Card::spare_host_bytes() const { return excess(host_bytes, host_bytes_in_use); }

bool Card::is_silent(Clock::time_point now) const {
  return excess(ticks_of(now), holdings.written_at) > ticks_of(Clock::time_point{kLongestSilence});
}

std::string Card::name() const {
  constexpr std::size_t kLongestCommand = 48;
  std::string_view words = text_in(command);
  // The interpreter's folder would take all the room.
  words.remove_prefix(words.substr(0, words.find(' ')).rfind('/') + 1);
  words = words.substr(0, words.find('\n'));
  return fmt::format(
      "{} ({}{})",
      pid_namespace == 0 ? fmt::format("pid {}", pid) : "a process outside this container",
      printable(words.substr(0, kLongestCommand)), words.size() > kLongestCommand ? "..." : "");
}

std::optional<Card> decode_card(std::string_view bytes) {
  Card card;
  if (bytes.size() != sizeof card) return std::nullopt;
  std::memcpy(&card, bytes.data(), sizeof card);
  const Holdings& now = card.holdings;
  const std::uint64_t largest = std::max({card.host_bytes, card.host_bytes_in_use, card.part_bytes,
                                          now.held, now.live, now.kept, now.spare});
  if (card.magic != Card::kMagic || largest > kMostBytes) return std::nullopt;
  return card;
}

}  // namespace moorage::peers
