// A program may ask whether it has a CUDA driver by testing a weak reference, as in `if (cuInit)`.
// The loader binds such a reference to the guard's function of that name. Where there is no driver,
// or one too old for the function, this puts back the null that the program would have found.

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <span>

#include "guard/entry_points.hpp"
#include "guard/loader.hpp"

namespace moorage::guard {
namespace {

/// A loaded file. Both of our platforms have 64-bit ELF, with relocations of the RELA kind.
class LoadedFile {
 public:
  explicit LoadedFile(const dl_phdr_info& file)
      : base_{file.dlpi_addr}, segments_{file.dlpi_phdr, file.dlpi_phnum} {}

  void clear_weak_references() const {
    const auto* symbols = table<Elf64_Sym>(DT_SYMTAB);
    const auto* names = table<char>(DT_STRTAB);
    const auto* relocations = table<Elf64_Rela>(DT_RELA);
    if (symbols == nullptr || names == nullptr || relocations == nullptr) return;
    // Most relocations have no symbol, and those come first.
    const std::size_t count = entry(DT_RELASZ) / sizeof(Elf64_Rela);
    for (std::size_t index = entry(DT_RELACOUNT); index < count; ++index) {
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocations[index].r_info)];
      if (symbol.st_shndx != SHN_UNDEF || ELF64_ST_BIND(symbol.st_info) != STB_WEAK) continue;
      const char* name = names + symbol.st_name;
      if (!is_guarded(name) || next_symbol(name) != nullptr) continue;
      dlerror();
      clear(base_ + relocations[index].r_offset);
    }
  }

 private:
  [[nodiscard]] std::uintptr_t entry(Elf64_Sxword tag) const {
    for (const Elf64_Phdr& segment : segments_) {
      if (segment.p_type != PT_DYNAMIC) continue;
      const auto* each = reinterpret_cast<const Elf64_Dyn*>(base_ + segment.p_vaddr);
      for (; each->d_tag != DT_NULL; ++each) {
        if (each->d_tag == tag) return each->d_un.d_val;
      }
    }
    return 0;
  }

  /// The loader has added the base already, except in a file whose entries are read-only.
  template <typename Row>
  [[nodiscard]] const Row* table(Elf64_Sxword tag) const {
    const std::uintptr_t place = entry(tag);
    return reinterpret_cast<const Row*>(place != 0 && place < base_ ? base_ + place : place);
  }

  void clear(std::uintptr_t address) const {
    const auto page_size = static_cast<std::uintptr_t>(getpagesize());
    const auto page_of = [&](std::uintptr_t byte) { return byte / page_size * page_size; };
    bool was_writable = false;
    bool is_sealed = false;
    for (const Elf64_Phdr& segment : segments_) {
      const std::uintptr_t start = base_ + segment.p_vaddr;
      const std::uintptr_t end = start + segment.p_memsz;
      if (segment.p_type == PT_LOAD && start <= address && address < end) {
        was_writable = (segment.p_flags & PF_W) != 0;
      } else if (segment.p_type == PT_GNU_RELRO) {
        is_sealed = page_of(start) <= address && address < page_of(end);
      }
    }
    auto* const reference = reinterpret_cast<void**>(address);
    const std::string_view guard = file_of(reinterpret_cast<const void*>(&is_guarded));
    if (!was_writable || file_of(*reference) != guard) return;
    auto* const page = reinterpret_cast<void*>(page_of(address));
    if (is_sealed && mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0) return;
    *reference = nullptr;
    if (is_sealed) mprotect(page, page_size, PROT_READ);
  }

  std::uintptr_t base_;
  std::span<const Elf64_Phdr> segments_;
};

[[gnu::constructor]] void answer_weak_references() {
  const auto visit = [](dl_phdr_info* file, std::size_t, void*) {
    LoadedFile{*file}.clear_weak_references();
    return 0;
  };
  dl_iterate_phdr(visit, nullptr);
}

}  // namespace
}  // namespace moorage::guard
