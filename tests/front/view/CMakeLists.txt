moorage_test(view DEPENDS moorage_view)
