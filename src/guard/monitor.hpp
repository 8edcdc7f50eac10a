#pragma once

#include <map>
#include <optional>

#include "base/mutex.hpp"
#include "guard/driver.hpp"
#include "guard/ledger.hpp"
#include "guard/reporter.hpp"

namespace moorage::guard {

/// Keeps this process's record as it uses CUDA. Thread-safe. Its mutex is never held across a call
/// to the driver, to the loader or to the pool.
class Monitor {
 public:
  explicit Monitor(std::uint64_t born);

  /// CUDA has read CUDA_VISIBLE_DEVICES. Only the first call counts.
  void started(const Site& site);
  /// The program has set or removed the variable.
  void visibility_set();

  /// Asked before a context is made. Returns nothing if it must be refused, and else what to pass
  /// to `opened` if it is made.
  [[nodiscard]] std::optional<status::DeviceUse> admit(CUdevice device);
  void opened(status::DeviceUse use, const void* context);
  void closed(const void* context);
  /// The primary context of the device has been released or reset, and is gone.
  void primary_closed(CUdevice device);
  void primary_is(CUdevice device, const void* context);
  void allocated(CUdevice device, std::uint64_t bytes);

  void used_after_fork(const Site& start, const Site& fork);
  void missed(std::string why);
  void exiting();
  /// Throws `Error` if the record has been removed and cannot be published again yet.
  void keep_record();

  Ledger ledger;

 private:
  [[nodiscard]] status::DeviceUse* use_of(CUdevice device);
  [[nodiscard]] status::LateChange* note_change(const Site& site);
  void report();

  Mutex<Rank::leaf> mutex_;
  bool strict_ = false;
  bool off_ = false;
  status::Process self_;
  std::optional<Reporter> reporter_;
  std::map<const void*, CUdevice> contexts_;
  std::map<CUdevice, const void*> primaries_;
};

}  // namespace moorage::guard
