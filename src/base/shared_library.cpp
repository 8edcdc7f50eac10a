#include "base/shared_library.hpp"

#include <dlfcn.h>

#include <utility>

#include "base/error.hpp"

namespace moorage {

SharedLibrary::SharedLibrary(std::string name)
    : name_{std::move(name)}, handle_{dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL)} {
  if (handle_ == nullptr) throw Error{dlerror()};
}

void* SharedLibrary::lookup(const char* symbol, bool required) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr && required) {
    throw Error{name_ + " has no " + symbol + "; install a newer driver"};
  }
  return address;
}

}  // namespace moorage
