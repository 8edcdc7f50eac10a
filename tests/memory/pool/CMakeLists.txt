moorage_test(pool DEPENDS moorage_api moorage_simulated_cuda
  GUARDED NEEDS_GUARD Guarded*
  ENVIRONMENT LD_LIBRARY_PATH=${MOORAGE_BUILD_HOME}/lib/simulator MOORAGE_SIMULATE=dgx-1
              CUDA_VISIBLE_DEVICES=0,1)
