# The same cases run with the pool serving the driver's calls, and on the driver alone. ctest runs
# them on the simulated driver. Run the programs themselves to try a real one.
moorage_test(native DEPENDS moorage moorage_driver
  GUARDED NEEDS_GUARD Served*
  ENVIRONMENT LD_LIBRARY_PATH=${MOORAGE_BUILD_HOME}/lib/simulator MOORAGE_SIMULATE=dgx-1
              CUDA_VISIBLE_DEVICES=0,1)
add_dependencies(native_test moorage_simulated_cuda)
