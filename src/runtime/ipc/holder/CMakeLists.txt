add_executable(moorage_holder holder_main.cpp shelves.cpp ../notes.cpp)
set_target_properties(moorage_holder PROPERTIES UNITY_BUILD ${MOORAGE_UNITY})
target_link_libraries(moorage_holder PRIVATE moorage_base)
moorage_ship_program(moorage_holder holder)
