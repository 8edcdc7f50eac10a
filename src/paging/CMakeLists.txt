moorage_layer(paging DEPENDS moorage_pool moorage_status)
