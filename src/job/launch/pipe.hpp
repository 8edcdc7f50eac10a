#pragma once

#include <fcntl.h>

#include <array>
#include <cerrno>

#include "base/descriptor.hpp"
#include "base/error.hpp"

namespace moorage {

/// Both ends close on exec.
struct Pipe {
  enum class Reading { blocks, never_blocks };

  Descriptor reader;
  Descriptor writer;

  explicit Pipe(Reading reading) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) {
      throw_errno(errno == EMFILE ? "cannot make a pipe (raise `ulimit -n`)"
                                  : "cannot make a pipe");
    }
    reader.reset(ends[0]);
    writer.reset(ends[1]);
    if (reading == Reading::never_blocks) fcntl(reader.get(), F_SETFL, O_NONBLOCK);
  }
};

}  // namespace moorage
