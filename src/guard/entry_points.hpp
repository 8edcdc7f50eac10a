#pragma once

#include "guard/work_functions.hpp"

// The driver's functions that the guard stands before: X(symbol, since, behaviour).
//
// `since` is the CUDA version from which cuGetProcAddress gives this symbol for its plain name; the
// versions of one name go from old to new, each before its per-thread variant.
// Every function here takes at most fourteen words. `probe`, on the cheap calls that a CUDA runtime
// makes first, adds only a look at the result.
#define MOORAGE_GUARDED_FUNCTIONS(X)                                                            \
  X(cuGetProcAddress, 11030, get_proc_address)                                                  \
  X(cuGetProcAddress_v2, 12000, get_proc_address_v2)                                            \
  X(cuInit, 2000, init)                                                                         \
  X(cuDeviceGetCount, 2000, count_devices)                                                      \
  X(cuDeviceGet, 2000, (probe<CUdevice*, int>))                                                 \
  X(cuCtxGetCurrent, 4000, probe<CUcontext*>)                                                   \
  X(cuCtxSetCurrent, 4000, probe<CUcontext>)                                                    \
  X(cuCtxPushCurrent_v2, 4000, probe<CUcontext>)                                                \
  X(cuCtxGetDevice, 2000, probe<CUdevice*>)                                                     \
  X(cuCtxGetDevice_v2, 13000, (probe<CUdevice*, CUcontext>))                                    \
  X(cuDevicePrimaryCtxRetain, 7000, retain_primary)                                             \
  X(cuDevicePrimaryCtxRelease, 7000, release_primary)                                           \
  X(cuDevicePrimaryCtxRelease_v2, 11000, release_primary)                                       \
  X(cuDevicePrimaryCtxReset, 7000, reset_primary)                                               \
  X(cuDevicePrimaryCtxReset_v2, 11000, reset_primary)                                           \
  X(cuCtxCreate, 2000, create_context)                                                          \
  X(cuCtxCreate_v2, 3020, create_context)                                                       \
  X(cuCtxCreate_v3, 11040, create_context_v3)                                                   \
  X(cuCtxCreate_v4, 12050, create_context_v4)                                                   \
  X(cuGreenCtxCreate, 12040, create_green_context)                                              \
  X(cuCtxDestroy_v2, 4000, destroy_context)                                                     \
  X(cuGreenCtxDestroy, 12040, destroy_context)                                                  \
  X(cuCtxEnablePeerAccess, 4000, enable_peer)                                                   \
  X(cuStreamBeginCapture, 10000, begin_capture<>)                                               \
  X(cuStreamBeginCapture_ptsz, 10000, begin_capture<>)                                          \
  X(cuStreamBeginCapture_v2, 10010, begin_capture<CUstreamCaptureMode>)                         \
  X(cuStreamBeginCapture_v2_ptsz, 10010, begin_capture<CUstreamCaptureMode>)                    \
  X(cuStreamBeginCaptureToGraph, 12030, begin_capture_to_graph)                                 \
  X(cuStreamBeginCaptureToGraph_ptsz, 12030, begin_capture_to_graph)                            \
  X(cuStreamEndCapture, 10000, end_capture)                                                     \
  X(cuStreamEndCapture_ptsz, 10000, end_capture)                                                \
  X(cuStreamDestroy, 2000, destroy_stream)                                                      \
  X(cuStreamDestroy_v2, 4000, destroy_stream)                                                   \
  X(cuMemAlloc_v2, 3020, allocate)                                                              \
  X(cuMemAllocPitch_v2, 3020, allocate_pitched)                                                 \
  X(cuMemAllocAsync, 11020, allocate_in_order<NullStream::legacy>)                              \
  X(cuMemAllocAsync_ptsz, 11020, allocate_in_order<NullStream::per_thread>)                     \
  X(cuMemAllocFromPoolAsync, 11020, allocate_from_mempool<NullStream::legacy>)                  \
  X(cuMemAllocFromPoolAsync_ptsz, 11020, allocate_from_mempool<NullStream::per_thread>)         \
  X(cuMemFree_v2, 3020, free_memory)                                                            \
  X(cuMemFreeAsync, 11020, free_in_order<NullStream::legacy>)                                   \
  X(cuMemFreeAsync_ptsz, 11020, free_in_order<NullStream::per_thread>)                          \
  X(cuMemGetInfo_v2, 3020, Served<&MemoryServer::get_info>::call)                               \
  X(cuMemPoolCreate, 11020, Served<&MemoryServer::create_mempool>::call)                        \
  X(cuMemPoolDestroy, 11020, Served<&MemoryServer::destroy_mempool>::call)                      \
  X(cuMemPoolGetAttribute, 11020, Served<&MemoryServer::get_mempool_attribute>::call)           \
  X(cuMemPoolSetAttribute, 11020, Served<&MemoryServer::set_mempool_attribute>::call)           \
  X(cuMemPoolSetAccess, 11020, set_mempool_access)                                              \
  X(cuMemPoolTrimTo, 11020, Served<&MemoryServer::trim_mempool>::call)                          \
  X(cuDeviceSetMemPool, 11020, (change_routes<CUdevice, CUmemoryPool>))                         \
  X(cuMemSetMemPool, 13000, (change_routes<CUmemLocation*, CUmemAllocationType, CUmemoryPool>)) \
  X(cuMemGetAddressRange_v2, 3020, Served<&MemoryServer::get_range>::call)                      \
  X(cuPointerGetAttribute, 4000, Served<&MemoryServer::get_attribute>::call)                    \
  X(cuPointerGetAttributes, 7000, Served<&MemoryServer::get_attributes>::call)                  \
  X(cuPointerSetAttribute, 6000, Served<&MemoryServer::set_attribute>::call)                    \
  X(cuMemGetAccess, 10020, Served<&MemoryServer::get_access>::call)                             \
  X(cuMemGetHandleForAddressRange, 11070, Served<&MemoryServer::export_to_device>::call)        \
  X(cuIpcGetMemHandle, 4010, Served<&MemoryServer::get_handle>::call)                           \
  X(cuIpcCloseMemHandle, 4010, Served<&MemoryServer::close_handle>::call)                       \
  X(cuIpcOpenMemHandle, 4010, open_handle)                                                      \
  X(cuIpcOpenMemHandle_v2, 11000, open_handle)                                                  \
  X(cuGraphUpload, 11010, (load_graph<CUgraphExec, CUstream>))                                  \
  X(cuGraphUpload_ptsz, 11010, (load_graph<CUgraphExec, CUstream>))                             \
  X(cuCtxSetLimit, 3010, (needs_memory<CUlimit, size_t>))                                       \
  X(cuStreamCreate, 2000, (needs_memory<CUstream*, unsigned>))                                  \
  X(cuStreamCreateWithPriority, 5050, (needs_memory<CUstream*, unsigned, int>))                 \
  X(cuKernelGetFunction, 12000, (needs_memory<CUfunction*, CUkernel>))                          \
  X(cuLibraryGetModule, 12000, (needs_memory<CUmodule*, CUlibrary>))                            \
  X(cuModuleGetFunction, 2000, (needs_memory<CUfunction*, CUmodule, const char*>))              \
  X(cuMipmappedArrayCreate, 5000,                                                               \
    (needs_memory<CUmipmappedArray*, const CUDA_ARRAY3D_DESCRIPTOR*, unsigned>))                \
  X(cuMemCreate, 10020, create_pages)                                                           \
  X(cuMemRetainAllocationHandle, 11000, retain_pages)                                           \
  X(cuMemRelease, 10020, release_pages)                                                         \
  X(cuMemMap, 10020, map_pages)                                                                 \
  X(cuMemUnmap, 10020, unmap_pages)                                                             \
  X(cuArrayCreate_v2, 3020, (needs_memory<CUarray*, const CUDA_ARRAY_DESCRIPTOR*>))             \
  X(cuArray3DCreate_v2, 3020, (needs_memory<CUarray*, const CUDA_ARRAY3D_DESCRIPTOR*>))         \
  X(cuModuleLoad, 2000, (needs_memory<CUmodule*, const char*>))                                 \
  X(cuModuleLoadData, 2000, (needs_memory<CUmodule*, const void*>))                             \
  X(cuModuleLoadFatBinary, 2000, (needs_memory<CUmodule*, const void*>))                        \
  X(cuModuleLoadDataEx, 2010,                                                                   \
    (needs_memory<CUmodule*, const void*, unsigned, CUjit_option*, void**>))                    \
  MOORAGE_WORK_FUNCTIONS(X)

namespace moorage::guard {

[[nodiscard]] bool is_guarded(const char* symbol) noexcept;
/// Whether its name is that of a function that queues work, and it is newer than the table.
[[nodiscard]] bool is_unknown_work(const char* symbol) noexcept;

/// The function to call in place of `real`, the driver's `symbol`. It is `real` itself if that is
/// null or not guarded. The program is taken to have found the function.
[[nodiscard]] void* guarded(const char* symbol, void* real) noexcept;

}  // namespace moorage::guard
