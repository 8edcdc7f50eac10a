#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The guard is built from this layer, and must stay small and quick to load. So the layer uses
// system calls where other code would use <filesystem> and <fstream>.

namespace moorage {

/// Up to `most` bytes of a regular file. It never blocks on a pipe or a device.
[[nodiscard]] std::optional<std::string> read_regular_file(const std::string& path,
                                                           std::size_t most);
/// Sorted, without "." and "..". Empty if the directory cannot be read.
[[nodiscard]] std::vector<std::string> entries_of(const std::string& directory);

// Our writes happen inside the user's program, and must never harm it. Both of these return 0 or
// the `errno` of the failure, and are safe between vfork and exec.

/// Writes all of `text`, without raising SIGXFSZ or SIGPIPE.
int write_quietly(int fd, std::string_view text) noexcept;
/// As `write_quietly`, at the end of a file. It writes nothing, and gives EFBIG, if the file would
/// grow past `most` bytes or `ulimit -f`.
[[nodiscard]] int append_within(int fd, std::string_view text, std::size_t most) noexcept;

/// Writes `draft`, and renames it to `path`. Throws `Error`, with `errno` still set.
void replace_file(const std::string& path, const std::string& draft, std::string_view text,
                  unsigned mode);

}  // namespace moorage
