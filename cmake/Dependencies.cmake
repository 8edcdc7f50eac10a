find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET GLOBAL hwloc>=2.1)

if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
if(MOORAGE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
else()
  find_package(Python 3.10 COMPONENTS Interpreter)
endif()

# Only NVIDIA's declarations are needed, from its PyPI packages or a toolkit. Nothing is linked.
set(python_path "")
if(Python_Interpreter_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(';'.join(sys.path[1:]), end='')"
                  OUTPUT_VARIABLE python_path)
endif()
add_library(moorage_nvidia_headers INTERFACE)
foreach(header cuda nvml)
  string(TOUPPER ${header} name)
  find_path(MOORAGE_${name}_INCLUDE ${header}.h
    HINTS ${python_path} ENV CUDA_HOME ENV CUDA_PATH
    PATHS /usr/local/cuda
    PATH_SUFFIXES nvidia/cu13/include include)
  if(NOT MOORAGE_${name}_INCLUDE)
    message(FATAL_ERROR "${header}.h was not found. Install a CUDA 13 toolkit, or run: "
                        "pip install 'nvidia-cuda-runtime==13.0.*' 'nvidia-nvml-dev==13.0.*'")
  endif()
  target_include_directories(moorage_nvidia_headers SYSTEM INTERFACE ${MOORAGE_${name}_INCLUDE})
endforeach()
