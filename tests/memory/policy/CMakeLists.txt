moorage_test(policy DEPENDS moorage_paging)
