# find_package(moorage) gives moorage::moorage: the pool's library and headers.
# This file lies in lib/cmake/moorage of the home, in a wheel and in an installation alike.
get_filename_component(_moorage_home "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET moorage::moorage)
  add_library(moorage::moorage SHARED IMPORTED)
  set_target_properties(moorage::moorage PROPERTIES
    IMPORTED_LOCATION "${_moorage_home}/lib/libmoorage.so"
    IMPORTED_SONAME libmoorage.so
    INTERFACE_COMPILE_DEFINITIONS LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
    INTERFACE_INCLUDE_DIRECTORIES "${_moorage_home}/include")
endif()
unset(_moorage_home)
