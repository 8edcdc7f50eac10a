moorage_layer(status DEPENDS moorage_base)
