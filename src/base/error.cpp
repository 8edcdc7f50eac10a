#include "base/error.hpp"

#include <cerrno>
#include <string>
#include <system_error>

namespace moorage {

void throw_errno(std::string_view what) {
  const int code = errno;
  throw Error{std::string{what} + ": " + std::generic_category().message(code)};
}

}  // namespace moorage
