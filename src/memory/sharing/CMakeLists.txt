moorage_layer(sharing DEPENDS moorage_paging)
