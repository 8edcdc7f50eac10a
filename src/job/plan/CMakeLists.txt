moorage_layer(plan DEPENDS moorage_machine)
target_link_libraries(moorage_plan PRIVATE nlohmann_json::nlohmann_json)
