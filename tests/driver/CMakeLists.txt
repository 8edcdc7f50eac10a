# ctest runs the suite on the simulated driver. Run bin/driver_test itself to try a real one.
moorage_test(driver DEPENDS moorage_gpu
  ENVIRONMENT LD_LIBRARY_PATH=${MOORAGE_BUILD_HOME}/lib/simulator MOORAGE_SIMULATE=dgx-1
              CUDA_VISIBLE_DEVICES=0)
add_dependencies(driver_test moorage_simulated_cuda)
target_include_directories(driver_cases PRIVATE ${PROJECT_SOURCE_DIR}/include)
