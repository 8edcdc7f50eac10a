# Programs lend only under the guard, which must come before the driver.
moorage_test(sharing
  DEPENDS -Wl,--no-as-needed moorage_guard_preload -Wl,--as-needed moorage_process
          moorage_simulated_cuda
  ENVIRONMENT LD_LIBRARY_PATH=${MOORAGE_BUILD_HOME}/lib/simulator MOORAGE_SIMULATE=wsl2)
