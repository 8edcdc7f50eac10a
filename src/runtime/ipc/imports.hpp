#pragma once

#include <cstdint>
#include <optional>

#include "memory/fit/extent_set.hpp"
#include "runtime/ipc/tickets.hpp"

// Blocks that share their pages share a mapping too. One that is imported twice has one address,
// and must be closed twice.
namespace moorage::peers {

/// Both map another process's block for the CUDA ordinal `device`, and return its address here.
[[nodiscard]] std::uint64_t import_block(const moorage_ticket& ticket, int device);
[[nodiscard]] std::uint64_t import_block(const Handle& handle, int device);
void close_import(std::uint64_t address);
/// What was opened from a `Handle` ends with its context. These close what a created context that
/// has gone had open, and what a GPU's primary context had.
void close_imports_of_ended_contexts();
void close_imports_of_primary(int device);

struct Imported {
  /// A ticket does not say where its block ends, so that is the end of its pages.
  pool::Extent extent;
  std::uint64_t number = 0;  ///< No other import in the process has it.
  CUcontext context = nullptr;
};
/// Nothing for a plain allocation, which the driver knows.
[[nodiscard]] std::optional<Imported> import_around(std::uint64_t address);

}  // namespace moorage::peers
