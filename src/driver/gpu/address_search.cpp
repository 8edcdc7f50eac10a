#include "driver/gpu/address_search.hpp"

#include <algorithm>
#include <utility>

namespace moorage::gpu {
namespace {

constexpr std::size_t kSearchSlots = 32768;
constexpr std::size_t kMostSearchPieces = 32768;
constexpr std::uint64_t kSearchPieceBytes = 256_KiB;
constexpr std::uint64_t kSearchVectorBytes = 16;
constexpr unsigned kSearchThreads = 256;
/// The workspace has the slots, and from here the copies.
constexpr std::uint64_t kSearchCopiesAt = 8 * kSearchSlots + 256;
static_assert(kSearchCopiesAt + AddressSearch::kLargestCopied == 2359552);

/// Each block reads one piece. The slots are a hash set of the granules that have been seen, so
/// that only the first sight of each crosses the link. A slot has the round in its high half, and
/// is empty if that is an old one. The slot after the last stands for all that found no room.
/// A window has its first high half in its low half, and their number in its high half.
///
/// The lists are in pinned memory, because a copy would wait behind those of moving pages.
constexpr const char* kSearchPtx = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .global .align 16 .b8 moorage_workspace[2359552];

.visible .entry moorage_search(.param .u64 pieces, .param .u64 slots, .param .u64 found,
                               .param .u64 round, .param .u64 window0, .param .u64 window1,
                               .param .u64 window2, .param .u64 window3, .param .u64 count)
.maxntid 256, 1, 1
{
  .reg .pred %p, %hit<2>;
  .reg .b32 %first<4>, %count<4>, %low, %high, %x, %round, %slot, %tries;
  .reg .b64 %at, %end, %word<2>, %chosen, %wide, %tag, %place, %old, %seen;

  ld.param.u64 %wide, [window0];  mov.b64 {%first0, %count0}, %wide;
  ld.param.u64 %wide, [window1];  mov.b64 {%first1, %count1}, %wide;
  ld.param.u64 %wide, [window2];  mov.b64 {%first2, %count2}, %wide;
  ld.param.u64 %wide, [window3];  mov.b64 {%first3, %count3}, %wide;
  ld.param.u64 %wide, [round];  cvt.u32.u64 %round, %wide;

  ld.param.u64 %place, [pieces];
  cvta.to.global.u64 %place, %place;
  mov.u32 %x, %ctaid.x;
  ld.param.u64 %wide, [count];  cvt.u32.u64 %tries, %wide;
  setp.ge.u32 %p, %x, %tries;
  @%p ret;
  mad.wide.u32 %place, %x, 16, %place;
  ld.global.v2.u64 {%at, %end}, [%place];
  cvta.to.global.u64 %at, %at;
  cvta.to.global.u64 %end, %end;
  mov.u32 %x, %tid.x;
  mad.wide.u32 %at, %x, 16, %at;

NEXT_VECTOR:
  setp.ge.u64 %p, %at, %end;
  @%p ret;
  ld.global.cs.v2.u64 {%word0, %word1}, [%at];
  add.u64 %at, %at, 4096;
  mov.b64 {%low, %high}, %word0;
  sub.u32 %x, %high, %first0;  setp.lt.u32 %hit0, %x, %count0;
  sub.u32 %x, %high, %first1;  setp.lt.or.u32 %hit0, %x, %count1, %hit0;
  sub.u32 %x, %high, %first2;  setp.lt.or.u32 %hit0, %x, %count2, %hit0;
  sub.u32 %x, %high, %first3;  setp.lt.or.u32 %hit0, %x, %count3, %hit0;
  mov.b64 {%low, %high}, %word1;
  sub.u32 %x, %high, %first0;  setp.lt.u32 %hit1, %x, %count0;
  sub.u32 %x, %high, %first1;  setp.lt.or.u32 %hit1, %x, %count1, %hit1;
  sub.u32 %x, %high, %first2;  setp.lt.or.u32 %hit1, %x, %count2, %hit1;
  sub.u32 %x, %high, %first3;  setp.lt.or.u32 %hit1, %x, %count3, %hit1;

NEXT_HIT:
  or.pred %p, %hit0, %hit1;
  @!%p bra NEXT_VECTOR;
  selp.b64 %chosen, %word0, %word1, %hit0;
  and.pred %hit1, %hit1, %hit0;
  setp.ne.u32 %hit0, %round, %round;
  shr.u64 %wide, %chosen, 21;
  cvt.u32.u64 %x, %wide;
  mov.b64 %tag, {%x, %round};
  mul.lo.u32 %slot, %x, 2654435761;
  shr.u32 %slot, %slot, 17;
  mov.u32 %tries, 16;

NEXT_SLOT:
  ld.param.u64 %place, [slots];
  cvta.to.global.u64 %place, %place;
  mad.wide.u32 %place, %slot, 8, %place;
  ld.volatile.global.u64 %old, [%place];
LOOK:
  setp.eq.u64 %p, %old, %tag;
  @%p bra NEXT_HIT;
  mov.b64 {%low, %high}, %old;
  setp.eq.u32 %p, %high, %round;
  @%p bra TAKEN;
  atom.global.cas.b64 %seen, [%place], %old, %tag;
  setp.ne.u64 %p, %seen, %old;
  mov.u64 %old, %seen;
  @%p bra LOOK;
  ld.param.u64 %place, [found];
  cvta.to.global.u64 %place, %place;
  mad.wide.u32 %place, %slot, 8, %place;
  st.global.u64 [%place], %chosen;
  bra NEXT_HIT;

TAKEN:
  add.u32 %slot, %slot, 1;
  and.b32 %slot, %slot, 32767;
  sub.u32 %tries, %tries, 1;
  setp.ne.u32 %p, %tries, 0;
  @%p bra NEXT_SLOT;
  mov.u32 %slot, 32768;
  mov.u32 %x, 0;
  mov.b64 %tag, {%x, %round};
  bra NEXT_SLOT;
}
)";

std::uint64_t packed_window(AddressSearch::Range window) {
  const std::uint64_t first = std::max<std::uint64_t>(window.start >> 32, 1);
  const std::uint64_t end = round_up(window.end, 4_GiB) >> 32;
  return first | excess(end, first) << 32;
}

}  // namespace

struct AddressSearch::Shared {
  std::array<Range, kMostSearchPieces> pieces;
  std::array<std::uint64_t, 2> sample;
  std::array<std::uint64_t, kSearchSlots + 1> found;
};

AddressSearch::AddressSearch() : kernel_{kSearchPtx, "moorage_search"}, shared_{sizeof(Shared)} {}

AddressSearch::Range AddressSearch::drivers_window() {
  constexpr std::uint64_t kEachWay = 8192_GiB;
  const auto pinned = reinterpret_cast<std::uint64_t>(&shared());
  return {excess(pinned, kEachWay), pinned + kEachWay};
}

std::optional<std::vector<std::uint64_t>> AddressSearch::find(std::span<const Range> mapped,
                                                              std::span<const Range> unsure,
                                                              const Windows& windows) {
  const std::uint64_t workspace = workspaces_.get([this] { return load(); });
  ++round_;
  Range copies{workspace + kSearchCopiesAt, workspace + kSearchCopiesAt};
  for (const auto [start, end] : unsure) {
    if (copies.end - copies.start + (end - start) > kLargestCopied) {
      run(workspace, {&copies, 1}, windows);
      copies.end = copies.start;
    }
    // cuMemcpyAsync would take a freed address for the host's, read it, and crash.
    const CUresult result =
        cuda().cuMemcpyDtoDAsync(copies.end, start, end - start, stream_.handle());
    if (result == CUDA_ERROR_INVALID_VALUE) continue;
    cuda().check(result, "copying a variable");
    copies.end += round_up(end - start, sizeof(std::uint64_t));
  }
  std::vector<Range> memory{mapped.begin(), mapped.end()};
  memory.push_back(copies);
  run(workspace, memory, windows);
  return end_round();
}

/// A kernel that found nothing would pass for one that had found no address.
std::uint64_t AddressSearch::load() {
  const std::uint64_t workspace = kernel_.load();
  shared().found = {};
  shared().sample = {5_GiB, 7_GiB};
  const auto sample = reinterpret_cast<std::uint64_t>(&shared().sample);
  const Range memory{sample, sample + sizeof(Shared::sample)};
  ++round_;
  run(workspace, {&memory, 1}, {Range{4_GiB, 8_GiB}});
  const auto found = end_round();
  if (!found || !std::ranges::is_permutation(*found, shared().sample)) {
    cuda().fail(CUDA_ERROR_INVALID_IMAGE, "trying a kernel");
  }
  return workspace;
}

void AddressSearch::run(std::uint64_t workspace, std::span<const Range> memory,
                        const Windows& windows) {
  Shared& lists = shared();
  std::array<std::uint64_t, 9> parameters{reinterpret_cast<std::uint64_t>(&lists.pieces), workspace,
                                          reinterpret_cast<std::uint64_t>(&lists.found), round_};
  std::ranges::transform(windows, parameters.begin() + 4, packed_window);
  unsigned count = 0;
  const auto search_pieces = [&] {
    if (count == 0) return;
    parameters.back() = count;
    kernel_.launch(stream_.handle(),
                   {.blocks_x = std::exchange(count, 0), .threads = kSearchThreads}, parameters);
    stream_.finish();
  };
  for (const auto [start, last] : memory) {
    const std::uint64_t end = round_up(last, kSearchVectorBytes);
    for (std::uint64_t at = round_down(start, kSearchVectorBytes); at < end;
         at += kSearchPieceBytes) {
      lists.pieces[count++] = {at, std::min(at + kSearchPieceBytes, end)};
      if (count == kMostSearchPieces) search_pieces();
    }
  }
  search_pieces();
}

std::optional<std::vector<std::uint64_t>> AddressSearch::end_round() {
  Shared& lists = shared();
  const bool is_complete = lists.found.back() == 0;
  std::vector<std::uint64_t> addresses;
  for (std::uint64_t& word : lists.found) {
    if (word != 0) addresses.push_back(std::exchange(word, 0));
  }
  return is_complete ? std::optional{std::move(addresses)} : std::nullopt;
}

}  // namespace moorage::gpu
