#pragma once

#include <string>

#include "base/descriptor.hpp"

namespace moorage::peers {

/// Starts a program that this one's `wait` and SIGCHLD never see. It has every signal blocked, no
/// preloaded library, and none of our descriptors but `passed`, which it finds at `number`. If it
/// cannot be run, `passed` is simply closed. Throws `Error` if no process can be made.
void start_hidden_child(const std::string& program, Descriptor passed, int number);

}  // namespace moorage::peers
