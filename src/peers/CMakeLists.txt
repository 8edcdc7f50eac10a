moorage_layer(peers DEPENDS moorage_pool moorage_status)
