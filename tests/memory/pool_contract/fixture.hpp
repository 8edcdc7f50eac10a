#pragma once

#include <gmock/gmock.h>

#include <map>
#include <string>
#include <vector>

#include "driver/fixture.hpp"
#include "moorage/moorage.h"

#define EXPECT_DONE(call) EXPECT_EQ(call, MOORAGE_OK) << moorage_last_error()
#define ASSERT_DONE(call) ASSERT_EQ(call, MOORAGE_OK) << moorage_last_error()

namespace moorage::testing {

using ::testing::HasSubstr;

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

/// A pool of its own, reached only through the C API.
class PoolTest : public DriverTest {
 protected:
  void TearDown() override { EXPECT_DONE(moorage_pool_destroy(pool)); }

  void open(std::uint64_t limit, moorage_memory memory = MOORAGE_MEMORY_DEVICE) {
    options.limit_bytes = limit;
    options.memory = memory;
    ASSERT_DONE(moorage_pool_destroy(pool));
    ASSERT_DONE(moorage_pool_create(&options, &pool));
    client = client_named("first");
  }

  moorage_client* client_named(const char* name) {
    moorage_client* result = nullptr;
    EXPECT_DONE(moorage_client_get(pool, name, &result));
    return result;
  }

  CUstream held_stream() {
    CUstream stream = new_stream();
    EXPECT_DONE(moorage_stream_hold(client, stream));
    return stream;
  }

  void* take(std::uint64_t bytes, CUstream stream = nullptr, moorage_client* by = nullptr) {
    void* pointer = nullptr;
    EXPECT_DONE(moorage_allocate(by != nullptr ? by : client, bytes, stream, &pointer));
    return pointer;
  }

  static void give(void* pointer, CUstream stream = MOORAGE_STREAM_ORIGIN) {
    EXPECT_DONE(moorage_free(pointer, stream));
  }

  bool is_refused(std::uint64_t bytes, CUstream stream = nullptr) {
    void* pointer = this;
    return moorage_allocate(client, bytes, stream, &pointer) == MOORAGE_OUT_OF_MEMORY &&
           pointer == nullptr;
  }

  moorage_stats stats() {
    moorage_stats result;
    EXPECT_DONE(moorage_pool_stats(pool, &result, sizeof result));
    return result;
  }

  moorage_client_stats stats_of(const std::string& name) {
    std::map<std::string, moorage_client_stats> all;
    const auto keep = [](const moorage_client_stats* one, void* map) {
      (*static_cast<decltype(all)*>(map))[one->name] = *one;
    };
    EXPECT_DONE(moorage_visit_clients(pool, keep, &all));
    return all.at(name);
  }

  /// Marks both ends of a block, which is enough to notice a page that was lost or moved.
  void mark(void* block, std::uint64_t bytes, unsigned char value) {
    fill(address_of(block), value, 1);
    fill(address_of(block) + bytes - 1, value, 1);
  }
  bool is_marked(void* block, std::uint64_t bytes, int value) {
    return byte_at(address_of(block)) == value && byte_at(address_of(block) + bytes - 1) == value;
  }

  moorage_pool_options options = MOORAGE_POOL_OPTIONS_INIT;
  moorage_pool* pool = nullptr;
  moorage_client* client = nullptr;
};

/// What holds on virtual memory and on plain allocations alike.
class EitherMemory : public PoolTest, public ::testing::WithParamInterface<moorage_memory> {};

}  // namespace moorage::testing
