#include "guard/first_lookup.hpp"

#include <link.h>

#include <cstdint>

namespace moorage::guard {
namespace {

/// The loader has added the base already, except in a file whose entries are read-only.
template <typename Row>
const Row* dynamic_table(const link_map& file, Elf64_Sxword tag) {
  for (const Elf64_Dyn* each = file.l_ld; each != nullptr && each->d_tag != DT_NULL; ++each) {
    if (each->d_tag != tag) continue;
    const std::uintptr_t place = each->d_un.d_ptr;
    return reinterpret_cast<const Row*>(place < file.l_addr ? file.l_addr + place : place);
  }
  return nullptr;
}

/// Any version of a function that the file defines, by its GNU hash table; or null.
void* function_in(const link_map& file, const char* name) {
  const auto* table = dynamic_table<std::uint32_t>(file, DT_GNU_HASH);
  const auto* symbols = dynamic_table<Elf64_Sym>(file, DT_SYMTAB);
  const auto* names = dynamic_table<char>(file, DT_STRTAB);
  if (table == nullptr || symbols == nullptr || names == nullptr || table[0] == 0) return nullptr;

  // The table has four counts, a filter of 64-bit words, the buckets, and each symbol's hash.
  const std::uint32_t bucket_count = table[0];
  const std::uint32_t first_symbol = table[1];
  const std::uint32_t* buckets = table + 4 + std::size_t{2} * table[2];
  const std::uint32_t* hashes = buckets + bucket_count;
  std::uint32_t hash = 5381;
  for (const char* letter = name; *letter != '\0'; ++letter) {
    hash = hash * 33 + static_cast<unsigned char>(*letter);
  }
  for (std::uint32_t index = buckets[hash % bucket_count]; index != 0; ++index) {
    const Elf64_Sym& symbol = symbols[index];
    if (symbol.st_shndx != SHN_UNDEF && is_same_symbol(names + symbol.st_name, name)) {
      return reinterpret_cast<void*>(file.l_addr + symbol.st_value);
    }
    if ((hashes[index - first_symbol] & 1) != 0) break;  // It was the bucket's last.
  }
  return nullptr;
}

}  // namespace

void* find_libc_dlsym() noexcept {
  // Libraries that take the place of dlsym leave dladdr1 alone.
  for (const link_map* file = _r_debug.r_map; file != nullptr; file = file->l_next) {
    if (function_in(*file, "dladdr1") == nullptr) continue;
    if (void* found = function_in(*file, "dlsym")) return found;
  }
  return nullptr;
}

}  // namespace moorage::guard
