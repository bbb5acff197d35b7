/* The allocator that ONNX Runtime's sessions share. */
#include "adapters/onnxruntime_abi.h"
#include "base/common.h"

#include <berth/device.h>

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* Quantized kernels read past a block on arm64, where the runtime's own allocator adds this. */
#ifdef __aarch64__
#define OVERRUN_BYTES 30
#else
#define OVERRUN_BYTES 0
#endif

struct berth_onnxruntime {
    berth_ort_allocator table; /* the runtime passes its address back */
    berth_ort_calls ort;
    berth_manager *manager;
    struct OrtEnv *env;
    void *info;
    void (*throw_bad_alloc)(void);
};

/* The runtime does not test an allocator's result, since its own allocators throw std::bad_alloc.
 * This finds the function that throws that, in the C++ library which the runtime has loaded. */
static berth_status find_thrower(berth_onnxruntime *adapter)
{
    void *library = dlopen("libstdc++.so.6", RTLD_NOW | RTLD_NOLOAD);
    void *symbol = dlsym(library != NULL ? library : RTLD_DEFAULT, "_ZSt17__throw_bad_allocv");
    if (library != NULL) {
        dlclose(library);
    }
    memcpy(&adapter->throw_bad_alloc, &symbol, sizeof(symbol));
    return symbol != NULL ? BERTH_OK
                          : BERTH_FAIL(BERTH_ERR_UNSUPPORTED,
                                       "this ONNX Runtime does not use a shared C++ library");
}

static void *allocate(berth_ort_allocator *self, size_t bytes)
{
    berth_onnxruntime *adapter = (berth_onnxruntime *)self;
    void *block = NULL;
    uint64_t padded = berth_max(bytes, bytes + OVERRUN_BYTES);
    if (berth_alloc(adapter->manager, padded, NULL, &block) != BERTH_OK) {
        adapter->throw_bad_alloc();
    }
    return block;
}

static void give_back(berth_ort_allocator *self, void *block)
{
    berth_free(((berth_onnxruntime *)self)->manager, block);
}

static const void *describe(const berth_ort_allocator *self)
{
    return ((const berth_onnxruntime *)self)->info;
}

static berth_status outcome(const berth_ort_calls *ort, void *status)
{
    if (status == NULL) {
        return BERTH_OK;
    }
    berth_fail(BERTH_ERR_DEVICE, "ONNX Runtime: %s", ort->GetErrorMessage(status));
    ort->ReleaseStatus(status);
    return BERTH_ERR_DEVICE;
}

berth_status berth_onnxruntime_register(berth_manager *manager, const struct OrtApi *api,
                                        struct OrtEnv *env, berth_onnxruntime **out)
{
    BERTH_REQUIRE(manager);
    BERTH_REQUIRE(api);
    BERTH_REQUIRE(env);
    BERTH_REQUIRE(out);
    const char *device = berth_device_get_table(berth_manager_get_device(manager))->name;
    if (strcmp(device, "host") != 0) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "ONNX Runtime takes a manager on the host, not on %s",
                          device);
    }
    berth_onnxruntime *adapter = calloc(1, sizeof(*adapter));
    if (adapter == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    *adapter = (berth_onnxruntime){
        {BERTH_ORT_VERSION, allocate, give_back, describe}, .manager = manager, .env = env};
    berth_ort_calls *ort = &adapter->ort;
#define TAKE(name, place)                                                                          \
    memcpy(&ort->name, (const char *)api + (place) * sizeof(ort->name), sizeof(ort->name));
    BERTH_ORT_ENTRIES(TAKE)
    berth_status status = find_thrower(adapter);
    status =
        status == BERTH_OK ? outcome(ort, ort->CreateCpuMemoryInfo(0, 0, &adapter->info)) : status;
    status =
        status == BERTH_OK ? outcome(ort, ort->RegisterAllocator(env, &adapter->table)) : status;
    if (status != BERTH_OK) {
        ort->ReleaseMemoryInfo(adapter->info);
        free(adapter);
        return status;
    }
    *out = adapter;
    return BERTH_OK;
}

berth_status berth_onnxruntime_configure(const berth_onnxruntime *adapter,
                                         struct OrtSessionOptions *options)
{
    BERTH_REQUIRE(adapter);
    BERTH_REQUIRE(options);
    const berth_ort_calls *ort = &adapter->ort;
    BERTH_TRY(outcome(ort, ort->AddSessionConfigEntry(options, "session.use_env_allocators", "1")));
    return outcome(ort, ort->DisableMemPattern(options));
}

berth_status berth_onnxruntime_unregister(berth_onnxruntime *adapter)
{
    if (adapter == NULL) {
        return BERTH_OK;
    }
    BERTH_TRY(
        outcome(&adapter->ort, adapter->ort.UnregisterAllocator(adapter->env, adapter->info)));
    adapter->ort.ReleaseMemoryInfo(adapter->info);
    free(adapter);
    return BERTH_OK;
}
