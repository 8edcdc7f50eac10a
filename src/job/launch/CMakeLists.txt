moorage_layer(launch DEPENDS moorage_options moorage_discover moorage_records EXCLUDE _main.cpp$)

add_executable(moorage_keeper keeper_main.cpp)
target_link_libraries(moorage_keeper PRIVATE moorage_launch)
moorage_ship_program(moorage_keeper keeper)

# Where `moorage cdi` mounts the installation in a container.
set(prefix "MOORAGE_CONTAINER_PREFIX=\"/run/moorage\"")
target_compile_definitions(moorage_launch INTERFACE ${prefix})

# It goes into any image's programs, so it has no sanitizer.
add_library(moorage_entry MODULE container_entry.c)
target_compile_definitions(moorage_entry PRIVATE ${prefix})
target_compile_options(moorage_entry PRIVATE -fno-sanitize=all)
target_link_options(moorage_entry PRIVATE -fno-sanitize=all LINKER:-z,defs)
moorage_ship(moorage_entry lib)
