moorage_layer(machine DEPENDS moorage_base)
target_link_libraries(moorage_machine PRIVATE nlohmann_json::nlohmann_json)

# The files of machines/ become string literals, so that a built-in name needs no installed data.
file(GLOB machines CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/machines/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${machines})
set(entries "")
foreach(machine IN LISTS machines)
  cmake_path(GET machine STEM name)
  file(READ ${machine} json)
  string(APPEND entries "{\"${name}\", R\"json(${json})json\"},\n")
endforeach()
file(CONFIGURE OUTPUT built_in_machines.inc CONTENT "@entries@" @ONLY)
target_include_directories(moorage_machine PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
