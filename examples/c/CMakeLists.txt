# cmake -B build -Dmoorage_ROOT=<the folder of the Python package, or an installation's prefix>
cmake_minimum_required(VERSION 3.22)
project(scratch LANGUAGES C)

find_package(moorage REQUIRED)
add_executable(scratch scratch.c)
target_link_libraries(scratch PRIVATE moorage::moorage)
