moorage_test(discover DEPENDS moorage_discover)
