moorage_layer(view DEPENDS moorage_records)
target_link_libraries(moorage_view PRIVATE nlohmann_json::nlohmann_json)

# The report's style sheet becomes a string literal, so that the command needs no installed data.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report.css)
file(READ report.css css)
file(CONFIGURE OUTPUT report_css.inc CONTENT "R\"css(@css@)css\"" @ONLY)
target_include_directories(moorage_view PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
