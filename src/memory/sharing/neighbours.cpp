#include "memory/sharing/neighbours.hpp"

#include <fmt/format.h>
#include <sys/random.h>

#include <algorithm>

#include "memory/sharing/targets.hpp"

namespace moorage::peers {
namespace {

template <typename Bytes>
std::vector<Card> holders(int own_device, const Bytes& bytes_of) {
  std::vector<Card> cards;
  for (const Neighbour& one : neighbourhood().all()) {
    if (one.card.id != own_card_id(own_device) && bytes_of(one.card) > 0) cards.push_back(one.card);
  }
  std::ranges::sort(cards, std::greater{}, bytes_of);
  return cards;
}

/// Sentences that name the largest few, each after a space. `figures` words what one has.
template <typename Figures>
std::string list_programs(std::string_view introduction, const std::vector<Card>& cards,
                          Figures figures) {
  constexpr std::size_t kMostNamed = 5;
  std::vector<std::string> parts;
  status::Renumbering renumbering;
  for (const Card& card : std::span{cards}.first(std::min(cards.size(), kMostNamed))) {
    parts.push_back(fmt::format("{} holds {}{}", renumbered(card, renumbering).name(),
                                figures(card),
                                card.is_silent(Clock::now()) ? ", and is not answering" : ""));
  }
  if (cards.size() > kMostNamed) parts.push_back(fmt::format("{} more", cards.size() - kMostNamed));
  return parts.empty() ? "" : fmt::format(" {}: {}.", introduction, fmt::join(parts, "; "));
}

}  // namespace

const Neighbourhood& neighbourhood() {
  static const auto* const instance = new Neighbourhood;
  return *instance;
}

std::uint64_t own_card_id(int device) {
  static const std::uint64_t first = [] {
    std::uint64_t id = 0;
    if (getentropy(&id, sizeof id) != 0) throw_errno("naming the pool");
    return id;
  }();
  return first + static_cast<std::uint64_t>(device);
}

std::vector<Card> neighbours_on(int device) {
  return holders(device, [uuid = gpu::Device::uuid_of(device)](const Card& card) {
    return text_in(card.uuid) == uuid ? card.holdings.held : 0;
  });
}

std::string programs_on(int device) {
  const auto figures = [](const Card& card) {
    return fmt::format("{}, with {} in use", format_bytes(card.holdings.held),
                       format_bytes(std::min(card.holdings.live, card.holdings.held)));
  };
  std::vector<Card> members;
  for (const Neighbour& one :
       neighbourhood().on(gpu::Device::uuid_of(device), own_card_id(device))) {
    if (one.member && one.card.holdings.held > 0) members.push_back(one.card);
  }
  std::ranges::sort(members, std::greater{}, [](const Card& card) { return card.holdings.held; });
  return list_programs("Your other programs on it", neighbours_on(device), figures) +
         list_programs("In the commons", members, figures);
}

std::string programs_on_host(int device) {
  return list_programs("Your other pools count against it too",
                       holders(device, [](const Card& card) { return card.host_bytes; }),
                       [](const auto& card) { return format_bytes(card.host_bytes); });
}

std::uint64_t spare_on(int device) {
  std::uint64_t spare = 0;
  for (const Card& card : neighbours_on(device)) {
    if (!card.is_silent(Clock::now())) spare += card.holdings.spare;
  }
  return spare;
}

std::uint64_t on_offer_to(pool::Pool& pool) {
  if (!pool.has_started()) return 0;
  const std::uint64_t spare = spare_on(pool.ordinal());
  if (spare == 0) return 0;
  const moorage_stats now = pool.stats();
  const std::uint64_t free = free_on(pool.device());
  const std::uint64_t to_restore = pool.bytes_to_restore();
  const std::uint64_t owed = excess(pool.budget().headroom() + to_restore, free);
  return round_down(std::min(excess(spare, owed), excess(excess(now.limit_bytes, now.held_bytes),
                                                         std::max(free, to_restore))),
                    now.page_bytes);
}

bool has_neighbours(int device) {
  return !neighbourhood().on(gpu::Device::uuid_of(device), own_card_id(device)).empty();
}

std::uint64_t free_on(const gpu::Device& device) {
  device.prepare();
  const gpu::Device::Scope scope{device};
  return device.free_bytes();
}

std::uint64_t margin_on(const gpu::Device& device) {
  return std::min(device.total_bytes() / 256, 256_MiB);
}

std::uint64_t lacking_for(pool::Pool& pool, std::uint64_t bytes) {
  return excess(bytes + pool.budget().headroom(), free_on(pool.device()));
}

}  // namespace moorage::peers
