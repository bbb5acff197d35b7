// The types of torch's that the shim passes and returns, as they lie in memory.
// tests/cuda/check_torch.cpp holds them to the headers of a CUDA build.
#ifndef BERTH_PYTHON_TORCH_ABI_HPP
#define BERTH_PYTHON_TORCH_ABI_HPP
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

struct CUstream_st;

namespace berth_torch
{

using card_index = int8_t;
using native_stream = CUstream_st *;
using pool_id = std::pair<unsigned long long, unsigned long long>;
using stream_filter = std::function<bool(native_stream)>;

constexpr int8_t cuda_type = 1;

struct source_location {
    const char *function, *file;
    uint32_t line;
};

constexpr size_t error_bytes = 1024; // several times the size of a c10::Error

struct device {
    int8_t type;
    card_index index;
};

struct stream {
    device where;
    int64_t id; // odd for torch's own streams, 0 for the default one, and else a foreign handle
};

struct data_ptr {
    void *data;
    void (*deleter)(void *context);
    void *context;
    device where;
};

struct pool_state {
    virtual ~pool_state() = default;
};

struct pool_change {
    std::vector<void *> freed;
    std::vector<data_ptr> allocated;
};

// A tensor's payload is its TensorImpl, and a list's its ListImpl.
struct ivalue {
    const void *payload;
    uint32_t tag;
};

constexpr size_t list_elements_offset = 16; // of a std::vector<IValue>

struct observer_context {
    virtual ~observer_context() = default;
};

struct record_function_callback {
    std::unique_ptr<observer_context> (*start)(const void *record);
    void (*end)(const void *record, observer_context *context) = nullptr;
    double sampling_probability = 1;
    bool scopes[10] = {true}; // the first is that of operators
    bool needs_inputs = true, needs_outputs = false, needs_ids = false;
};

// The plug-in's callbacks.
using alloc_fn = void *(size_t, int, native_stream);
using free_fn = void(void *, size_t, int, native_stream);
using fraction_fn = void(double, int);
using begin_fn = void(int, pool_id, stream_filter);
using pool_fn = void(int, pool_id);

// Its methods, after `this`.
using malloc_method = void *(void *, size_t, card_index, native_stream);
using raw_delete_method = void(void *, void *);
using raw_deleter_method = void (*(const void *))(void *);
using record_stream_method = void(void *, const data_ptr &, stream);
using cache_info_method = void(void *, card_index, size_t *);
using get_fraction_method = double(void *, card_index);
using enable_peer_method = void(void *, card_index, card_index);
using copy_method = int(void *, void *, int, const void *, int, size_t, native_stream, bool);
using get_state_method = std::shared_ptr<pool_state>(void *, card_index, pool_id);
using set_state_method = pool_change(void *, card_index, std::shared_ptr<pool_state>);
using name_method = std::string(void *);

} // namespace berth_torch

#endif
