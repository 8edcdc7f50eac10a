moorage_layer(reports DEPENDS moorage_paging moorage_records)

# GCC's libbacktrace reads native programs' debugging information. Debian and Ubuntu ship it with
# the compiler, whose own include folder must not go on another compiler's search path.
find_library(MOORAGE_BACKTRACE libbacktrace.a HINTS ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
cmake_path(GET MOORAGE_BACKTRACE PARENT_PATH folder)
find_file(MOORAGE_BACKTRACE_HEADER backtrace.h HINTS ${folder}/include REQUIRED)
target_link_libraries(moorage_reports PRIVATE ${MOORAGE_BACKTRACE})
target_compile_definitions(moorage_reports PRIVATE
  MOORAGE_BACKTRACE_HEADER="${MOORAGE_BACKTRACE_HEADER}")
