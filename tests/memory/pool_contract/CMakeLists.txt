# ctest runs the suite on the simulated driver. Run bin/pool_contract_test itself to try a real one.
moorage_test(pool_contract DEPENDS moorage moorage_driver
  GUARDED NEEDS_GUARD *StrandNothing*:*NeedNoMoreMemory
  ENVIRONMENT LD_LIBRARY_PATH=${MOORAGE_BUILD_HOME}/lib/simulator MOORAGE_SIMULATE=dgx-1
              CUDA_VISIBLE_DEVICES=0)
add_dependencies(pool_contract_test moorage_simulated_cuda)
