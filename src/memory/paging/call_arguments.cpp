#include "memory/paging/call_arguments.hpp"

#include <algorithm>
#include <cstring>

#include "driver/gpu/arguments.hpp"
#include "memory/program/program_memory.hpp"

namespace moorage::paging {
namespace {

using pool::lane_directory;
using program::program_memory;

/// A copy is searched to its end only if there is an address in this much of its start. Most copies
/// are data, and would take longer to search than to make.
constexpr std::uint64_t kBytesAlwaysSearched = 4096;

/// Linux puts a process's heap, stacks and mappings here: in 47 bits on x86-64, and in 48 on Arm.
bool looks_like_an_address(std::uint64_t word) { return word >> 40 != 0 && word >> 48 == 0; }

}  // namespace

void CallArguments::take(const Work& work, bool is_captured) {
  is_opaque = false;
  function = scalars = 0;
  mentions.clear();
  spans.clear();
  escapes.clear();
  if (work.kind == Work::Kind::kernel) {
    take_kernel(work);
  } else if (work.kind == Work::Kind::transfer) {
    take_spans(work);
  } else {
    is_opaque = true;
    function = reinterpret_cast<std::uint64_t>(work.graph);
  }
  take_sources(work, is_captured);
}

void CallArguments::take_kernel(const Work& work) {
  function = reinterpret_cast<std::uint64_t>(work.function);
  words_.clear();
  is_opaque = !gpu::append_arguments(work.function, work.parameters, work.extra, words_);
  for (std::uint32_t index = 0; index < words_.size(); ++index) {
    const std::uint64_t word = words_[index];
    pool::Lane* lane = lane_directory.find(word);
    if (lane == nullptr) {
      if (take_mapped_operand(word, index)) continue;
      if (!looks_like_an_address(word)) scalars += mixed(index, word) - mixed(index, 0);
    } else if (const auto block = lane->mark(word, pool::kWasNamed)) {
      mentions.push_back(
          {&lane->pool(), {block->extent, word, index, (block->marks & pool::kWasNamed) == 0}});
    }
  }
}

/// False if the word is no address in what the program has mapped itself.
bool CallArguments::take_mapped_operand(std::uint64_t word, std::uint32_t index) {
  const auto found = program_memory().name_operand(word);
  if (!found) return false;
  mentions.push_back({found->pool, {found->allocation, found->address, index, found->is_first}});
  for (const Extent& beyond : found->beyond) spans.push_back({found->pool, beyond});
  return true;
}

void CallArguments::take_mapped_span(Extent span) {
  for (const program::Mapping& mapping : program_memory().mappings_in(span)) {
    const pool::Client* client = mapping.allocation->client;
    const Extent part{std::max(span.start, mapping.extent.start),
                      std::min(span.end, mapping.extent.end)};
    if (client != nullptr) spans.push_back({client->pool, mapping.to_table(part)});
  }
}

void CallArguments::take_spans(const Work& work) {
  for (const auto [address, bytes, offset] : work.spans) {
    pool::Lane* lane = lane_directory.find(address);
    if (lane == nullptr) {
      take_mapped_span({address, address + bytes});
      continue;
    }
    // One that runs out of the pool is either refused, or has gaps as a two-dimensional copy does.
    const bool is_whole = bytes <= pool::RangeHeap::kMaxSize &&
                          lane_directory.find(address + bytes - 1) != nullptr &&
                          bytes <= lane->pool().budget().taken(pages::Store::device) +
                                       lane->pool().budget().taken(pages::Store::host);
    if (is_whole) spans.push_back({&lane->pool(), {address, address + bytes}});
    is_opaque = is_opaque || !is_whole;
  }
}

void CallArguments::take_sources(const Work& work, bool is_captured) {
  for (const Work::Source& source : work.sources) {
    // In a graph, an address that the driver does not know may be the graph's own memory, with no
    // pages yet.
    if (source.is_on_host || !is_captured) take_source(source);
  }
}

void CallArguments::take_source(const Work::Source& source) {
  const auto [address, bytes, offset] = source.first_row;
  // The driver takes an address for the host's while its memory is in flight.
  if (bytes < sizeof(std::uint64_t) || lane_directory.find(address) != nullptr ||
      program_memory().mapping_at(address) || !gpu::is_host_memory(address))
    return;
  std::uint64_t bytes_left = kBytesAlwaysSearched;
  for (std::uint64_t layer = 0; layer < source.layers; ++layer) {
    for (std::uint64_t row = 0; row < source.rows; ++row) {
      const std::uint64_t start = address + layer * source.layer_pitch + row * source.pitch;
      for (std::uint64_t at = 0; at + sizeof(std::uint64_t) <= bytes; at += sizeof(std::uint64_t)) {
        std::uint64_t word = 0;
        std::memcpy(&word, reinterpret_cast<const void*>(start + at), sizeof word);
        bytes_left = escape(word) ? UINT64_MAX : bytes_left - sizeof word;
        if (bytes_left == 0) return;
      }
    }
  }
}

bool CallArguments::escape(std::uint64_t address) {
  pool::Lane* lane = lane_directory.find(address);
  const auto block = lane != nullptr ? lane->mark(address, pool::kHasEscaped) : std::nullopt;
  if (block && (block->marks & pool::kHasEscaped) == 0)
    escapes.push_back({&lane->pool(), block->extent});
  return block.has_value();
}

bool has_escaped(std::uint64_t block) {
  pool::Lane* lane = lane_directory.find(block);
  const auto found = lane != nullptr ? lane->mark(block, 0) : std::nullopt;
  return found && found->extent.start == block && (found->marks & pool::kHasEscaped) != 0;
}

}  // namespace moorage::paging
