// The code of fmt, once for a whole wheel: see SelfContained.cmake.
#include <fmt/format.h>
