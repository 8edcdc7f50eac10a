#include "base/id_set.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>

#include "base/error.hpp"
#include "base/text.hpp"

namespace moorage {
namespace {

constexpr unsigned kWordBits = std::numeric_limits<unsigned long>::digits;

}  // namespace

IdSet::IdSet(std::initializer_list<unsigned> ids) {
  for (const unsigned id : ids) insert(id);
}

IdSet IdSet::parse(std::string_view text) {
  // In order, so that each id costs one step however many ranges hold it.
  std::map<unsigned, unsigned> last_by_first;
  for (const std::string_view piece : split(text, ',')) {
    const std::string_view entry = trim(piece);
    if (entry.empty()) continue;
    const std::size_t dash = entry.find('-');
    const auto first = parse_unsigned(trim(entry.substr(0, dash)));
    const auto last = parse_unsigned(trim(entry.substr(dash + 1)));
    if (!first || !last || *first > *last || *last > kMaxId) {
      throw RequestError{fmt::format(
          "{} is not a number or a rising range up to {}; write a list such as 0-19,40-59",
          quote(entry), kMaxId)};
    }
    unsigned& furthest = last_by_first[static_cast<unsigned>(*first)];
    furthest = std::max(furthest, static_cast<unsigned>(*last));
  }
  IdSet set;
  for (const auto& [first, last] : last_by_first) {
    for (unsigned id = set.empty() ? first : std::max(first, set.ids_.back() + 1); id <= last;
         ++id) {
      set.ids_.push_back(id);
    }
  }
  return set;
}

std::string IdSet::str() const {
  std::string text;
  for (std::size_t first = 0, last = 0; first < ids_.size(); first = ++last) {
    while (last + 1 < ids_.size() && ids_[last + 1] == ids_[last] + 1) ++last;
    if (first > 0) text += ',';
    text += std::to_string(ids_[first]);
    if (last > first) text += '-' + std::to_string(ids_[last]);
  }
  return text;
}

IdSet IdSet::from_mask(const std::vector<unsigned long>& words) {
  IdSet set;
  for (unsigned word = 0; word < words.size(); ++word) {
    for (unsigned bit = 0; bit < kWordBits && (words[word] >> bit) != 0; ++bit) {
      if (((words[word] >> bit) & 1) != 0) set.ids_.push_back(word * kWordBits + bit);
    }
  }
  return set;
}

std::vector<unsigned long> IdSet::mask() const {
  std::vector<unsigned long> words(empty() ? 0 : ids_.back() / kWordBits + 1);
  for (const unsigned id : ids_) words[id / kWordBits] |= 1UL << (id % kWordBits);
  return words;
}

void IdSet::insert(unsigned id) {
  const auto place = std::ranges::lower_bound(ids_, id);
  if (place == ids_.end() || *place != id) ids_.insert(place, id);
}

bool IdSet::contains(unsigned id) const { return std::ranges::binary_search(ids_, id); }

IdSet IdSet::operator&(const IdSet& other) const {
  IdSet result;
  std::ranges::set_intersection(ids_, other.ids_, std::back_inserter(result.ids_));
  return result;
}

IdSet IdSet::operator|(const IdSet& other) const {
  IdSet result;
  std::ranges::set_union(ids_, other.ids_, std::back_inserter(result.ids_));
  return result;
}

IdSet IdSet::operator-(const IdSet& other) const {
  IdSet result;
  std::ranges::set_difference(ids_, other.ids_, std::back_inserter(result.ids_));
  return result;
}

}  // namespace moorage
