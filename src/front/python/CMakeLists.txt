if(NOT MOORAGE_PYTHON)
  return()
endif()

execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# The stable ABI applies only to a wheel, from Python 3.12: see pyproject.toml.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE
  moorage
  moorage_base
  moorage_discover
  moorage_launch
  moorage_link
  moorage_options
)
add_dependencies(_core moorage_keeper moorage_cuda_order)
moorage_ship(_core .)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib)

# Links make the build tree importable (PYTHONPATH=build/dev) with no copy to go stale.
file(GLOB entries CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/moorage/*)
list(FILTER entries EXCLUDE REGEX __pycache__)
foreach(entry IN LISTS entries)
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${MOORAGE_BUILD_HOME}/${name} SYMBOLIC)
endforeach()
