moorage_layer(pool DEPENDS moorage_gpu)
file(GLOB parts CONFIGURE_DEPENDS ../fit/*.cpp ../pages/*.cpp order/*.cpp accounts/*.cpp)
target_sources(moorage_pool PRIVATE ${parts})
