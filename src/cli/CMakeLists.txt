file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(moorage_cli ${sources})
set_target_properties(moorage_cli PROPERTIES
  OUTPUT_NAME moorage
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(moorage_cli PRIVATE
  moorage_base
  CLI11::CLI11
  moorage_warnings)
install(TARGETS moorage_cli RUNTIME DESTINATION ${MOORAGE_INSTALL_BIN})
