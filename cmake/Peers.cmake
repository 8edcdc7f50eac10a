# peer_torch and peer_rmm, where their wheels are installed for Python_EXECUTABLE.
function(find_in_python variable path)
  foreach(folder IN LISTS python_path)
    if(EXISTS ${folder}/${path})
      set(${variable} ${folder}/${path} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

find_in_python(torch torch/lib/libc10_cuda.so)
find_in_python(rmm librmm/lib64/librmm.so)
find_in_python(logger rapids_logger)
find_in_python(cudart nvidia/cu13/lib/libcudart.so.13)
find_path(MOORAGE_CRT_INCLUDE crt/host_defines.h
  HINTS ${python_path} ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES nvidia/cu13/include include)
if(NOT cudart OR NOT MOORAGE_CRT_INCLUDE)
  return()
endif()

function(peer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INCLUDES;LIBRARIES")
  add_library(peer_${name} INTERFACE)
  target_include_directories(peer_${name} SYSTEM INTERFACE
    ${arg_INCLUDES} ${MOORAGE_CUDA_INCLUDE} ${MOORAGE_CRT_INCLUDE})
  target_link_libraries(peer_${name} INTERFACE ${arg_LIBRARIES} ${cudart})
  # They name the driver's library, which need not be there until they run.
  target_link_options(peer_${name} INTERFACE LINKER:--allow-shlib-undefined,--disable-new-dtags)
endfunction()

if(torch)
  cmake_path(GET torch PARENT_PATH lib)
  peer(torch INCLUDES ${lib}/../include LIBRARIES ${torch} ${lib}/libc10.so)
endif()
if(rmm AND logger)
  cmake_path(GET rmm PARENT_PATH lib)
  peer(rmm INCLUDES ${lib}/../include/rapids ${lib}/../include ${logger}/include
           LIBRARIES ${rmm} ${logger}/lib64/librapids_logger.so)
endif()
