#pragma once

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <map>
#include <random>
#include <thread>

#include "base/descriptor.hpp"
#include "driver/table/cuda.hpp"
#include "memory/sharing/controls.hpp"
#include "memory/sharing/neighbours.hpp"
#include "memory/sharing/timeouts.hpp"
#include "moorage/simulator.h"
#include "runtime/process/pools.hpp"
#include "scratch_folder.hpp"

namespace moorage::testing {

/// The inside of a program on a shared, simulated GPU. Sizes are in MiB.
class Tenant {
 public:
  explicit Tenant(std::uint64_t gpu_mib) {
    // Nobody is taken for stopped or late unless a test says so, however busy the machine is.
    peers::timeouts.silence = peers::timeouts.idle_pages = peers::timeouts.recall = kLong;
    peers::timeouts.taking = kLong;
    CUcontext context = nullptr;
    require(cuInit(0));
    moorage_sim_set_capacity(0, gpu_mib * 1_MiB);
    require(cuDevicePrimaryCtxRetain(&context, 0));
    require(cuCtxSetCurrent(context));
  }

  static pool::Pool& pool() { return runtime::shared_pool(0); }
  static moorage_stats stats() { return peers::shared_stats(pool()); }

  /// Allocates a block, and fills it with noise. False if it is refused.
  bool take(std::uint64_t mib) try {
    const Block block{pool().allocate(pool().client("tenant"), mib * 1_MiB, nullptr, {}).address,
                      mib * 1_MiB, random() % kShifts};
    block.for_each_piece(
        [](CUdeviceptr piece, const char* noise) { require(cuMemcpyHtoD(piece, noise, 1_MiB)); });
    blocks_.push_back(block);
    return true;
  } catch (const pool::Shortage&) {
    return false;
  }
  /// Frees a block, by default the newest, once it has been checked.
  void free(std::size_t newer_ones = 0) {
    const auto block = blocks_.end() - 1 - static_cast<std::ptrdiff_t>(newer_ones);
    check(*block);
    pool::Pool::free(block->address, nullptr);
    blocks_.erase(block);
  }
  /// Uses that much, and leaves it idle in the pool.
  bool cache(std::uint64_t mib) { return take(mib) && (free(), true); }

  /// Compares every live byte, and gives how much that is.
  std::uint64_t check() {
    for (const Block& block : blocks_) check(block);
    if (moorage_sim_violations() > 0) throw Error{moorage_sim_last_violation()};
    return live();
  }
  [[nodiscard]] std::size_t blocks() const { return blocks_.size(); }
  [[nodiscard]] std::uint64_t live() const {
    std::uint64_t bytes = 0;
    for (const Block& block : blocks_) bytes += block.bytes;
    return bytes / 1_MiB;
  }

  std::mt19937_64 random;
  std::uint64_t own_peak = 0;  ///< For the test's own use.

 private:
  static constexpr std::chrono::seconds kLong{100};
  static constexpr std::uint64_t kShifts = 4096;

  struct Block {
    CUdeviceptr address;
    std::uint64_t bytes;
    std::uint64_t shift;  ///< Where its first MiB lies in the noise. Each next one lies further on.

    void for_each_piece(auto action) const {
      static const std::string noise = [] {
        std::string all(1_MiB + 2 * kShifts, '\0');
        std::ranges::generate(all, std::minstd_rand{});
        return all;
      }();
      for (std::uint64_t at = 0; at < bytes / 1_MiB; ++at) {
        action(address + at * 1_MiB, noise.data() + shift + at);
      }
    }
  };

  static void require(CUresult result) {
    if (result != CUDA_SUCCESS) throw Error{"the driver gave " + std::to_string(result)};
  }
  static void check(const Block& block) {
    std::string found(1_MiB, '\0');
    block.for_each_piece([&](CUdeviceptr piece, const char* noise) {
      require(cuMemcpyDtoH(found.data(), piece, 1_MiB));
      if (std::memcmp(found.data(), noise, 1_MiB) != 0) throw Error{"a block has changed"};
    });
  }

  std::vector<Block> blocks_;
};

/// A forked child with a `Tenant`, which does as the test tells it. The test must not start CUDA.
class Program {
 public:
  using Variables = std::map<std::string, std::string>;

  Program(const Variables& variables, std::uint64_t gpu_mib) {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    line_.reset(ends[0]);
    const Descriptor theirs{ends[1]};
    std::fflush(nullptr);
    pid_ = fork();
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
    std::exit(serve(theirs.get(), gpu_mib));
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  /// A sanitizer's finding shows in the status.
  ~Program() {
    if (pid_ == 0) return;
    resume();
    shutdown(line_.get(), SHUT_RDWR);
    int status = 0;
    waitpid(pid_, &status, 0);
    EXPECT_EQ(status, 0);
  }

  /// Has the child run `step(Tenant&)`, which may capture a few numbers by value.
  template <typename Step>
  void begin(const Step& step) {
    static_assert(std::is_trivially_copyable_v<Step> && sizeof step <= sizeof(Order::step));
    Order order{[](const void* closure, Tenant& tenant) -> std::uint64_t {
      const Step& same = *static_cast<const Step*>(closure);
      if constexpr (std::is_void_v<decltype(same(tenant))>) {
        return same(tenant), 0;
      } else {
        return same(tenant);
      }
    }};
    if constexpr (!std::is_empty_v<Step>) std::memcpy(order.step.data(), &step, sizeof step);
    send(line_.get(), &order, sizeof order, MSG_NOSIGNAL);
  }
  /// What the step gave.
  std::uint64_t answer() {
    std::uint64_t result = 0;
    if (recv(line_.get(), &result, sizeof result, 0) <= 0) throw Error{"a program has failed"};
    return result;
  }
  std::uint64_t operator()(const auto& step) { return begin(step), answer(); }

  bool take(std::uint64_t mib) {
    return (*this)([mib](Tenant& it) { return it.take(mib); }) != 0;
  }
  bool cache(std::uint64_t mib) {
    return (*this)([mib](Tenant& it) { return it.cache(mib); }) != 0;
  }
  std::uint64_t check() {
    return (*this)([](Tenant& it) { return it.check(); });
  }
  std::uint64_t mib(std::uint64_t moorage_stats::* figure) {
    return (*this)([figure](Tenant&) { return Tenant::stats().*figure / 1_MiB; });
  }
  /// The MiB behind its addresses that are on the host.
  std::uint64_t on_host() {
    return (*this)([](Tenant&) { return Tenant::pool().table().host_bytes() / 1_MiB; });
  }

  void stop() const {
    ::kill(pid_, SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }
  void resume() const { ::kill(pid_, SIGCONT); }
  void kill() {
    ::kill(pid_, SIGKILL);
    int status = 0;
    waitpid(std::exchange(pid_, 0), &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << "it had failed already";
  }
  [[nodiscard]] pid_t pid() const { return pid_; }

 private:
  struct Order {
    std::uint64_t (*run)(const void*, Tenant&) = nullptr;
    alignas(8) std::array<char, 32> step{};
  };

  static int serve(int line, std::uint64_t gpu_mib) try {
    Tenant tenant{gpu_mib};
    for (Order order; recv(line, &order, sizeof order, 0) > 0;) {
      const std::uint64_t result = order.run(order.step.data(), tenant);
      send(line, &result, sizeof result, MSG_NOSIGNAL);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "pid %d: %s\n", getpid(), error.what());
    return 1;
  }

  pid_t pid_ = 0;
  Descriptor line_;
};

inline constexpr auto kHeld = &moorage_stats::held_bytes;
inline constexpr auto kLent = &moorage_stats::lent_bytes;
inline constexpr auto kBorrowed = &moorage_stats::borrowed_bytes;

inline bool sleeps(Program& program) {
  return program([](Tenant&) {
           try {
             return !peers::sleep_pool(Tenant::pool()).empty();
           } catch (const Error&) {
             return false;
           }
         }) != 0;
}

/// A simulated GPU of 32 MiB, with a state directory of its own.
class SharedGpu : public ::testing::Test {
 protected:
  SharedGpu() {
    alarm(300);  // A hang fails.
    setenv("MOORAGE_STATE_DIR", (folder_.path() / "state").c_str(), 1);
    setenv("MOORAGE_SIMULATE_SHARED", folder_.path().c_str(), 1);
  }

  static std::unique_ptr<Program> start(const std::string& memory = "device",
                                        std::uint64_t host_mib = 256) {
    const Program::Variables variables{
        {"MOORAGE_MEMORY", memory},
        {"MOORAGE_HEADROOM", "0"},
        {"MOORAGE_HOST_LIMIT_TOTAL", std::to_string(host_mib << 20)}};
    return std::make_unique<Program>(variables, 32);
  }

  static bool eventually(auto holds) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{60};
    while (!holds()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds{10});
    }
    return true;
  }

 private:
  ScratchFolder folder_;
};

}  // namespace moorage::testing
