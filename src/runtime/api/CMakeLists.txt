moorage_layer(api DEPENDS moorage_process)

# One copy in each process, whoever loads it: the bindings, the torch bridge or a C program.
add_library(moorage SHARED $<TARGET_OBJECTS:moorage_api> $<TARGET_OBJECTS:moorage_native>)
target_link_libraries(moorage PRIVATE moorage_native)
target_include_directories(moorage INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(moorage PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exported.map LINKER:-z,nodelete)
moorage_ship(moorage lib)

file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${MOORAGE_BUILD_HOME}/include SYMBOLIC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION ${MOORAGE_INSTALL_HOME})

include(CMakePackageConfigHelpers)
set(package ${MOORAGE_BUILD_HOME}/lib/cmake/moorage)
configure_file(${PROJECT_SOURCE_DIR}/cmake/moorage-config.cmake ${package}/moorage-config.cmake COPYONLY)
write_basic_package_version_file(${package}/moorage-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${package} DESTINATION ${MOORAGE_INSTALL_HOME}/lib/cmake)
if(NOT SKBUILD)
  # Where find_package looks under a prefix.
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/moorage-config.cmake
    "include(\"\${CMAKE_CURRENT_LIST_DIR}/../../moorage/lib/cmake/moorage/moorage-config.cmake\")\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/moorage-config.cmake ${package}/moorage-config-version.cmake
          DESTINATION lib/cmake/moorage)
endif()
