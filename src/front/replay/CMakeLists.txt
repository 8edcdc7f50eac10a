moorage_layer(replay DEPENDS moorage_api)

# Linked statically where possible, so that the command needs nothing from the build machine.
find_path(MOORAGE_LZMA_INCLUDE lzma.h)
find_library(MOORAGE_LZMA NAMES liblzma.a lzma)
if(MOORAGE_LZMA AND MOORAGE_LZMA_INCLUDE)
  target_include_directories(moorage_replay SYSTEM PRIVATE ${MOORAGE_LZMA_INCLUDE})
  target_link_libraries(moorage_replay PRIVATE ${MOORAGE_LZMA})
  target_compile_definitions(moorage_replay PRIVATE MOORAGE_HAS_XZ)
else()
  message(WARNING "liblzma was not found, so `moorage replay` will not read .xz files")
endif()
