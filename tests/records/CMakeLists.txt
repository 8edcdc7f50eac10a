moorage_test(records DEPENDS moorage_records)
