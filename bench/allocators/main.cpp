// Usage: PROGRAM VARIANT MEASUREMENT:ARGUMENT...   bench/pool.py runs it and prints the tables.
#include <cstdio>

#include "driver/table/cuda.hpp"
#include "measurements.hpp"

namespace moorage::bench {

void enter_context() {
  CUcontext context = nullptr;
  cuda().check(cuda().cuInit(0), "starting CUDA");
  cuda().check(cuda().cuDevicePrimaryCtxRetain(&context, 0), "opening a context");
  cuda().check(cuda().cuCtxSetCurrent(context), "entering it");
}

std::vector<CUstream> streams_for(Contender& contender, std::size_t count) {
  static std::vector<CUstream> all{nullptr};
  while (all.size() < count) {
    cuda().check(cuda().cuStreamCreate(&all.emplace_back(), CU_STREAM_NON_BLOCKING),
                 "making a stream");
  }
  for (std::size_t i = 1; i < count; ++i) contender.introduce(all[i]);
  return all;
}

namespace {

void measure(std::string_view variant, const std::string& request) {
  const std::string kind = request.substr(0, request.find(':'));
  const std::string argument = request.substr(request.find(':') + 1);
  if (kind == "speed") return measure_speed(variant, argument);
  if (kind == "fit") return measure_fit(variant, argument);
  if (kind == "scale") return measure_scale(variant, std::stoul(argument));
  if (kind != "threads" && kind != "handoff") throw Error{"unknown measurement " + request};
  measure_threads(variant, static_cast<unsigned>(std::stoul(argument)), kind == "handoff");
}

}  // namespace
}  // namespace moorage::bench

int main(int count, char** words) try {
  moorage::bench::enter_context();
  for (int i = 2; i < count; ++i) {
    moorage::bench::measure(words[1], words[i]);
    std::fflush(stdout);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
