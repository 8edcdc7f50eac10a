#pragma once

// The driver's functions that queue work on device memory, or that hand it addresses to use later.
// The rows are as in entry_points.hpp. Those of CUDA 3.1 and before are left out: their addresses
// have 32 bits, which no pool's do.

// A function and its per-thread variant. `version` may be empty: pasting it on keeps cuda.h from
// renaming the symbol. `form` is a member of `Queued`.
#define MOORAGE_BOTH_VARIANTS(X, symbol, version, suffix, since, describer, form)     \
  X(symbol##version, since, (Queued<&describe::describer, NullStream::legacy>::form)) \
  X(symbol##version##suffix, std::max(since, 7000),                                   \
    (Queued<&describe::describer, NullStream::per_thread>::form))

// clang-format off
#define MOORAGE_WORK_FUNCTIONS(X) \
  MOORAGE_BOTH_VARIANTS(X, cuLaunchKernel, , _ptsz, 4000, kernel, launch) \
  MOORAGE_BOTH_VARIANTS(X, cuLaunchKernelEx, , _ptsz, 11060, configured_kernel, launch) \
  MOORAGE_BOTH_VARIANTS(X, cuLaunchCooperativeKernel, , _ptsz, 9000, cooperative_kernel, launch) \
  MOORAGE_BOTH_VARIANTS(X, cuGraphLaunch, , _ptsz, 10000, graph, launch) \
  X(cuLaunch, 2000, Queued<&describe::anything<CUfunction>>::launch) \
  X(cuLaunchGrid, 2000, (Queued<&describe::anything<CUfunction, int, int>>::launch)) \
  X(cuLaunchGridAsync, 2000, (Queued<&describe::anything<CUfunction, int, int>>::on_stream)) \
  X(cuLaunchCooperativeKernelMultiDevice, 9000, \
    (Queued<&describe::anything<CUDA_LAUNCH_PARAMS*, unsigned, unsigned>>::launch)) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy, , _ptds, 4000, copy, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyAsync, , _ptsz, 4000, copy, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyHtoD, _v2, _ptds, 3020, copy_in, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyHtoDAsync, _v2, _ptsz, 3020, copy_in, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyDtoH, _v2, _ptds, 3020, copy_out, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyDtoHAsync, _v2, _ptsz, 3020, copy_out, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyDtoD, _v2, _ptds, 3020, copy_within, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyDtoDAsync, _v2, _ptsz, 3020, copy_within, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyPeer, , _ptds, 4000, copy_to_peer, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyPeerAsync, , _ptsz, 4000, copy_to_peer, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyDtoA, _v2, _ptds, 3020, to_array<CUdeviceptr>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyHtoA, _v2, _ptds, 3020, to_array<const void*>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyHtoAAsync, _v2, _ptsz, 3020, to_array<const void*>, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyAtoD, _v2, _ptds, 3020, from_array<CUdeviceptr>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyAtoH, _v2, _ptds, 3020, from_array<void*>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyAtoHAsync, _v2, _ptsz, 3020, from_array<void*>, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyAtoA, _v2, _ptds, 3020, between_arrays, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy2D, _v2, _ptds, 3020, copy_2d, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy2DUnaligned, _v2, _ptds, 3020, copy_2d, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy2DAsync, _v2, _ptsz, 3020, copy_2d, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy3D, _v2, _ptds, 3020, copy_3d, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy3DAsync, _v2, _ptsz, 3020, copy_3d, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy3DPeer, , _ptds, 4000, copy_3d_to_peer, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy3DPeerAsync, , _ptsz, 4000, copy_3d_to_peer, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyBatchAsync, , _ptsz, 12080, first_copies, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpyBatchAsync, _v2, _ptsz, 13000, copies, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy3DBatchAsync, , _ptsz, 12080, first_copies_3d, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemcpy3DBatchAsync, _v2, _ptsz, 13000, copies_3d, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD8, _v2, _ptds, 3020, fill<std::uint8_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD16, _v2, _ptds, 3020, fill<std::uint16_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD32, _v2, _ptds, 3020, fill<std::uint32_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD8Async, , _ptsz, 3020, fill<std::uint8_t>, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD16Async, , _ptsz, 3020, fill<std::uint16_t>, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD32Async, , _ptsz, 3020, fill<std::uint32_t>, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD2D8, _v2, _ptds, 3020, fill_2d<std::uint8_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD2D16, _v2, _ptds, 3020, fill_2d<std::uint16_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD2D32, _v2, _ptds, 3020, fill_2d<std::uint32_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD2D8Async, , _ptsz, 3020, fill_2d<std::uint8_t>, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD2D16Async, , _ptsz, 3020, fill_2d<std::uint16_t>, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuMemsetD2D32Async, , _ptsz, 3020, fill_2d<std::uint32_t>, on_stream) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamWaitValue32, , _ptsz, 8000, wait<cuuint32_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamWaitValue32, _v2, _ptsz, 11070, wait<cuuint32_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamWaitValue64, , _ptsz, 9000, wait<cuuint64_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamWaitValue64, _v2, _ptsz, 11070, wait<cuuint64_t>, call) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamWriteValue32, , _ptsz, 8000, write_32, call) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamWriteValue32, _v2, _ptsz, 11070, write_32, call) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamWriteValue64, , _ptsz, 9000, write_64, call) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamWriteValue64, _v2, _ptsz, 11070, write_64, call) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamBatchMemOp, , _ptsz, 8000, waits_and_writes, call) \
  MOORAGE_BOTH_VARIANTS(X, cuStreamBatchMemOp, _v2, _ptsz, 11070, waits_and_writes, call) \
  MOORAGE_BOTH_VARIANTS(X, cuMemBatchDecompressAsync, , _ptsz, 12060, decompression, on_stream) \
  X(cuGraphInstantiate, 10000, (instantiate<CUgraphNode*, char*, size_t>)) \
  X(cuGraphInstantiate_v2, 11000, (instantiate<CUgraphNode*, char*, size_t>)) \
  X(cuGraphInstantiateWithFlags, 11040, instantiate<unsigned long long>) \
  X(cuGraphInstantiateWithParams, 12000, instantiate<CUDA_GRAPH_INSTANTIATE_PARAMS*>) \
  X(cuGraphInstantiateWithParams_ptsz, 12000, instantiate<CUDA_GRAPH_INSTANTIATE_PARAMS*>) \
  X(cuGraphExecUpdate, 10020, (update_graph<CUgraphNode*, CUgraphExecUpdateResult*>)) \
  X(cuGraphExecUpdate_v2, 12000, update_graph<CUgraphExecUpdateResultInfo*>) \
  X(cuGraphExecKernelNodeSetParams, 10010, edit_graph<const CUDA_KERNEL_NODE_PARAMS_v1*>) \
  X(cuGraphExecKernelNodeSetParams_v2, 12000, edit_graph<const CUDA_KERNEL_NODE_PARAMS_v2*>) \
  X(cuGraphExecMemcpyNodeSetParams, 10020, (edit_graph<const CUDA_MEMCPY3D*, CUcontext>)) \
  X(cuGraphExecMemsetNodeSetParams, 10020, \
    (edit_graph<const CUDA_MEMSET_NODE_PARAMS*, CUcontext>)) \
  X(cuGraphExecChildGraphNodeSetParams, 11010, edit_graph<CUgraph>) \
  X(cuGraphExecBatchMemOpNodeSetParams, 11070, edit_graph<const CUDA_BATCH_MEM_OP_NODE_PARAMS*>) \
  X(cuGraphExecNodeSetParams, 12020, edit_graph<CUgraphNodeParams*>) \
  X(cuGraphAddMemcpyNode, 10000, (add_node<size_t, const CUDA_MEMCPY3D*, CUcontext>)) \
  X(cuGraphAddMemsetNode, 10000, (add_node<size_t, const CUDA_MEMSET_NODE_PARAMS*, CUcontext>)) \
  X(cuGraphAddNode, 12020, (add_node<size_t, CUgraphNodeParams*>)) \
  X(cuGraphAddNode_v2, 12030, (add_node<const CUgraphEdgeData*, size_t, CUgraphNodeParams*>)) \
  X(cuGraphMemcpyNodeSetParams, 10000, (with_pages_still<CUgraphNode, const CUDA_MEMCPY3D*>)) \
  X(cuGraphMemsetNodeSetParams, 10000, \
    (with_pages_still<CUgraphNode, const CUDA_MEMSET_NODE_PARAMS*>)) \
  X(cuGraphNodeSetParams, 12020, (with_pages_still<CUgraphNode, CUgraphNodeParams*>)) \
  X(cuGraphExecDestroy, 10000, destroy_graph) \
  X(cuTexObjectCreate, 5000, create_texture) \
  X(cuTexRefSetAddress_v2, 3020, bind_texture) \
  X(cuTexRefSetAddress2D_v2, 3020, bind_texture_2d) \
  X(cuTexRefSetAddress2D_v3, 4010, bind_texture_2d)
// clang-format on
