moorage_layer(ipc DEPENDS moorage_pool moorage_records)
