#pragma once

#include <string>

namespace moorage {

/// A library loaded at run time. It is never unloaded: drivers start threads that outlive us.
class SharedLibrary {
 public:
  /// Throws `Error` with the loader's reason.
  explicit SharedLibrary(std::string name);

  /// Sets `function` to the symbol, or to null if the library lacks it.
  template <typename Function>
  void find(const char* symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(lookup(symbol, false));
  }

  /// As `find`, but throws `Error` if the library lacks the symbol.
  template <typename Function>
  void require(const char* symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(lookup(symbol, true));
  }

 private:
  void* lookup(const char* symbol, bool required) const;

  std::string name_;
  void* handle_;
};

}  // namespace moorage
