moorage_test(base DEPENDS moorage_base)
