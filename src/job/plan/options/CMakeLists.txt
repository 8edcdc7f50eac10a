moorage_layer(options DEPENDS moorage_plan)
target_link_libraries(moorage_options PRIVATE CLI11::CLI11)
