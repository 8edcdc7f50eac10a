#include "pool/arenas.hpp"

#include <fmt/core.h>

#include "pool/device.hpp"

namespace moorage::pool {

Capture capture_on(CUstream stream) {
  const Cuda& driver = cuda();
  if (!may_be_capturing(stream)) return {};
  if (driver.cuStreamGetCaptureInfo == nullptr) {
    throw Error{"allocating during a capture needs a CUDA 12.3 driver, or an arena"};
  }
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  driver.check(
      driver.cuStreamGetCaptureInfo(stream, &status, &id, &graph, nullptr, nullptr, nullptr),
      "asking about a stream's capture");
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? Capture{kCaptureArena | id, graph} : Capture{};
}

std::uint64_t Arenas::open() {
  open_.emplace(++last_, std::make_shared<std::atomic<bool>>(true));
  return last_;
}

void Arenas::close(std::uint64_t arena) {
  state(arena)->store(false);
  open_.erase(arena);
}

const ArenaIsOpen& Arenas::state(std::uint64_t arena) const {
  const auto entry = open_.find(arena);
  if (entry == open_.end()) {
    throw RequestError{fmt::format("arena {} is not open in this pool; open one first", arena)};
  }
  return entry->second;
}

std::uint64_t Arenas::of_capture(CUstream stream) {
  const auto [arena, graph] = capture_on(stream);
  if (arena == 0 || open_.contains(arena)) return arena;

  const Cuda& driver = cuda();
  std::erase_if(open_, [](const auto& entry) { return !entry.second->load(); });
  const auto is_open_now = std::make_shared<std::atomic<bool>>(true);
  auto flag = std::make_unique<ArenaIsOpen>(is_open_now);
  // This runs on a driver thread, where CUDA may not be called and our mutex may be taken.
  const auto close_with_graph = [](void* data) {
    const std::unique_ptr<ArenaIsOpen> is_open{static_cast<ArenaIsOpen*>(data)};
    (*is_open)->store(false);
  };
  CUuserObject object = nullptr;
  driver.check(driver.cuUserObjectCreate(&object, flag.get(), close_with_graph, 1,
                                         CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
               "tying memory to a graph");
  static_cast<void>(flag.release());  // NOLINT(bugprone-unused-return-value): the driver owns it.
  driver.check(driver.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE),
               "tying memory to a graph");
  open_.emplace(arena, is_open_now);
  return arena;
}

}  // namespace moorage::pool
