# Each subfolder is one stand-in driver.
file(GLOB drivers CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(driver IN LISTS drivers)
  cmake_path(GET driver PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
