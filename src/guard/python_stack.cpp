#include "guard/python_stack.hpp"

#include <algorithm>

#include "base/python_frames.hpp"
#include "guard/loader.hpp"
#include "guard/loader_lock.hpp"

namespace moorage::guard {
namespace {

const PythonApi& python_api() {
  static constinit std::atomic<const PythonApi*> cache{};
  if (cache.load() == nullptr && !may_ask_loader()) {
    static const PythonApi none{[](const char* /*name*/) -> void* { return nullptr; }};
    return none;
  }
  return *cached(cache, [] { return new PythonApi{global_symbol}; });
}

std::vector<Frame> frames_of(PythonReader& python, Address thread) {
  constexpr std::size_t kDeepestStack = 4096;
  std::vector<RawFrame> room(kDeepestStack);
  std::vector<Frame> frames;
  for (const RawFrame& raw : python.walk(thread, room)) {
    if (const auto code = python.code_of(raw)) frames.push_back(python.resolve(raw, *code));
  }
  std::ranges::reverse(frames);
  return frames;
}

}  // namespace

PythonStack python_stack() {
  static constinit std::atomic<Address> last_thread{};
  const PythonApi& api = python_api();
  if (api.layout() == nullptr) return {};
  PythonReader python{api, PythonReader::Access::checked};
  if (const Address own = api.this_thread()) {
    if (auto frames = frames_of(python, own); !frames.empty()) {
      last_thread = own;
      return {.frames = std::move(frames)};
    }
  }
  return {.frames = frames_of(python, python.thread_or_main(last_thread)),
          .of_another_thread = true};
}

bool python_is_finalizing() { return python_api().is_finalizing(); }

}  // namespace moorage::guard
