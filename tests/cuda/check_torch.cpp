// Compares the shim's copies of torch's types with the headers of a CUDA build, by compiling.
#include "stand_in_runtime.h"
#include "torch_abi.hpp"

#include <ATen/record_function.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <type_traits>

namespace ours = berth_torch;
namespace caching = c10::cuda::CUDACachingAllocator;
using plugin = torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator;

// What the shim says for a type of torch's.
template <typename T> struct mirror {
    using type = T;
};
#define MIRROR(theirs, own)                                                                        \
    template <> struct mirror<theirs> {                                                            \
        using type = own;                                                                          \
    };                                                                                             \
    static_assert(sizeof(std::remove_reference_t<theirs>) == sizeof(std::remove_reference_t<own>))
MIRROR(const c10::DataPtr &, const ours::data_ptr &);
MIRROR(c10::cuda::CUDAStream, ours::stream);
MIRROR(std::shared_ptr<caching::AllocatorState>, std::shared_ptr<ours::pool_state>);
MIRROR(caching::CheckpointDelta, ours::pool_change);
MIRROR(cudaError_t, int);

template <typename T> using mirrored = typename mirror<T>::type;
template <typename R, typename... A>
mirrored<R> (*method(R (plugin::*)(A...)))(void *, mirrored<A>...);
template <typename R, typename... A>
mirrored<R> (*method(R (plugin::*)(A...) const))(const void *, A...);
template <typename F> F *hook(void (plugin::*)(std::function<F>));

#define METHOD(name, own)                                                                          \
    static_assert(std::is_same_v<decltype(method(&plugin::name)), ours::own *>)
METHOD(malloc, malloc_method);
METHOD(raw_delete, raw_delete_method);
METHOD(raw_deleter, raw_deleter_method);
METHOD(recordStream, record_stream_method);
METHOD(cacheInfo, cache_info_method);
METHOD(getMemoryFraction, get_fraction_method);
METHOD(enablePeerAccess, enable_peer_method);
METHOD(memcpyAsync, copy_method);
METHOD(getCheckpointState, get_state_method);
METHOD(setCheckpointPoolState, set_state_method);
METHOD(name, name_method);

#define HOOK(setter, own)                                                                          \
    static_assert(std::is_same_v<decltype(hook(&plugin::setter)), std::add_pointer_t<own>>)
HOOK(set_reset_fn, void());
HOOK(set_memory_fraction_fn, ours::fraction_fn);
HOOK(set_begin_allocate_to_pool, ours::begin_fn);
HOOK(set_end_allocate_to_pool_fn, ours::pool_fn);
HOOK(set_release_pool, ours::pool_fn);
static_assert(std::is_same_v<decltype(torch::cuda::CUDAPluggableAllocator::createCustomAllocator),
                             std::shared_ptr<caching::CUDAAllocator>(
                                 std::function<ours::alloc_fn>, std::function<ours::free_fn>)>);

// These are passed in registers.
static_assert(std::is_trivially_copyable_v<c10::cuda::CUDAStream>);
static_assert(std::is_trivially_copyable_v<c10::Device> &&
              sizeof(c10::Device) == sizeof(ours::device));
static_assert(sizeof(c10::SourceLocation) == sizeof(ours::source_location));

static_assert(int(c10::DeviceType::CUDA) == ours::cuda_type);
static_assert(sizeof(c10::OutOfMemoryError) == sizeof(c10::Error) &&
              2 * sizeof(c10::Error) < ours::error_bytes);
static_assert(offsetof(caching::CheckpointDelta, dataptrs_allocd) ==
              offsetof(ours::pool_change, allocated));
static_assert(sizeof(caching::AllocatorState) == sizeof(ours::pool_state) &&
              std::has_virtual_destructor_v<caching::AllocatorState>);

static_assert(sizeof(c10::IValue) == sizeof(ours::ivalue));
static_assert(sizeof(at::ObserverContext) == sizeof(ours::observer_context));
static_assert(sizeof(at::RecordFunctionCallback) == sizeof(ours::record_function_callback) &&
              std::is_trivially_copyable_v<at::RecordFunctionCallback>);
static_assert(size_t(at::RecordScope::FUNCTION) == 0 &&
              size_t(at::RecordScope::NUM_SCOPES) ==
                  sizeof(ours::record_function_callback::scopes));

#if CUDART_VERSION / 1000 == 13
#define AT(field, offset, value) static_assert(offsetof(cudaDeviceProp, field) == (offset));
STAND_IN_PROPERTIES(AT)
static_assert(offsetof(cudaDeviceProp, totalGlobalMem) == STAND_IN_TOTAL_MEMORY_AT);
static_assert(sizeof(cudaDeviceProp) >= STAND_IN_PROPERTIES_BYTES);
#endif
