include(${PROJECT_SOURCE_DIR}/cmake/Peers.cmake)
add_subdirectory(allocators)

# The bridges and the tests' stand-in runtime are compiled at their first use. These targets are
# never built; they give the linter their compiler flags.
foreach(library torch rmm)
  if(TARGET peer_${library})
    file(GLOB sources ${PROJECT_SOURCE_DIR}/python/moorage/bridges/${library}/*.cpp)
    add_library(${library}_bridge OBJECT EXCLUDE_FROM_ALL ${sources})
    target_link_libraries(${library}_bridge PRIVATE moorage peer_${library})
  endif()
endforeach()
if(TARGET torch_bridge)
  target_sources(torch_bridge PRIVATE ${PROJECT_SOURCE_DIR}/tests/programs/stand_in_runtime.cpp)
endif()
