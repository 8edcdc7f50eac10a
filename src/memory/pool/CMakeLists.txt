moorage_layer(pool DEPENDS moorage_pages)
file(GLOB parts CONFIGURE_DEPENDS heap/*.cpp order/*.cpp accounts/*.cpp)
target_sources(moorage_pool PRIVATE ${parts})
