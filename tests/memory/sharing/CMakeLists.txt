moorage_test(sharing DEPENDS moorage_sharing)
