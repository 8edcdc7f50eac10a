moorage_test(reports DEPENDS moorage_reports)
