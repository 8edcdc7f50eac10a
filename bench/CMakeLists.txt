include(${PROJECT_SOURCE_DIR}/cmake/Peers.cmake)
add_subdirectory(allocators)
