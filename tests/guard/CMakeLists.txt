# The guard's logic, under the sanitizers. tests/python tries the preloaded library itself.
moorage_test(guard DEPENDS moorage_guard moorage_simulated_cuda
  ENVIRONMENT LD_LIBRARY_PATH=${MOORAGE_BUILD_HOME}/lib/simulator MOORAGE_SIMULATE=dgx-1
              CUDA_VISIBLE_DEVICES=0,1)
