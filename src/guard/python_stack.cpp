#include "guard/python_stack.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <optional>

#include "base/descriptor.hpp"
#include "guard/line_table.hpp"
#include "guard/loader.hpp"

namespace moorage::guard {
namespace {

using Address = std::uintptr_t;

/// Offsets in bytes within CPython's structures, for 64-bit builds with the GIL. They do not change
/// within a minor version. To add one, print them with offsetof from its own headers, and name its
/// interpreter in GUARD_TEST_PYTHONS for tests/python/test_guard_preload.py.
struct Layout {
  std::string_view version;
  int thread_frame;    ///< PyThreadState: frame, cframe or current_frame.
  int cframe_frame;    ///< _PyCFrame::current_frame, or -1 if there is no such step.
  int frame_previous;  ///< PyFrameObject in 3.10, then _PyInterpreterFrame.
  int frame_code;
  int frame_instruction;
  int code_instructions;  ///< co_code_adaptive, or -1 where frames hold an index.
  int code_file;          ///< co_name follows it.
  int code_first_line;
  int code_line_table;
  int ascii_size;  ///< sizeof(PyASCIIObject)
  int compact_size;
};

constexpr std::array layouts{
    Layout{"3.10.", 24, -1, 24, 32, 96, -1, 104, 40, 120, 48, 72},
    Layout{"3.11.", 56, 8, 48, 32, 56, 184, 112, 72, 136, 48, 72},
    Layout{"3.12.", 56, 0, 8, 0, 56, 192, 112, 68, 136, 40, 56},
    Layout{"3.13.", 72, -1, 8, 0, 56, 200, 112, 68, 136, 40, 56},
    Layout{"3.14.", 72, -1, 8, 0, 56, 208, 112, 68, 136, 40, 56},
    Layout{"3.15.", 72, -1, 8, 0, 56, 208, 112, 68, 136, 40, 56},
};

// The same in all of them.
constexpr int object_type = 8;
constexpr int object_length = 16;
constexpr int string_state = 32;
constexpr int bytes_data = 32;
constexpr int thread_next = 8;

constexpr std::size_t deepest_stack = 4096;
constexpr std::size_t longest_text = 4096;
constexpr std::size_t longest_line_table = 1 << 20;

/// Reads this process's memory by way of a pipe, so that a stale pointer is an error and not a
/// crash. Another thread's frames can go away while they are read.
class SafeMemory {
 public:
  SafeMemory() {
    std::array ends{-1, -1};
    if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return;
    reader_.reset(ends[0]);
    writer_.reset(ends[1]);
  }

  /// Empty if any of it cannot be read.
  [[nodiscard]] std::string bytes(Address address, std::size_t count) const {
    std::string copy(count, '\0');
    for (std::size_t done = 0; done < count;) {
      const ssize_t sent = write(writer_.get(), reinterpret_cast<const void*>(address + done),
                                 std::min<std::size_t>(count - done, PIPE_BUF));
      const auto size = static_cast<std::size_t>(sent);
      if (sent <= 0 || read(reader_.get(), &copy[done], size) != sent) return {};
      done += size;
    }
    return copy;
  }

  /// Zero if it cannot be read.
  template <typename Value = Address>
  [[nodiscard]] Value at(Address base, int offset) const {
    Value value{};
    const std::string copy = bytes(base + static_cast<Address>(offset), sizeof value);
    std::memcpy(&value, copy.data(), copy.size());
    return value;
  }

 private:
  Descriptor reader_;
  Descriptor writer_;
};

void append_utf8(std::string& text, std::uint32_t letter) {
  // Python keeps the bytes of a file name that is not UTF-8 as these surrogates.
  if (letter < 0x80 || (letter >= 0xdc80 && letter <= 0xdcff)) {
    text += static_cast<char>(letter);
    return;
  }
  const int more = letter < 0x800 ? 1 : letter < 0x10000 ? 2 : 3;
  text += static_cast<char>(0xff80U >> more | letter >> 6 * more);
  for (int left = more - 1; left >= 0; --left) {
    text += static_cast<char>(0x80 | (letter >> 6 * left & 0x3f));
  }
}

class Interpreter {
 public:
  Interpreter(const Layout& layout, Address code_type) : layout_{layout}, code_type_{code_type} {}

  [[nodiscard]] std::vector<status::Frame> frames_of(Address thread) const {
    std::vector<status::Frame> frames;
    Address frame = memory_.at(thread, layout_.thread_frame);
    if (layout_.cframe_frame >= 0) frame = memory_.at(frame, layout_.cframe_frame);
    for (std::size_t depth = 0; frame != 0 && depth < deepest_stack; ++depth) {
      if (auto read = read_frame(frame)) frames.push_back(*std::move(read));
      frame = memory_.at(frame, layout_.frame_previous);
    }
    std::ranges::reverse(frames);
    return frames;
  }

  /// `wanted` if it is still in the list, else the oldest thread.
  [[nodiscard]] Address thread_or_main(Address newest, Address wanted) const {
    Address thread = newest;
    for (std::size_t count = 0; thread != wanted && count < deepest_stack; ++count) {
      const Address next = memory_.at(thread, thread_next);
      if (next == 0) break;
      thread = next;
    }
    return thread;
  }

 private:
  [[nodiscard]] std::optional<status::Frame> read_frame(Address frame) const {
    // From 3.14 on, the low bits are flags. Frames that mark a call from C have no code.
    const Address code = memory_.at(frame, layout_.frame_code) & ~Address{3};
    if (memory_.at(code, object_type) != code_type_) return {};
    std::string file = text_at(memory_.at(code, layout_.code_file));
    if (file.empty() || file.starts_with("<frozen importlib") || file == "<shim>") return {};
    return status::Frame{.file = std::move(file),
                         .line = line_of(frame, code),
                         .function = text_at(memory_.at(code, layout_.code_file + 8))};
  }

  [[nodiscard]] std::uint64_t line_of(Address frame, Address code) const {
    const Address object = memory_.at(code, layout_.code_line_table);
    const std::string table = memory_.bytes(
        object + bytes_data, std::min(memory_.at(object, object_length), longest_line_table));
    const int first = memory_.at<int>(code, layout_.code_first_line);
    if (layout_.code_instructions < 0) {
      return line_in_pairs(table, first, memory_.at<int>(frame, layout_.frame_instruction));
    }
    const auto offset =
        static_cast<std::int64_t>(memory_.at(frame, layout_.frame_instruction) - code);
    return line_in_locations(table, first, offset / 2 - layout_.code_instructions / 2);
  }

  [[nodiscard]] std::string text_at(Address object) const {
    const auto state = memory_.at<std::uint32_t>(object, string_state);
    const std::size_t width = state >> 2 & 7;
    const bool compact = (state & 0x20) != 0;
    const bool ascii = (state & 0x40) != 0;
    if (!compact || width > sizeof(std::uint32_t)) return {};
    const std::string letters = memory_.bytes(
        object + static_cast<Address>(ascii ? layout_.ascii_size : layout_.compact_size),
        width * std::min(memory_.at(object, object_length), longest_text));
    std::string text;
    for (std::size_t at = 0; at < letters.size(); at += width) {
      std::uint32_t letter = 0;
      std::memcpy(&letter, &letters[at], width);
      append_utf8(text, letter);
    }
    return text;
  }

  const Layout& layout_;
  Address code_type_;
  SafeMemory memory_;
};

/// The little of CPython that can be used without the GIL. All null if the process has no Python.
struct Api {
  template <typename Signature>
  static Signature* find(const char* name) {
    return reinterpret_cast<Signature*>(global_symbol(name));
  }

  int (*is_initialized)() = find<int()>("Py_IsInitialized");
  const char* (*version)() = find<const char*()>("Py_GetVersion");
  Address (*this_thread)() = find<Address()>("PyGILState_GetThisThreadState");
  Address (*main_interpreter)() = find<Address()>("PyInterpreterState_Main");
  Address (*newest_thread)(Address) = find<Address(Address)>("PyInterpreterState_ThreadHead");
  void* code_type = global_symbol("PyCode_Type");
};

const Api& python_api() {
  static constinit std::atomic<const Api*> cache{};
  return *cached(cache, [] { return new Api; });
}

const Layout* running_layout(const Api& api) {
  // Other implementations of Python have only some of these.
  if (api.is_initialized == nullptr || api.version == nullptr || api.this_thread == nullptr ||
      api.main_interpreter == nullptr || api.newest_thread == nullptr ||
      api.is_initialized() == 0) {
    return nullptr;
  }
  const std::string_view version = api.version();
  const auto* layout = std::ranges::find_if(
      layouts, [&](const Layout& known) { return version.starts_with(known.version); });
  return layout != layouts.end() ? layout : nullptr;
}

}  // namespace

PythonStack python_stack() {
  static constinit std::atomic<Address> last_thread{};
  const Api& api = python_api();
  const Layout* layout = running_layout(api);
  if (layout == nullptr) return {};
  const Interpreter python{*layout, reinterpret_cast<Address>(api.code_type)};
  if (const Address own = api.this_thread()) {
    if (auto frames = python.frames_of(own); !frames.empty()) {
      last_thread = own;
      return {.frames = std::move(frames)};
    }
  }
  const Address main = api.main_interpreter();
  if (main == 0) return {};
  return {.frames = python.frames_of(python.thread_or_main(api.newest_thread(main), last_thread)),
          .of_another_thread = true};
}

bool python_is_finalizing() {
  const Api& api = python_api();
  return api.is_initialized != nullptr && api.is_initialized() == 0;
}

}  // namespace moorage::guard
