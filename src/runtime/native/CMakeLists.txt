moorage_layer(native DEPENDS moorage_process)
