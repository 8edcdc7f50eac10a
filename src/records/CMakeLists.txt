moorage_layer(records DEPENDS moorage_base)
