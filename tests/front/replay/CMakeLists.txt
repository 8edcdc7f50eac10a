moorage_test(replay DEPENDS moorage_replay)
