// What hwloc's static archive gets in a wheel, in place of the system's: see SelfContained.cmake.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>

#pragma GCC visibility push(hidden)

// The archive is compiled for programs, so in the Python module it can reach only our own data.
FILE* moorage_hwloc_stdout;
FILE* moorage_hwloc_stderr;
char* moorage_hwloc_program_invocation_name;

__attribute__((constructor)) static void copy_data(void) {
  moorage_hwloc_stdout = stdout;
  moorage_hwloc_stderr = stderr;
  moorage_hwloc_program_invocation_name = program_invocation_name;
}

// A system's plugins belong to its own hwloc. CPUs, PCI devices and network cards need none.
void* moorage_hwloc_dlopen(const char* path, int flags) { return NULL; }

// hwloc asks udev only for the details of disks, and does without if it cannot start.
void* moorage_hwloc_udev_new(void) { return NULL; }
void* moorage_hwloc_udev_unref(void* udev) { return NULL; }
void* moorage_hwloc_udev_device_unref(void* device) { return NULL; }
void* moorage_hwloc_udev_device_new_from_subsystem_sysname(void* udev, const char* subsystem,
                                                           const char* name) {
  return NULL;
}
const char* moorage_hwloc_udev_device_get_property_value(void* device, const char* key) {
  return NULL;
}
