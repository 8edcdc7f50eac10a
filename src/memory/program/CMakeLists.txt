moorage_layer(program DEPENDS moorage_pool)
