find_package(PkgConfig REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET GLOBAL hwloc>=2.1)

moorage_layer(discover DEPENDS moorage_machine moorage_driver EXCLUDE _main.cpp$)
target_link_libraries(moorage_discover PRIVATE PkgConfig::hwloc)

add_executable(moorage_cuda_order cuda_order_main.cpp)
target_link_libraries(moorage_cuda_order PRIVATE moorage_discover)
moorage_ship_program(moorage_cuda_order cuda-order)
