#pragma once

#include <cstdint>
#include <exception>
#include <string>

// The words for what a pool reports as values.
namespace moorage::runtime {

/// Words a `pool::Shortage` or a `pool::Misuse`. Any other error has its own text.
[[nodiscard]] std::string message_of(const std::exception& error);

/// A whole line. Sizes are in bytes.
[[nodiscard]] std::string overflow_notice(int device, std::uint64_t device_bytes,
                                          std::uint64_t host_limit);

}  // namespace moorage::runtime
