moorage_test(simulator DEPENDS moorage_driver moorage_simulated_cuda
  ENVIRONMENT LD_LIBRARY_PATH=${MOORAGE_BUILD_HOME}/lib/simulator MOORAGE_SIMULATE=dgx-1
              CUDA_VISIBLE_DEVICES=0,1)
add_dependencies(simulator_test moorage_simulated_nvml)
