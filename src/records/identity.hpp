#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "records/process.hpp"

namespace moorage::status {

/// Names the job that workers with no supervisor belong to.
inline constexpr const char* kJobVariable = "MOORAGE_JOB";
/// Set by `moorage wrap`. It names the job of the processes inside that nothing else has placed.
inline constexpr const char* kWrapVariable = "MOORAGE_WRAP";

/// $MOORAGE_JOB; else the Slurm step or the MPI job; else this process's parent, which is the
/// launcher when torchrun or multiprocessing started it.
[[nodiscard]] std::string job_name();

/// The CPUs that this process's main thread may use now, as the kernel lists them.
[[nodiscard]] std::string own_cpus();

/// The UUIDs of the devices that moorage has given this process; none if it did not place it.
[[nodiscard]] std::vector<std::string> assigned_devices();
/// Whether moorage has given the process this device.
[[nodiscard]] bool is_own_device(const Process& process, std::string_view uuid);
/// The variable that holds a figure, such as MOORAGE_POOL_LIMIT, for the device whose UUID has
/// these digits. Where GPUs differ, `moorage wrap` gives each its own. A placed worker has one set.
[[nodiscard]] std::string variable_for_device(const char* name, std::string_view digits);
/// Among how many moorage has divided each of its devices.
[[nodiscard]] std::uint64_t workers_per_gpu();

/// A record that says who this process is, from /proc and the environment as it is now.
[[nodiscard]] Process identify_self();

}  // namespace moorage::status
