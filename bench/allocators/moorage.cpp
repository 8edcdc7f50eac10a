#include "moorage/moorage.h"

#include <stdexcept>

#include "contender.hpp"

namespace moorage::bench {
namespace {

class Ours final : public Contender {
 public:
  Ours(bool holds_streams, std::uint64_t limit) : holds_streams_{holds_streams} {
    moorage_pool_options options = MOORAGE_POOL_OPTIONS_INIT;
    options.limit_bytes = limit;
    check(moorage_pool_create(&options, &pool_));
    check(moorage_client_get(pool_, "bench", &client_));
  }
  ~Ours() override { moorage_pool_destroy(pool_); }

  void* allocate(std::size_t bytes, CUstream stream) override {
    void* pointer = nullptr;
    const moorage_status status = moorage_allocate(client_, bytes, stream, &pointer);
    if (status != MOORAGE_OUT_OF_MEMORY) check(status);
    return pointer;
  }
  void free(void* pointer, std::size_t /*bytes*/, CUstream stream) override {
    check(moorage_free(pointer, stream));
  }
  void introduce(CUstream stream) override {
    if (holds_streams_) check(moorage_stream_hold(client_, stream));
  }
  std::optional<std::uint64_t> mapping_calls() override {
    moorage_stats stats;
    check(moorage_pool_stats(pool_, &stats, sizeof stats));
    return stats.driver_takes + stats.driver_returns;
  }

 private:
  static void check(moorage_status status) {
    if (status != MOORAGE_OK) throw std::runtime_error{moorage_last_error()};
  }

  bool holds_streams_;
  moorage_pool* pool_ = nullptr;
  moorage_client* client_ = nullptr;
};

}  // namespace

std::unique_ptr<Contender> make_contender(std::string_view variant, std::uint64_t limit) {
  return std::make_unique<Ours>(variant == "held", limit);
}

}  // namespace moorage::bench
