#include "base/python_frames.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <climits>

#include "base/line_table.hpp"

namespace moorage {

/// Offsets in bytes within CPython's structures, for 64-bit builds with the GIL. They do not change
/// within a minor version. To add one, print them with offsetof from its own headers, and name its
/// interpreter in GUARD_TEST_PYTHONS for tests/python/test_guard_preload.py.
struct PythonLayout {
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

namespace {

constexpr std::array kLayouts{
    PythonLayout{"3.10.", 24, -1, 24, 32, 96, -1, 104, 40, 120, 48, 72},
    PythonLayout{"3.11.", 56, 8, 48, 32, 56, 184, 112, 72, 136, 48, 72},
    PythonLayout{"3.12.", 56, 0, 8, 0, 56, 192, 112, 68, 136, 40, 56},
    PythonLayout{"3.13.", 72, -1, 8, 0, 56, 200, 112, 68, 136, 40, 56},
    PythonLayout{"3.14.", 72, -1, 8, 0, 56, 208, 112, 68, 136, 40, 56},
    PythonLayout{"3.15.", 72, -1, 8, 0, 56, 208, 112, 68, 136, 40, 56},
};

// The same in all of them.
constexpr int kObjectType = 8;
constexpr int kObjectLength = 16;
constexpr int kStringState = 32;
constexpr int kBytesData = 32;
constexpr int kThreadNext = 8;

constexpr std::size_t kMostThreads = 4096;
constexpr std::size_t kLongestText = 4096;
constexpr std::size_t kLongestLineTable = 1 << 20;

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

std::string as_utf8(std::pair<std::string_view, std::size_t> letters_and_width) {
  const auto [letters, width] = letters_and_width;
  std::string text;
  for (std::size_t at = 0; at < letters.size(); at += width) {
    std::uint32_t letter = 0;
    std::memcpy(&letter, &letters[at], width);
    append_utf8(text, letter);
  }
  return text;
}

template <typename Value>
Value member_of(std::string_view object, int offset) {
  Value value{};
  std::memcpy(&value, object.data() + offset, sizeof value);
  return value;
}

}  // namespace

PythonApi::PythonApi(void* (*find)(const char* name))
    : is_initialized_{reinterpret_cast<int (*)()>(find("Py_IsInitialized"))},
      version_{reinterpret_cast<const char* (*)()>(find("Py_GetVersion"))},
      this_thread_{reinterpret_cast<Address (*)()>(find("PyGILState_GetThisThreadState"))},
      main_interpreter_{reinterpret_cast<Address (*)()>(find("PyInterpreterState_Main"))},
      newest_thread_{reinterpret_cast<Address (*)(Address)>(find("PyInterpreterState_ThreadHead"))},
      code_type_{reinterpret_cast<Address>(find("PyCode_Type"))} {}

const PythonLayout* PythonApi::layout() const {
  // Other implementations of Python have only some of these.
  if (is_initialized_ == nullptr || version_ == nullptr || this_thread_ == nullptr ||
      main_interpreter_ == nullptr || newest_thread_ == nullptr || is_initialized_() == 0) {
    return nullptr;
  }
  if (const PythonLayout* known = layout_.load(std::memory_order_relaxed)) return known;
  const std::string_view version = version_();
  const auto* found = std::ranges::find_if(
      kLayouts, [&](const PythonLayout& known) { return version.starts_with(known.version); });
  if (found == kLayouts.end() || version.find("free-threading") != std::string_view::npos) {
    return nullptr;
  }
  layout_.store(found, std::memory_order_relaxed);
  return found;
}

PythonReader::PythonReader(const PythonApi& api, Access access)
    : api_{api}, layout_{*api.layout_.load(std::memory_order_relaxed)}, access_{access} {
  std::array ends{-1, -1};
  if (access == Access::direct || pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return;
  reader_.reset(ends[0]);
  writer_.reset(ends[1]);
}

[[gnu::noinline]] std::string_view PythonReader::checked_bytes(Address address, std::size_t count) {
  copy_.resize(count);
  for (std::size_t done = 0; done < count;) {
    const ssize_t sent = write(writer_.get(), reinterpret_cast<const void*>(address + done),
                               std::min<std::size_t>(count - done, PIPE_BUF));
    const auto size = static_cast<std::size_t>(sent);
    if (sent <= 0 || read(reader_.get(), &copy_[done], size) != sent) return {};
    done += size;
  }
  return copy_;
}

Address PythonReader::thread_or_main(Address wanted) {
  const Address interpreter = api_.main_interpreter_();
  Address thread = interpreter != 0 ? api_.newest_thread_(interpreter) : 0;
  for (std::size_t count = 0; thread != wanted && count < kMostThreads; ++count) {
    const Address next = at(thread, kThreadNext);
    if (next == 0) break;
    thread = next;
  }
  return thread;
}

std::span<RawFrame> PythonReader::walk(Address thread, std::span<RawFrame> frames) {
  const PythonLayout layout = layout_;  // A copy stays in registers while frames are stored.
  const bool holds_index = layout.code_instructions < 0;
  const std::size_t size = static_cast<std::size_t>(layout.frame_instruction) + sizeof(Address);
  Address frame = at(thread, layout.thread_frame);
  if (layout.cframe_frame >= 0) frame = at(frame, layout.cframe_frame);
  // Compiled once for each access, so that the direct loop has no call in it.
  const auto follow = [&](auto read) {
    std::size_t count = 0;
    std::uint64_t hash = 0;
    for (; frame != 0 && count < frames.size(); ++count) {
      const std::string_view members = read(frame);
      if (members.empty()) break;
      // From 3.14 on, the code's low bits are flags.
      frames[count] = {member_of<Address>(members, layout.frame_code) & ~Address{3},
                       holds_index
                           ? static_cast<Address>(member_of<int>(members, layout.frame_instruction))
                           : member_of<Address>(members, layout.frame_instruction)};
      frame = member_of<Address>(members, layout.frame_previous);
      hash = mixed(hash, frames[count].code * 0x10001 + frames[count].instruction);
    }
    hash_ = hash;
    return frames.first(count);
  };
  return access_ == Access::direct
             ? follow([&](Address address) { return direct_bytes(address, size); })
             : follow([&](Address address) { return checked_bytes(address, size); });
}

std::pair<std::string_view, std::size_t> PythonReader::letters_at(Address object) {
  const auto state = at<std::uint32_t>(object, kStringState);
  const std::size_t width = state >> 2 & 7;
  const bool compact = (state & 0x20) != 0;
  const bool ascii = (state & 0x40) != 0;
  if (!compact || width > sizeof(std::uint32_t)) return {};
  const std::size_t count = std::min(at(object, kObjectLength), kLongestText);
  return {bytes(object + static_cast<Address>(ascii ? layout_.ascii_size : layout_.compact_size),
                width * count),
          width};
}

std::string_view PythonReader::line_table_of(Address code) {
  const Address object = at(code, layout_.code_line_table);
  return bytes(object + kBytesData, std::min(at(object, kObjectLength), kLongestLineTable));
}

std::optional<PythonCode> PythonReader::code_of(const RawFrame& frame) {
  if (at(frame.code, kObjectType) != api_.code_type_) return {};
  const auto file = letters_at(at(frame.code, layout_.code_file));
  PythonCode code{.file = as_utf8(file), .file_letters = std::string{file.first}};
  if (code.file.empty() || code.file.starts_with("<frozen importlib") || code.file == "<shim>") {
    return {};
  }
  code.function = as_utf8(letters_at(at(frame.code, layout_.code_file + 8)));
  code.line_table = line_table_of(frame.code);
  code.first_line = at<int>(frame.code, layout_.code_first_line);
  return code;
}

[[gnu::flatten]] bool PythonReader::runs(const RawFrame& frame, const PythonCode& code) {
  return at(frame.code, kObjectType) == api_.code_type_ &&
         at<int>(frame.code, layout_.code_first_line) == code.first_line &&
         letters_at(at(frame.code, layout_.code_file)).first == code.file_letters &&
         line_table_of(frame.code) == code.line_table;
}

Frame PythonReader::resolve(const RawFrame& frame, const PythonCode& code) const {
  const auto index = static_cast<std::int64_t>(frame.instruction);
  const auto offset = static_cast<std::int64_t>(frame.instruction - frame.code);
  return {.file = code.file,
          .line = layout_.code_instructions < 0
                      ? line_in_pairs(code.line_table, code.first_line, index)
                      : line_in_locations(code.line_table, code.first_line,
                                          offset / 2 - layout_.code_instructions / 2),
          .function = code.function};
}

}  // namespace moorage
