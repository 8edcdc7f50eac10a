file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(moorage_cli ${sources})
set_target_properties(moorage_cli PROPERTIES
  OUTPUT_NAME moorage
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(moorage_cli PRIVATE
  moorage_base
  moorage_discover
  moorage_doctor
  moorage_launch
  moorage_options
  moorage_sharing
  moorage_replay
  moorage_torchrun
  moorage_view
  nlohmann_json::nlohmann_json
  CLI11::CLI11
  moorage_warnings)
add_dependencies(moorage_cli moorage_keeper moorage_cuda_order moorage_simulated_nvml)
add_dependencies(moorage_cli moorage_guard_preload moorage_entry moorage_simulated_cuda)
install(TARGETS moorage_cli RUNTIME DESTINATION ${MOORAGE_INSTALL_BIN})

add_executable(moorage_spark_gpus spark/discovery_main.cpp)
target_link_libraries(moorage_spark_gpus PRIVATE moorage_discover moorage_plan)
moorage_ship_program(moorage_spark_gpus spark-gpus)
