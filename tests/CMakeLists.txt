find_package(GTest REQUIRED)
include(GoogleTest)

# Optimising the cases would cost more time than they take to run.
if(SKBUILD OR CMAKE_CROSSCOMPILING)
  add_compile_options(-O0)
endif()

# The test programs and what they need, without the rest of the product.
add_custom_target(test_programs)

# moorage_test(NAME [DEPENDS targets...] [ENVIRONMENT NAME=VALUE...] [GUARDED [NEEDS_GUARD filter]])
# Makes bin/NAME_test from the *_test.cpp files in the current folder. Each case runs in a process
# of its own, because drivers keep state for the life of a process.
# With GUARDED it has the guard linked in, and bin/NAME_unguarded_test is the same without. That one
# skips the cases that NEEDS_GUARD names, as a GoogleTest filter.
function(moorage_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GUARDED" "NEEDS_GUARD" "DEPENDS;ENVIRONMENT")
  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  add_library(${name}_cases OBJECT ${sources})
  # One translation unit: GoogleTest's headers cost more to compile than the tests do.
  set_target_properties(${name}_cases PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${name}_cases PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${name}_cases PRIVATE MOORAGE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name}_cases PUBLIC
    ${arg_DEPENDS} GTest::gmock GTest::gtest_main PRIVATE moorage_warnings)

  function(program target)
    add_executable(${target})
    add_dependencies(test_programs ${target})
    set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
    if(arg_ENVIRONMENT)
      set_target_properties(${target} PROPERTIES
        CROSSCOMPILING_EMULATOR "${CMAKE_COMMAND};-E;env;${arg_ENVIRONMENT};${CMAKE_CROSSCOMPILING_EMULATOR}")
    endif()
    gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 ${ARGN}
                         PROPERTIES LABELS ${name})
  endfunction()

  program(${name}_test)
  if(arg_GUARDED)
    target_link_libraries(${name}_test PRIVATE
      -Wl,--no-as-needed moorage_guard_preload -Wl,--as-needed)
    program(${name}_unguarded_test TEST_PREFIX unguarded. TEST_FILTER -${arg_NEEDS_GUARD})
    target_link_libraries(${name}_unguarded_test PRIVATE ${name}_cases)
    add_dependencies(${name}_unguarded_test ${name}_test)
  endif()
  target_link_libraries(${name}_test PRIVATE ${name}_cases)
endfunction()

# Only these start threads, so TSan could find nothing in the others.
set(threaded_suites driver guard reports native paging sharing pool pool_contract simulator)
file(GLOB_RECURSE suites CONFIGURE_DEPENDS */CMakeLists.txt)
list(REMOVE_ITEM suites ${CMAKE_CURRENT_LIST_FILE})
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  if(MOORAGE_SANITIZE STREQUAL thread AND NOT name IN_LIST threaded_suites)
    continue()
  endif()
  add_subdirectory(${folder})
endforeach()
