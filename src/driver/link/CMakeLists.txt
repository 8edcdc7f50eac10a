# A pool and a guard work together only if they agree on the release and on these headers.
file(GLOB headers CONFIGURE_DEPENDS *.hpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
set(digest "")
foreach(header IN LISTS headers)
  file(READ ${header} text)
  string(SHA1 digest "${digest}${text}")
endforeach()
string(SUBSTRING ${digest} 0 8 digest)
add_library(moorage_link_build INTERFACE)
target_compile_definitions(moorage_link_build INTERFACE
  MOORAGE_LINK_BUILD="${PROJECT_VERSION}+${digest}")

moorage_layer(link DEPENDS ${CMAKE_DL_LIBS})
target_link_libraries(moorage_link PRIVATE moorage_link_build)
