// The functions that change the environment, for the line that changes CUDA_VISIBLE_DEVICES.

#include <cstdlib>

#include "guard/lifetime.hpp"
#include "guard/preload/next.hpp"

using namespace moorage::guard;

namespace {

constinit Next<int(const char*, const char*, int)> next_setenv{"setenv"};
constinit Next<int(const char*)> next_unsetenv{"unsetenv"};
constinit Next<int(char*)> next_putenv{"putenv"};

/// `entry` is a name, or a name, "=" and a value.
int noting_change(int result, const char* entry) {
  if (result != 0 || !has_started()) return result;
  const std::string_view text = entry;
  if (text.substr(0, text.find('=')) == "CUDA_VISIBLE_DEVICES") {
    quietly([] { monitor().visibility_set(); });
  }
  return result;
}

}  // namespace

MOORAGE_INTERPOSE int setenv(const char* name, const char* value, int replace) noexcept {
  return noting_change(next_setenv.get()(name, value, replace), name);
}

MOORAGE_INTERPOSE int unsetenv(const char* name) noexcept {
  return noting_change(next_unsetenv.get()(name), name);
}

MOORAGE_INTERPOSE int putenv(char* entry) noexcept {
  return noting_change(next_putenv.get()(entry), entry);
}
