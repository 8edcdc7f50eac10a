#include "front/replay/log_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "base/descriptor.hpp"
#include "base/error.hpp"

namespace moorage {
namespace {

[[noreturn]] void cannot_read() {
  throw RequestError{"cannot read it: " + std::generic_category().message(errno)};
}

}  // namespace

ByteSource open_log(const std::string& path, std::function<void(double)> progress) {
  auto file = std::make_shared<Descriptor>(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  if (!*file || fstat(file->get(), &status) != 0) cannot_read();
  if (S_ISDIR(status.st_mode)) {
    throw RequestError{"it is a folder; name one log, such as run-*/allocations-*.csv within it"};
  }
  return [file, progress = std::move(progress), size = status.st_size, done = 0.0](
             char* buffer, std::size_t capacity) mutable {
    const ssize_t bytes = read(file->get(), buffer, capacity);
    if (bytes < 0) cannot_read();
    done += static_cast<double>(bytes);
    if (progress && size > 0) progress(done / static_cast<double>(size));
    return static_cast<std::size_t>(bytes);
  };
}

}  // namespace moorage
