moorage_layer(replay DEPENDS moorage_api)

# Linked statically where possible, so that the command needs nothing from the build machine.
find_path(MOORAGE_LZMA_INCLUDE lzma.h REQUIRED)
find_library(MOORAGE_LZMA NAMES liblzma.a lzma REQUIRED)
target_include_directories(moorage_replay SYSTEM PRIVATE ${MOORAGE_LZMA_INCLUDE})
target_link_libraries(moorage_replay PRIVATE ${MOORAGE_LZMA})
