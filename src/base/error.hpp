#pragma once

#include <stdexcept>
#include <string_view>

namespace moorage {

/// A failure with a message for the user: the operation, the value and the remedy.
/// The command exits with status 1; Python raises `moorage.Error`.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The user asked for something malformed or impossible.
/// The command exits with status 2; Python raises `moorage.RequestError`.
class RequestError : public Error {
 public:
  using Error::Error;
};

/// Throws `Error` with `what` followed by the text of `errno`.
[[noreturn]] void throw_errno(std::string_view what);

}  // namespace moorage
