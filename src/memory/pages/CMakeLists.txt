moorage_layer(pages DEPENDS moorage_gpu)
file(GLOB fit CONFIGURE_DEPENDS ../fit/*.cpp)
target_sources(moorage_pages PRIVATE ${fit})
