#pragma once

#include <cstdint>
#include <vector>

#include "driver/link/work_link.hpp"
#include "memory/paging/block_classifier.hpp"
#include "memory/pool/pool.hpp"

namespace moorage::paging {

/// What one call's arguments show of the pools' memory, in the addresses of their page tables.
struct CallArguments {
  template <typename T>
  struct In {
    const pool::Pool* pool;
    T what;
  };

  /// Looks at the call, in the program's context, and marks the blocks that it finds.
  /// `is_captured` if the work will run only as part of a graph.
  void take(const Work& work, bool is_captured = false);
  /// Only looks for addresses in the data that the call copies.
  void take_sources(const Work& work, bool is_captured);
  /// The program has given the address to something that keeps it. False if it is no block's.
  bool escape(std::uint64_t address);

  /// The call may use memory that its arguments do not show.
  bool is_opaque = false;
  std::uint64_t function = 0;         ///< Stands for the kernel or graph; zero for a transfer.
  std::uint64_t scalars = 0;          ///< As in `BlockClassifier::Launch`.
  std::vector<In<Mention>> mentions;  ///< A kernel's.
  std::vector<In<Extent>> spans;      ///< A transfer's, and what else a kernel probably uses.
  /// Blocks whose address it copies to the device, where any later kernel may find it.
  std::vector<In<Extent>> escapes;

 private:
  void take_kernel(const Work& work);
  bool take_mapped_operand(std::uint64_t word, std::uint32_t index);
  void take_mapped_span(Extent span);
  void take_spans(const Work& work);
  void take_source(const Work::Source& source);

  std::vector<std::uint64_t> words_;
};

/// Whether a live block starts there whose address has been seen to escape.
[[nodiscard]] bool has_escaped(std::uint64_t block);

}  // namespace moorage::paging
