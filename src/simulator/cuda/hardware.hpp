#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "simulator/cuda/api.hpp"
#include "simulator/ledger.hpp"

namespace moorage::simulated {

struct DeviceModel {
  std::string name;
  CUuuid uuid{};
  std::string pci;
  std::uint64_t memory_bytes = 0;
  int numa_node = -1;
  bool slice = false;
  bool integrated = false;        ///< Its memory is the host's.
  bool pageable_access = false;   ///< HMM or ATS.
  bool host_page_tables = false;  ///< ATS.
  Ledger ledger;
};

struct Hardware {
  std::vector<DeviceModel> devices;  ///< By CUDA ordinal.
  std::vector<int> numa_nodes;
};

/// The machine named by MOORAGE_SIMULATE, as CUDA's variables now show it.
/// Throws the `Refusal` that cuInit must return.
[[nodiscard]] Hardware visible_hardware();

}  // namespace moorage::simulated
