# The wheel and the tarball go where the build's libraries are not, so they carry them inside their
# binaries. tools/check_libraries.py holds them to that. Other builds use shared libraries.
add_library(moorage_fmt INTERFACE)
add_library(moorage_hwloc INTERFACE)
if(NOT MOORAGE_SELF_CONTAINED)
  target_link_libraries(moorage_fmt INTERFACE fmt::fmt)
  target_link_libraries(moorage_hwloc INTERFACE PkgConfig::hwloc)
  return()
endif()

# The wheel is for manylinux_2_28, whose C++ library is too old for C++20.
add_link_options(${MOORAGE_OLD_GLIBC} -static-libstdc++ LINKER:--exclude-libs,libstdc++.a)

# Distributions ship no static fmt, and its header-only form is slow to compile in every file.
# So one file keeps all of its functions for the rest, with the versions where that is known to link.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND fmt_VERSION MATCHES "^9\\.")
  add_library(moorage_fmt_code STATIC cmake/fmt_code.cpp)
  target_link_libraries(moorage_fmt_code PRIVATE fmt::fmt-header-only)
  target_compile_options(moorage_fmt_code PRIVATE -fkeep-inline-functions)
  target_link_libraries(moorage_fmt INTERFACE moorage_fmt_code)
  target_include_directories(moorage_fmt SYSTEM INTERFACE
    $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
else()
  target_link_libraries(moorage_fmt INTERFACE fmt::fmt-header-only)
endif()

# hwloc's archive is copied with some of its imports renamed; hwloc_imports.c gives the reasons.
find_library(MOORAGE_HWLOC_ARCHIVE libhwloc.a HINTS ${hwloc_LIBRARY_DIRS})
set(archive ${PROJECT_BINARY_DIR}/libhwloc-wheel.a)
set(imports ${PROJECT_SOURCE_DIR}/cmake/hwloc_imports.c)
if(MOORAGE_HWLOC_ARCHIVE)
  set(renames stdout stderr program_invocation_name dlopen udev_new udev_unref
              udev_device_new_from_subsystem_sysname udev_device_get_property_value udev_device_unref)
  list(TRANSFORM renames REPLACE ".+" "--redefine-sym=\\0=moorage_hwloc_\\0")
  execute_process(COMMAND ${CMAKE_OBJCOPY} ${renames} ${MOORAGE_HWLOC_ARCHIVE} ${archive})
  try_compile(MOORAGE_HWLOC_LINKS ${PROJECT_BINARY_DIR}/hwloc-check ${imports}
    COMPILE_DEFINITIONS -fPIC
    LINK_OPTIONS -shared -Wl,-z,defs,--exclude-libs,ALL,-u,hwloc_topology_load
    LINK_LIBRARIES ${archive} m Threads::Threads ${CMAKE_DL_LIBS})
endif()
if(MOORAGE_HWLOC_LINKS)
  add_library(moorage_hwloc_imports STATIC ${imports})
  target_include_directories(moorage_hwloc SYSTEM INTERFACE ${hwloc_INCLUDE_DIRS})
  target_link_libraries(moorage_hwloc INTERFACE ${archive} moorage_hwloc_imports m)
  # MPI libraries bring an hwloc of their own into the same process.
  target_link_options(moorage_hwloc INTERFACE LINKER:--exclude-libs,libhwloc-wheel.a)
else()
  message(WARNING "hwloc cannot be linked statically here, so this build will need libhwloc")
  target_link_libraries(moorage_hwloc INTERFACE PkgConfig::hwloc)
endif()

# The notices of what is compiled in, as Debian and Ubuntu ship them.
if(SKBUILD)
  set(licences ${SKBUILD_METADATA_DIR}/licenses)
else()
  set(licences share/doc/moorage/licenses)
  install(FILES LICENSE NOTICE DESTINATION ${licences})
endif()
foreach(package libhwloc-dev libfmt-dev libcli11-dev nlohmann-json3-dev liblzma-dev
                libtomlplusplus-dev)
  install(FILES /usr/share/doc/${package}/copyright OPTIONAL
          DESTINATION ${licences} RENAME ${package})
endforeach()
string(REGEX MATCH "^[0-9]+" major ${CMAKE_CXX_COMPILER_VERSION})
install(FILES /usr/share/doc/gcc-${major}-base/copyright OPTIONAL
        DESTINATION ${licences} RENAME libstdc++)
