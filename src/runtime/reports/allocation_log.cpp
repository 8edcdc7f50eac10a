#include "runtime/reports/allocation_log.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <ctime>

#include "base/bytes.hpp"

namespace moorage::runtime {

AllocationLog::AllocationLog(const std::string& folder, int device)
    : file_{{"allocation log", "allocations", "csv", 8_GiB}, folder, device} {
  file_.add("Thread,Time,Action,Pointer,Size,Stream\n");
}

void AllocationLog::write(std::string_view action, std::uint64_t address, std::uint64_t bytes,
                          CUstream stream) {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  file_.add(fmt::format("{},{:02}:{:02}:{:02}.{:06},{},{},{},{:#x}\n", gettid(),
                        now.tv_sec / 3600 % 24, now.tv_sec / 60 % 60, now.tv_sec % 60,
                        now.tv_nsec / 1000, action,
                        address == 0 ? "(nil)" : fmt::format("{:#x}", address), bytes,
                        reinterpret_cast<std::uint64_t>(stream)));
  if (address == 0) file_.flush();  // A failure may well end the process.
}

}  // namespace moorage::runtime
