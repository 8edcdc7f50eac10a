#include "bindings/staging.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <future>
#include <memory>
#include <mutex>
#include <vector>

#include "base/affinity.hpp"
#include "base/bytes.hpp"
#include "base/shared_library.hpp"
#include "driver/cuda.hpp"

// The driver moves pageable memory on one thread, which also takes every page fault, and pinning a
// whole result costs more than copying it. So several threads each pass pieces through a small
// buffer that was pinned once.

namespace moorage::staging {
namespace {

constexpr std::size_t piece_bytes = 4_MiB;
constexpr std::size_t most_threads = 8;

struct alignas(4_KiB) Stage {
  std::array<std::byte, piece_bytes> bytes;
};

CUcontext primary_context() {
  static const CUcontext context = [] {
    const Cuda& driver = cuda();
    CUdevice device{};
    CUcontext opened = nullptr;
    driver.check(driver.cuInit(0), "cuInit");
    driver.check(driver.cuDeviceGet(&device, 0), "cuDeviceGet");
    driver.check(driver.cuDevicePrimaryCtxRetain(&opened, device), "cuDevicePrimaryCtxRetain");
    return opened;
  }();
  return context;
}

class InContext {
 public:
  InContext() { cuda().check(cuda().cuCtxPushCurrent(primary_context()), "cuCtxPushCurrent"); }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
  }

 private:
  const Cuda& driver_ = cuda();
};

class Copier {
 public:
  /// Never destroyed: at exit the driver, which holds the stages, may be gone.
  static Copier& instance() {
    static auto* const copier = new Copier;
    return *copier;
  }

  void to_host(std::byte* target, CUdeviceptr source, std::size_t bytes) const {
    cuda().check(copy_ != nullptr ? copy_(reinterpret_cast<CUdeviceptr>(target), source, bytes)
                                  : cuda().cuMemcpyDtoH(target, source, bytes),
                 "copying to the host");
  }

  void to_device(CUdeviceptr target, const std::byte* source, std::size_t bytes) const {
    cuda().check(copy_ != nullptr ? copy_(target, reinterpret_cast<CUdeviceptr>(source), bytes)
                                  : cuda().cuMemcpyHtoD(target, source, bytes),
                 "copying to the device");
  }

  /// Calls `move(stage, offset, bytes)` for each piece of `total` bytes. Needs the context.
  template <typename Move>
  void in_pieces(std::size_t total, const Move& move) {
    const std::size_t pieces = (total + piece_bytes - 1) / piece_bytes;
    const std::size_t threads = std::min({pieces, most_threads, thread_cpus().size()});
    const std::lock_guard lock{mutex_};
    while (stages_.size() < threads) add_stage();

    std::atomic<std::size_t> next = 0;
    const auto work = [&](Stage* stage) {
      const InContext context;
      for (std::size_t offset = 0; (offset = next.fetch_add(piece_bytes)) < total;) {
        move(stage->bytes.data(), offset, std::min(piece_bytes, total - offset));
      }
    };
    std::vector<std::future<void>> helpers;
    for (std::size_t index = 1; index < threads; ++index) {
      helpers.push_back(std::async(std::launch::async, work, stages_[index].get()));
    }
    if (threads > 0) work(stages_.front().get());
    for (std::future<void>& helper : helpers) helper.get();
  }

 private:
  Copier() {
    // Both are optional. cuMemcpy also takes system memory, which is not the driver's own.
    const SharedLibrary driver{"libcuda.so.1"};
    driver.find("cuMemcpy", copy_);
    driver.find("cuMemHostRegister_v2", pin_);
  }

  void add_stage() {
    Stage* stage = stages_.emplace_back(std::make_unique<Stage>()).get();
    // A stage that cannot be pinned is only slower.
    if (pin_ != nullptr) pin_(stage, sizeof(Stage), 0);
  }

  decltype(&::cuMemcpy) copy_ = nullptr;
  decltype(&::cuMemHostRegister) pin_ = nullptr;
  std::mutex mutex_;  ///< Held for a whole copy, which owns the stages.
  std::vector<std::unique_ptr<Stage>> stages_;
};

}  // namespace

void open_context() { primary_context(); }

void download(std::uintptr_t source, std::span<std::byte> target) {
  const InContext context;
  cuda().check(cuda().cuCtxSynchronize(), "cuCtxSynchronize");
  Copier& copier = Copier::instance();
  copier.in_pieces(target.size(), [&](std::byte* stage, std::size_t offset, std::size_t bytes) {
    copier.to_host(stage, source + offset, bytes);
    std::memcpy(&target[offset], stage, bytes);
  });
}

void upload(std::span<const std::byte> source, std::uintptr_t target) {
  const InContext context;
  Copier& copier = Copier::instance();
  copier.in_pieces(source.size(), [&](std::byte* stage, std::size_t offset, std::size_t bytes) {
    std::memcpy(stage, &source[offset], bytes);
    copier.to_device(target + offset, stage, bytes);
  });
  // From a stage that is not pinned, the last piece may still be on its way.
  cuda().check(cuda().cuStreamSynchronize(CU_STREAM_LEGACY), "cuStreamSynchronize");
}

}  // namespace moorage::staging
