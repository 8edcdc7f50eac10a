#include "job/machine/machine_file.hpp"

#include <fmt/core.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "base/text.hpp"

namespace moorage {
namespace {

constexpr std::size_t kLargestFile = 1_MiB;

struct BuiltIn {
  std::string_view name;
  std::string_view json;
};

constexpr BuiltIn kBuiltIns[] = {
#include "built_in_machines.inc"
};

const BuiltIn* find_built_in(std::string_view name) {
  for (const BuiltIn& machine : kBuiltIns) {
    if (machine.name == lower(trim(name))) return &machine;
  }
  return nullptr;
}

/// PowerShell's `>` writes UTF-16. JSON's own escapes carry what is not ASCII, pairs included.
std::string from_utf16(std::string_view bytes, bool little_endian) {
  std::string text;
  for (std::size_t at = 2; at + 1 < bytes.size(); at += 2) {
    const auto low = static_cast<unsigned char>(bytes[little_endian ? at : at + 1]);
    const auto high = static_cast<unsigned char>(bytes[little_endian ? at + 1 : at]);
    if (high == 0 && low < 0x80) {
      text += static_cast<char>(low);
    } else {
      text += fmt::format("\\u{:02x}{:02x}", high, low);
    }
  }
  return text;
}

std::string read_text(std::ifstream& file) {
  std::string text(kLargestFile + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (file.bad()) throw RequestError{"it cannot be read; give the path of a JSON file"};
  text.resize(static_cast<std::size_t>(file.gcount()));
  if (text.size() > kLargestFile) {
    throw RequestError{fmt::format("it is over {}; write one with `moorage devices --json`",
                                   format_bytes(kLargestFile))};
  }
  if (text.starts_with("\xff\xfe")) return from_utf16(text, true);
  if (text.starts_with("\xfe\xff")) return from_utf16(text, false);
  return text;
}

}  // namespace

std::vector<std::string> built_in_machines() {
  std::vector<std::string> names;
  for (const BuiltIn& machine : kBuiltIns) names.emplace_back(machine.name);
  return names;
}

bool is_built_in_machine(std::string_view name) { return find_built_in(name) != nullptr; }

Inventory load_machine(std::string_view name_or_path) {
  if (const BuiltIn* machine = find_built_in(name_or_path)) return machine_from_json(machine->json);

  const std::filesystem::path path{name_or_path};
  std::ifstream file{path, std::ios::binary};
  if (!file) {
    const std::string reason = std::generic_category().message(errno);
    throw RequestError{fmt::format("cannot open machine {}: {}; give a machine file or one of: {}",
                                   quote(name_or_path), reason, join(built_in_machines(), ", "))};
  }
  try {
    Inventory inventory = machine_from_json(read_text(file));
    if (inventory.name.empty()) inventory.name = printable(path.stem().string());
    return inventory;
  } catch (const RequestError& error) {
    throw RequestError{fmt::format("machine file {}: {}", quote(name_or_path), error.what())};
  }
}

std::optional<Inventory> simulated_machine() {
  const char* name = std::getenv(kSimulateVariable);
  if (name == nullptr || *name == '\0') return std::nullopt;
  return load_machine(name);
}

}  // namespace moorage
