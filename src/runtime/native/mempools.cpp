#include "runtime/native/mempools.hpp"

#include <map>

#include "runtime/native/answer.hpp"
#include "runtime/native/returner.hpp"
#include "runtime/native/routes.hpp"
#include "runtime/process/pools.hpp"

namespace moorage::native {
namespace {

/// The ordinary mempools that the program has created: their devices. The mutex of `Origins`
/// guards it.
std::map<CUmemoryPool, int>& created() {
  static auto* const instance = new std::map<CUmemoryPool, int>;
  return *instance;
}

/// RMM asks for hardware decompression on every GPU. The pool's pages are not made for that, so
/// only on a GPU that has no such engine can they stand in.
bool needs_special_pages(const CUmemPoolProps& properties) {
  if (properties.usage != CU_MEM_POOL_CREATE_USAGE_HW_DECOMPRESS) return properties.usage != 0;
  int algorithms = 0;
  return cuda().cuDeviceGetAttribute(&algorithms, CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK,
                                     properties.location.id) != CUDA_SUCCESS ||
         algorithms != 0;
}

bool is_ordinary(const CUmemPoolProps& properties) {
  return properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
         properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
         properties.handleTypes == CU_MEM_HANDLE_TYPE_NONE && properties.maxSize == 0 &&
         !needs_special_pages(properties);
}

/// Nothing unless it is an ordinary one.
std::optional<int> device_of(CUmemoryPool mempool, int first, int end) {
  if (const std::lock_guard lock{origins().mutex}; created().contains(mempool)) {
    return created().at(mempool);
  }
  for (int device = first; device < end; ++device) {
    CUmemoryPool usual = nullptr;
    if (cuda().cuDeviceGetDefaultMemPool(&usual, device) == CUDA_SUCCESS && usual == mempool) {
      return device;
    }
  }
  return std::nullopt;
}

/// Calls the driver, and if that succeeds, `change(Origin&)` for each origin of the mempool.
template <typename Ask, typename Change>
CUresult with_origins(CUmemoryPool mempool, Ask ask_driver, Change change) noexcept {
  return answer([&] {
    const CUresult result = ask_driver();
    const std::lock_guard lock{origins().mutex};
    for (Origin& origin : origins().all()) {
      if (result == CUDA_SUCCESS && origin.is_open() && origin.source().mempool == mempool) {
        change(origin);
      }
    }
    return result;
  });
}

std::uint64_t figure_of(const Origin& origin, CUmemPool_attribute which) {
  switch (which) {
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
      return origin.used();
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
      return origin.used_high();
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
      return origin.reserved();
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
      return origin.reserved_high();
    default:
      return 0;
  }
}

}  // namespace

CUmemoryPool ordinary_mempool(CUmemoryPool mempool, int device) {
  if (mempool == nullptr && cuda().cuDeviceGetMemPool(&mempool, device) != CUDA_SUCCESS) {
    return nullptr;
  }
  return device_of(mempool, device, device + 1) == device ? mempool : nullptr;
}

std::uint64_t release_threshold(CUmemoryPool mempool) {
  cuuint64_t bytes = 0;
  cuda().check(cuda().cuMemPoolGetAttribute(mempool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes),
               "reading a memory pool's release threshold");
  return bytes;
}

CUresult create_mempool(CUmemoryPool* mempool, const CUmemPoolProps* properties) noexcept {
  return answer([&] {
    const CUresult result = cuda().cuMemPoolCreate(mempool, properties);
    if (result == CUDA_SUCCESS && is_ordinary(*properties)) {
      const std::lock_guard lock{origins().mutex};
      created()[*mempool] = properties->location.id;
    }
    return result;
  });
}

CUresult destroy_mempool(CUmemoryPool mempool) noexcept {
  // First, because afterwards the handle may be another's. Only a created one can be destroyed.
  return answer([&] {
    std::unique_lock lock{origins().mutex};
    if (created().erase(mempool) > 0) {
      for (Origin& origin : origins().all()) {
        if (origin.source().mempool == mempool) origin.close();
      }
    }
    lock.unlock();
    const CUresult result = cuda().cuMemPoolDestroy(mempool);
    ++routes_edition;
    return result;
  });
}

CUresult get_mempool_attribute(CUmemoryPool mempool, CUmemPool_attribute which,
                               void* value) noexcept {
  return with_origins(
      mempool, [&] { return cuda().cuMemPoolGetAttribute(mempool, which, value); },
      [&](const Origin& origin) {
        if (const std::uint64_t ours = figure_of(origin, which)) {
          *static_cast<cuuint64_t*>(value) += ours;
        }
      });
}

CUresult set_mempool_attribute(CUmemoryPool mempool, CUmemPool_attribute which,
                               void* value) noexcept {
  return with_origins(
      mempool, [&] { return cuda().cuMemPoolSetAttribute(mempool, which, value); },
      [&](Origin& origin) {
        if (which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) origin.reset_used_high();
        if (which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) origin.reset_reserved_high();
        if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
          origin.set_threshold(*static_cast<const cuuint64_t*>(value));
        }
      });
}

CUresult set_mempool_access(CUmemoryPool mempool, const CUmemAccessDesc* access,
                            std::size_t count) noexcept {
  return answer([&] {
    const CUresult result = cuda().cuMemPoolSetAccess(mempool, access, count);
    const auto device =
        result == CUDA_SUCCESS ? device_of(mempool, 0, gpu::Device::count()) : std::nullopt;
    for (const CUmemAccessDesc& one : std::span{access, device ? count : 0}) {
      if (device && one.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
          one.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) {
        runtime::shared_pool(*device).allow_peer(one.location.id);
      }
    }
    return result;
  });
}

CUresult trim_mempool(CUmemoryPool mempool, std::size_t keep_bytes) noexcept {
  std::uint64_t unwanted = 0;
  std::optional<int> device;
  const CUresult result = with_origins(
      mempool, [&] { return cuda().cuMemPoolTrimTo(mempool, keep_bytes); },
      [&](Origin& origin) {
        origin.end_period();
        unwanted += origin.kept_above(keep_bytes);
        origin.keep_at_most(std::max<std::uint64_t>(keep_bytes, origin.used()));
        device = origin.source().device;
      });
  if (!device) return result;
  return answer([&] {
    return_now(*device, unwanted);
    return result;
  });
}

}  // namespace moorage::native
