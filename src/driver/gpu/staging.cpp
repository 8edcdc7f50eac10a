#include "driver/gpu/staging.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <future>
#include <memory>
#include <vector>

#include "base/affinity.hpp"
#include "base/bytes.hpp"
#include "base/mutex.hpp"
#include "driver/gpu/fences.hpp"
#include "driver/gpu/gate.hpp"

// The driver moves pageable memory on one thread, which also takes every page fault, and pinning a
// whole result costs more than copying it. So several threads each pass pieces through a small
// buffer that was pinned once.

namespace moorage::gpu {
namespace {

constexpr std::size_t kPieceBytes = 4_MiB;
constexpr std::size_t kMostThreads = 8;

/// The driver pins whole pages of the host, which on Grace have this size.
struct alignas(64_KiB) Stage {
  std::array<std::byte, kPieceBytes> bytes;
};

/// A copy on the legacy stream, or a wait for the GPU, would ruin another thread's capture.
struct CapturesAwaited : BetweenCaptures {
  CapturesAwaited() : BetweenCaptures{std::chrono::seconds{300}} {
    if (!*this) throw Error{"cannot copy while a CUDA graph is being captured; end the capture"};
  }
};

class Copier {
 public:
  /// Never destroyed: at exit the driver, which holds the stages, may be gone.
  static Copier& instance() {
    static auto* const copier = new Copier;
    return *copier;
  }

  // cuMemcpy also takes system memory, which is not the driver's own.
  static void to_host(std::byte* target, CUdeviceptr source, std::size_t bytes) {
    const Cuda& driver = cuda();
    driver.check(driver.cuMemcpy != nullptr
                     ? driver.cuMemcpy(reinterpret_cast<CUdeviceptr>(target), source, bytes)
                     : driver.cuMemcpyDtoH(target, source, bytes),
                 "copying to the host");
  }

  static void to_device(CUdeviceptr target, const std::byte* source, std::size_t bytes) {
    const Cuda& driver = cuda();
    driver.check(driver.cuMemcpy != nullptr
                     ? driver.cuMemcpy(target, reinterpret_cast<CUdeviceptr>(source), bytes)
                     : driver.cuMemcpyHtoD(target, source, bytes),
                 "copying to the device");
  }

  /// Calls `move(stage, offset, bytes)` for each piece of `total` bytes. Needs a Scope.
  template <typename Move>
  void in_pieces(std::size_t total, const Move& move) {
    const std::size_t pieces = (total + kPieceBytes - 1) / kPieceBytes;
    const std::size_t threads = std::min({pieces, kMostThreads, thread_cpus().size()});
    const std::lock_guard lock{mutex_};
    while (stages_.size() < threads) add_stage();

    std::atomic<std::size_t> next = 0;
    const auto work = [&](Stage* stage) {
      const Device::Scope scope{device};
      // The pager must see these copies, or it could unmap a page under one.
      const OwnCalls shown{false};
      for (std::size_t offset = 0; (offset = next.fetch_add(kPieceBytes)) < total;) {
        move(stage->bytes.data(), offset, std::min(kPieceBytes, total - offset));
      }
    };
    std::vector<std::future<void>> helpers;
    for (std::size_t index = 1; index < threads; ++index) {
      helpers.push_back(std::async(std::launch::async, work, stages_[index].get()));
    }
    if (threads > 0) work(stages_.front().get());
    for (std::future<void>& helper : helpers) helper.get();
  }

  const Device device{0};
  Fences fences{device};

 private:
  void add_stage() {
    Stage* stage = stages_.emplace_back(std::make_unique<Stage>()).get();
    // A stage that cannot be pinned is only slower.
    if (cuda().cuMemHostRegister != nullptr) cuda().cuMemHostRegister(stage, sizeof(Stage), 0);
  }

  Mutex<Rank::job> mutex_;  ///< Held for a whole copy, which owns the stages.
  std::vector<std::unique_ptr<Stage>> stages_;
};

}  // namespace

void open_staging() { Copier::instance(); }

void download(std::uintptr_t source, std::span<std::byte> target) {
  Copier& copier = Copier::instance();
  const CapturesAwaited between_captures;
  const auto scope = copier.device.enter();
  copier.fences.finish(Fences::now());
  copier.in_pieces(target.size(), [&](std::byte* stage, std::size_t offset, std::size_t bytes) {
    Copier::to_host(stage, source + offset, bytes);
    std::memcpy(&target[offset], stage, bytes);
  });
}

void upload(std::span<const std::byte> source, std::uintptr_t target) {
  Copier& copier = Copier::instance();
  const CapturesAwaited between_captures;
  const auto scope = copier.device.enter();
  copier.in_pieces(source.size(), [&](std::byte* stage, std::size_t offset, std::size_t bytes) {
    std::memcpy(stage, &source[offset], bytes);
    Copier::to_device(target + offset, stage, bytes);
  });
  // From a stage that is not pinned, the last piece may still be on its way.
  cuda().check(cuda().cuStreamSynchronize(CU_STREAM_LEGACY), "cuStreamSynchronize");
}

}  // namespace moorage::gpu
