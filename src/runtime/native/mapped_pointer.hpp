#pragma once

#include "driver/link/memory_server.hpp"
#include "memory/program/allocation.hpp"

namespace moorage::native {

/// An address in memory that the program has mapped itself, as the driver would describe it if that
/// memory had never moved. Its questions wait for a move that is under way.
class MappedPointer {
 public:
  /// Nothing if the address is in no pool's memory of that kind.
  [[nodiscard]] static std::optional<MappedPointer> at(CUdeviceptr address);

  // As the driver's functions.
  [[nodiscard]] CUresult get_range(CUdeviceptr* base, std::size_t* bytes) const;
  [[nodiscard]] CUresult get_attribute(void* value, CUpointer_attribute which) const;
  [[nodiscard]] CUresult get_attributes(unsigned count, CUpointer_attribute* which,
                                        void** values) const;
  [[nodiscard]] CUresult set_attribute(const void* value, CUpointer_attribute which) const;
  [[nodiscard]] CUresult get_access(unsigned long long* flags, const CUmemLocation* location) const;

 private:
  MappedPointer(CUdeviceptr address, program::Mapping mapping)
      : address_{address}, mapping_{std::move(mapping)} {}

  [[nodiscard]] program::HeldStill hold_still() const {
    return program::HeldStill{{mapping_.allocation}};
  }
  void pin_if_asked_for_tokens(std::span<const CUpointer_attribute> which) const;
  void correct(void* value, CUpointer_attribute which) const;

  CUdeviceptr address_;
  program::Mapping mapping_;
};

}  // namespace moorage::native
