moorage_test(peers DEPENDS moorage_peers)
