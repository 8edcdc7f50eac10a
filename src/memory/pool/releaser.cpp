#include "memory/pool/releaser.hpp"

#include <algorithm>

#include "memory/pool/vigil.hpp"

namespace moorage::pool {
namespace {

/// The driver needs some memory of its own beside what an allocation asks for.
constexpr std::uint64_t kMarginForCall = 64_MiB;
/// Stranded memory is slow to free, so a call that does not say what it needs gets only this much.
constexpr std::uint64_t kForUnknownNeed = 1_GiB;

}  // namespace

Released Releaser::release(Amount amount, Wait wait, PoolLock& lock) {
  const std::uint64_t before = budget_.taken(Store::device);
  if (amount.kind == Amount::Kind::for_call || amount.kind == Amount::Kind::at_any_cost) {
    amount.kind == Amount::Kind::for_call ? release_for_call(amount.bytes, wait, lock)
                                          : release_at_any_cost(amount.bytes, wait, lock);
    return {excess(before, budget_.taken(Store::device))};
  }
  const bool is_a_floor = amount.kind == Amount::Kind::all_but;
  const std::uint64_t keep =
      std::max(is_a_floor ? amount.bytes : excess(before, amount.bytes), settings_.size);
  if (wait.kind == Wait::Kind::moment) {
    reclaimer_.trim_without_waiting(keep, settings_.size);
  } else {
    Reclaimer::Asker asker;
    if (wait.kind == Wait::Kind::bounded) asker.patience = wait.patience;
    reclaimer_.trim(keep, settings_.size, asker, lock);
  }
  const std::uint64_t after = budget_.taken(Store::device);
  return {excess(before, after),
          std::min(excess(after, keep), reclaimer_.delayed_bytes() + exports_.lingering_bytes())};
}

void Releaser::trim_by(std::uint64_t bytes, Vigil::Clock::duration patience, PoolLock& lock) {
  reclaimer_.trim(excess(budget_.taken(Store::device), bytes), 0,
                  {.is_patient = true, .patience = patience}, lock);
}

void Releaser::release_at_any_cost(std::uint64_t bytes, Wait wait, PoolLock& lock) {
  const std::uint64_t goal = excess(budget_.taken(Store::device), bytes);
  const auto rest = [&] { return excess(budget_.taken(Store::device), goal); };
  trim_by(bytes, std::min(wait.patience, reclaimer_.patience()), lock);
  if (rest() > 0 && reclaimer_.owes(rest(), false)) trim_by(rest(), Vigil::kOwed, lock);
  if (rest() > 0 && rest() <= stranded_.bytes()) stranded_.release(rest(), true, lock);
}

void Releaser::release_for_call(std::uint64_t bytes, Wait wait, PoolLock& lock) {
  const gpu::Device& device = heap_.space().device();
  trim_by(excess(bytes, device.free_bytes()) + kMarginForCall,
          std::min(wait.patience, reclaimer_.patience()), lock);
  const std::uint64_t short_by = excess(bytes, device.free_bytes());
  if (short_by > 0 && reclaimer_.owes(short_by, false)) trim_by(short_by, Vigil::kOwed, lock);

  const bool is_known = bytes <= device.total_bytes();
  const std::uint64_t rest = excess(is_known ? bytes : kForUnknownNeed, device.free_bytes());
  if (rest > 0 && (!is_known || rest <= stranded_.bytes())) {
    stranded_.release(rest + kMarginForCall, is_known, lock);
  }
}

}  // namespace moorage::pool
