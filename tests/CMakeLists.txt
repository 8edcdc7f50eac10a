find_package(GTest REQUIRED)
include(GoogleTest)

# moorage_test(NAME [DEPENDS targets...] [ENVIRONMENT NAME=VALUE...])
# Makes bin/NAME_test from the *_test.cpp files in the current folder. Each case runs in a process
# of its own, because drivers keep state for the life of a process.
function(moorage_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "DEPENDS;ENVIRONMENT")
  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  add_executable(${name}_test ${sources})
  # One translation unit: GoogleTest's headers cost more to compile than the tests do.
  set_target_properties(${name}_test PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${name}_test PRIVATE MOORAGE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name}_test PRIVATE
    ${arg_DEPENDS} GTest::gmock GTest::gtest_main moorage_warnings)
  if(arg_ENVIRONMENT)
    set_target_properties(${name}_test PROPERTIES
      CROSSCOMPILING_EMULATOR "${CMAKE_COMMAND};-E;env;${arg_ENVIRONMENT}")
  endif()
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES LABELS ${name})
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
