moorage_layer(options DEPENDS moorage_plan)
target_link_libraries(moorage_options PRIVATE CLI11::CLI11)
# Only toml++'s headers: its target would also link the shared library that Debian builds.
target_include_directories(moorage_options SYSTEM PRIVATE
  $<TARGET_PROPERTY:tomlplusplus::tomlplusplus,INTERFACE_INCLUDE_DIRECTORIES>)
# It is slow to compile, and depends on less than the other files do.
set_source_files_properties(config.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
