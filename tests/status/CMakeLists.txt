moorage_test(status DEPENDS moorage_status)
