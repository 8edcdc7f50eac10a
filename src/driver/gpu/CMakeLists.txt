moorage_layer(gpu DEPENDS moorage_driver moorage_link)
