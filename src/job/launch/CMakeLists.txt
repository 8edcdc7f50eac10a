moorage_layer(launch DEPENDS moorage_options moorage_discover moorage_records EXCLUDE _main.cpp$)

add_executable(moorage_keeper keeper_main.cpp)
target_link_libraries(moorage_keeper PRIVATE moorage_launch)
moorage_ship_program(moorage_keeper keeper)
