<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0xff" complete_cpuset="0xff" nodeset="0x7" complete_nodeset="0x7" allowed_cpuset="0x0f" allowed_nodeset="0x7" gp_index="1">
    <object type="Package" os_index="0" cpuset="0x33" complete_cpuset="0x33" nodeset="0x1" complete_nodeset="0x1" gp_index="2">
      <object type="NUMANode" os_index="0" cpuset="0x33" complete_cpuset="0x33" nodeset="0x1" complete_nodeset="0x1" local_memory="1073741824" gp_index="3"/>
      <object type="Core" os_index="0" cpuset="0x11" complete_cpuset="0x11" nodeset="0x1" complete_nodeset="0x1" gp_index="4">
        <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1" gp_index="5"/>
        <object type="PU" os_index="4" cpuset="0x10" complete_cpuset="0x10" nodeset="0x1" complete_nodeset="0x1" gp_index="6"/>
      </object>
      <object type="Core" os_index="1" cpuset="0x22" complete_cpuset="0x22" nodeset="0x1" complete_nodeset="0x1" gp_index="7">
        <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1" gp_index="8"/>
        <object type="PU" os_index="5" cpuset="0x20" complete_cpuset="0x20" nodeset="0x1" complete_nodeset="0x1" gp_index="9"/>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-12]" gp_index="10">
        <object type="PCIDev" pci_busid="0000:11:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1" gp_index="11"/>
        <object type="PCIDev" pci_busid="0000:12:00.0" pci_type="0207 [15b3:1021] [15b3:0041] 00" gp_index="12">
          <object type="OSDev" name="ib0" osdev_type="2" gp_index="13"/>
          <object type="OSDev" name="mlx5_0" osdev_type="3" gp_index="14"/>
        </object>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[20-22]" gp_index="15">
        <object type="PCIDev" pci_busid="0000:21:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1" gp_index="16"/>
        <object type="PCIDev" pci_busid="0000:22:00.0" pci_type="0207 [15b3:1021] [15b3:0041] 00" gp_index="17">
          <object type="OSDev" name="ib1" osdev_type="2" gp_index="18"/>
          <object type="OSDev" name="mlx5_1" osdev_type="3" gp_index="19"/>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0xcc" complete_cpuset="0xcc" nodeset="0x6" complete_nodeset="0x6" gp_index="20">
      <object type="NUMANode" os_index="1" cpuset="0xcc" complete_cpuset="0xcc" nodeset="0x2" complete_nodeset="0x2" local_memory="1073741824" gp_index="21"/>
      <object type="NUMANode" os_index="2" cpuset="0xcc" complete_cpuset="0xcc" nodeset="0x4" complete_nodeset="0x4" local_memory="1073741824" gp_index="22"/>
      <object type="Core" os_index="2" cpuset="0x44" complete_cpuset="0x44" nodeset="0x6" complete_nodeset="0x6" gp_index="23">
        <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x6" complete_nodeset="0x6" gp_index="24"/>
        <object type="PU" os_index="6" cpuset="0x40" complete_cpuset="0x40" nodeset="0x6" complete_nodeset="0x6" gp_index="25"/>
      </object>
      <object type="Core" os_index="3" cpuset="0x88" complete_cpuset="0x88" nodeset="0x6" complete_nodeset="0x6" gp_index="26">
        <object type="PU" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x6" complete_nodeset="0x6" gp_index="27"/>
        <object type="PU" os_index="7" cpuset="0x80" complete_cpuset="0x80" nodeset="0x6" complete_nodeset="0x6" gp_index="28"/>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-81]" gp_index="29">
        <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1" gp_index="30"/>
      </object>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[90-91]" gp_index="31">
        <object type="PCIDev" pci_busid="0000:91:00.0" pci_type="0207 [15b3:1021] [15b3:0041] 00" gp_index="32">
          <object type="OSDev" name="ib2" osdev_type="2" gp_index="33"/>
          <object type="OSDev" name="mlx5_2" osdev_type="3" gp_index="34"/>
        </object>
      </object>
    </object>
  </object>
</topology>
