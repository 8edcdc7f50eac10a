#pragma once

#include "guard/behaviours.hpp"
#include "guard/descriptions.hpp"
#include "guard/graphs.hpp"
#include "guard/work_feed.hpp"

// The behaviours of the driver's functions that queue work, or that keep an address for later work.

namespace moorage::guard {

/// The behaviours of the functions whose arguments `Describer` takes.
template <auto Describer, NullStream Null = NullStream::legacy>
class Queued;

template <typename... Arguments, void (*Describer)(Description&, Arguments...), NullStream Null>
class Queued<Describer, Null> {
 public:
  /// A launch takes memory for the kernel's code and its threads' local arrays.
  /// It is inlined because each frame copies the arguments, and cuLaunchKernel has eleven.
  [[gnu::always_inline]] static CUresult launch(Real<Arguments...> real, Arguments... arguments) {
    return queue<Retry::if_needed>(real, arguments...);
  }

  static CUresult call(Real<Arguments...> real, Arguments... arguments) {
    return queue<Retry::never>(real, arguments...);
  }

  /// For a function that takes a stream after them.
  static CUresult on_stream(Real<Arguments..., CUstream> real, Arguments... arguments,
                            CUstream stream) {
    return queue<Retry::never, CUstream>(real, arguments..., stream);
  }

 private:
  /// While nobody wants to see it, a launch gains one store that is a fence, and a few loads.
  template <Retry Wanted, typename... Stream>
  [[gnu::always_inline]] static CUresult queue(
      std::type_identity_t<Real<Arguments..., Stream...>> real, Arguments... arguments,
      std::type_identity_t<Stream>... stream) {
    if (is_pools_call()) [[unlikely]] {
      return pass_on(real, arguments..., stream...);
    }
    Retry retry = Wanted;
    constexpr bool kIsLaunch = Wanted == Retry::if_needed;  // Which has no `spans` or `sources`.
    CallCount* const count = own_calls;
    if (count != nullptr && (kIsLaunch || server_to_ask() == nullptr)) [[likely]] {
      count->begin_unwatched();
      const Watch watch = work_watch;
      if (watch == Watch::nothing ||
          (kIsLaunch && watch == Watch::addresses && !is_any_capture_open)) [[likely]] {
        const CUresult result = pass_on(real, arguments..., stream...);
        count->end_unwatched();
        if (result == CUDA_SUCCESS) [[likely]] {
          return result;
        }
        if (!kIsLaunch || result != CUDA_ERROR_OUT_OF_MEMORY) return note_result(result);
        retry = Retry::now;
      } else {
        count->withdraw();
      }
    }
    return describe_and_queue<Stream...>(retry, real, arguments..., stream...);
  }

  template <typename... Stream>
  [[gnu::noinline]] static CUresult describe_and_queue(
      Retry retry, std::type_identity_t<Real<Arguments..., Stream...>> real, Arguments... arguments,
      std::type_identity_t<Stream>... stream) {
    Description it;
    try {
      Describer(it, arguments...);
    } catch (const std::bad_alloc&) {
      it.work.kind = Work::Kind::unknown;
    }
    ((it.work.stream = stream), ...);
    it.work.stream = meant_by<Null>(it.work.stream);
    if (!it.work.spans.empty()) {
      const CUresult refusal = ask<&MemoryServer::check_transfer>(server_to_ask(), &it.work);
      if (refusal != kNotServed) return refusal;
    }
    const auto call = [&] { return real(arguments..., stream...); };
    return show_and_queue(it.work, DriverCall::to(call), retry);
  }
};

template <NullStream Null>
CUresult launch_graph(Real<CUgraphExec, CUstream> real, CUgraphExec executable, CUstream stream) {
  const std::pair call{real, stream};
  const auto queue = [](const void* closure, CUgraphExec any) {
    const auto [function, on] = *static_cast<decltype(&call)>(closure);
    return Queued<&describe::graph, Null>::launch(function, any, on);
  };
  return offer_graph_launch(executable, meant_by<Null>(stream), queue, &call);
}

template <typename... Arguments>
CUresult create_array(Real<Arguments...> real, Arguments... arguments) {
  note_array();
  return needs_memory(real, arguments...);
}

// An address is reported before the driver has it, so no work can use it unknown to the pool.

inline CUresult create_texture(Real<CUtexObject*, const CUDA_RESOURCE_DESC*,
                                    const CUDA_TEXTURE_DESC*, const CUDA_RESOURCE_VIEW_DESC*>
                                   real,
                               CUtexObject* texture, const CUDA_RESOURCE_DESC* resource,
                               const CUDA_TEXTURE_DESC* sampling,
                               const CUDA_RESOURCE_VIEW_DESC* view) {
  if (resource != nullptr && resource->resType == CU_RESOURCE_TYPE_LINEAR) {
    feed_kept(resource->res.linear.devPtr);
  } else if (resource != nullptr && resource->resType == CU_RESOURCE_TYPE_PITCH2D) {
    feed_kept(resource->res.pitch2D.devPtr);
  }
  return look_up(real, texture, resource, sampling, view);
}

inline CUresult bind_texture(Real<size_t*, CUtexref, CUdeviceptr, size_t> real, size_t* offset,
                             CUtexref texture, CUdeviceptr address, size_t bytes) {
  feed_kept(address);
  return look_up(real, offset, texture, address, bytes);
}

inline CUresult bind_texture_2d(
    Real<CUtexref, const CUDA_ARRAY_DESCRIPTOR*, CUdeviceptr, size_t> real, CUtexref texture,
    const CUDA_ARRAY_DESCRIPTOR* shape, CUdeviceptr address, size_t pitch) {
  feed_kept(address);
  return look_up(real, texture, shape, address, pitch);
}

}  // namespace moorage::guard
