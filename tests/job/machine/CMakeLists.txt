moorage_test(machine DEPENDS moorage_machine)
