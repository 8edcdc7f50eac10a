#pragma once

#include <cuda.h>

#include "runtime/reports/log_file.hpp"

namespace moorage::runtime {

/// Every allocation and free, in RMM's CSV format.
class AllocationLog {
 public:
  AllocationLog(const std::string& folder, int device);

  void write(std::string_view action, std::uint64_t address, std::uint64_t bytes, CUstream stream);
  void flush() { file_.flush(); }

 private:
  LogFile file_;
};

}  // namespace moorage::runtime
