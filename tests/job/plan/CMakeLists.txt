moorage_test(plan DEPENDS moorage_plan)
