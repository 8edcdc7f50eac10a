add_library(moorage_simulated_nvml SHARED nvml.cpp)
set_target_properties(moorage_simulated_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SUFFIX .so.1)
target_link_libraries(moorage_simulated_nvml PRIVATE moorage_machine moorage_nvidia_headers)
moorage_ship(moorage_simulated_nvml lib/simulator)
