# cmake -B build -Dmoorage_ROOT=<the folder of the Python package, or an installation's prefix>
cmake_minimum_required(VERSION 3.22)
project(sort LANGUAGES CXX CUDA)
set(CMAKE_CUDA_STANDARD 17)

find_package(moorage REQUIRED)
add_executable(sort sort.cu)
target_link_libraries(sort PRIVATE moorage::moorage)
