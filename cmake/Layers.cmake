# The build tree has the shape of an installation, so that everything runs from it:
#   bin/moorage    the command
#   moorage/       the "home": the Python package, with the native libraries in lib/
set(MOORAGE_BUILD_HOME ${PROJECT_BINARY_DIR}/moorage)
if(SKBUILD)
  set(MOORAGE_INSTALL_HOME moorage)
  set(MOORAGE_INSTALL_BIN ${SKBUILD_SCRIPTS_DIR})
else()
  set(MOORAGE_INSTALL_HOME lib/moorage)
  set(MOORAGE_INSTALL_BIN bin)
endif()

# moorage_layer(NAME [DEPENDS targets...] [EXCLUDE regex])
# Makes the static library moorage_NAME from the sources in the current folder.
function(moorage_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "EXCLUDE" "DEPENDS")
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  if(arg_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX ${arg_EXCLUDE})
  endif()
  add_library(moorage_${name} STATIC ${sources})
  target_include_directories(moorage_${name} PUBLIC
    ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(moorage_${name} PUBLIC ${arg_DEPENDS} PRIVATE moorage_warnings)
endfunction()

# moorage_ship(TARGET FOLDER)
# Puts a shared library in FOLDER of the home, in the build tree and when installed.
function(moorage_ship target folder)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${MOORAGE_BUILD_HOME}/${folder})
  target_link_libraries(${target} PRIVATE moorage_warnings)
  cmake_path(SET destination NORMALIZE ${MOORAGE_INSTALL_HOME}/${folder})
  install(TARGETS ${target} LIBRARY DESTINATION ${destination})
endfunction()

# moorage_ship_program(TARGET NAME)
# Puts a program that only moorage itself starts at libexec/NAME in the home.
function(moorage_ship_program target name)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${MOORAGE_BUILD_HOME}/libexec)
  target_link_libraries(${target} PRIVATE moorage_warnings)
  install(TARGETS ${target} RUNTIME DESTINATION ${MOORAGE_INSTALL_HOME}/libexec)
endfunction()
