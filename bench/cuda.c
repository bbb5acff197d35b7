/* The measurements of `make gpu-check`, on the first card. Each prints rows of a Markdown table.
 *
 *   bench_cuda conform
 *   bench_cuda mapping
 *   bench_cuda berth|cuMemAlloc|cuMemAllocAsync TRACE */
#include "cuda_peers.h"
#include "device/cuda/driver.h"
#include "workload.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAPPED_PAGES 256
#define WARM_NS 1000000000

static berth_cuda_driver cu;
static struct {
    BERTH_CUDA_PEER_FUNCTIONS(BERTH_CUDA_FIELD)
} peers;
static CUdevice card;

#define CU(table, name, ...) must(berth_cuda_status(&cu, (table).name(__VA_ARGS__), #name))

static void resolve(void *library, const char *symbol, void *field)
{
    void *function = dlsym(library, symbol);
    if (function == NULL) {
        must(berth_fail(BERTH_ERR_NO_DEVICE, "the driver lacks %s", symbol));
    }
    memcpy(field, &function, sizeof(function));
}

static void enter_context(void)
{
    must(berth_cuda_driver_load(&cu));
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define RESOLVE(name, symbol, parameters) resolve(library, #symbol, &peers.name);
    BERTH_CUDA_PEER_FUNCTIONS(RESOLVE)
    CUcontext context = NULL;
    CU(cu, cuDeviceGet, &card, 0);
    CU(cu, cuDevicePrimaryCtxRetain, &context, card);
    CU(cu, cuCtxPushCurrent, context);
}

static void print_verdict(void *user, const char *check, berth_verdict verdict, const char *detail)
{
    static const char *const words[] = {"passed", "FAILED: ", "skipped: "};
    printf("| %s | %s | %s%s |\n", (const char *)user, check, words[verdict], detail);
}

static void conform(void)
{
    berth_device *device = NULL;
    must(berth_device_open("cuda", &device));
    char name[128];
    snprintf(name, sizeof(name), "%s", berth_device_get_table(device)->name);
    must(berth_device_conform(device, print_verdict, name));
    berth_device_destroy(device);
}

#define TIME_EACH_PAGE(name, ...)                                                                  \
    do {                                                                                           \
        double us[MAPPED_PAGES];                                                                   \
        for (size_t i = 0; i < MAPPED_PAGES; i++) {                                                \
            uint64_t start = now_ns();                                                             \
            CU(cu, name, __VA_ARGS__);                                                             \
            us[i] = (double)(now_ns() - start) / 1000;                                             \
        }                                                                                          \
        printf("| %s | %s | %.1f | %.1f |\n", #name, BERTH_SIZE(page),                             \
               quantile(us, MAPPED_PAGES, 0.5), quantile(us, MAPPED_PAGES, 0.99));                 \
    } while (0)

static void time_mapping(void)
{
    CUmemAllocationProp properties = {.type = BERTH_CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location = {BERTH_CU_MEM_LOCATION_TYPE_DEVICE, card}};
    CUmemAccessDesc access = {properties.location, BERTH_CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handles[MAPPED_PAGES];
    CUdeviceptr addresses[MAPPED_PAGES];
    size_t page = 0;
    CU(cu, cuMemGetAllocationGranularity, &page, &properties,
       BERTH_CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    TIME_EACH_PAGE(cuMemAddressReserve, &addresses[i], page, 0, 0, 0);
    TIME_EACH_PAGE(cuMemCreate, &handles[i], page, &properties, 0);
    TIME_EACH_PAGE(cuMemMap, addresses[i], page, 0, handles[i], 0);
    TIME_EACH_PAGE(cuMemSetAccess, addresses[i], page, &access, 1);
    TIME_EACH_PAGE(cuMemUnmap, addresses[i], page);
    TIME_EACH_PAGE(cuMemRelease, handles[i]);
    TIME_EACH_PAGE(cuMemAddressFree, addresses[i], page);
}

typedef struct contender {
    berth_manager *manager; /* Berth, or else */
    bool stream_ordered;    /* cuMemAllocAsync, or else cuMemAlloc */
    berth_stream *stream;
    CUstream native;
    CUdeviceptr *slots;
} contender;

static void make_call(const contender *who, const call *next)
{
    CUdeviceptr *slot = &who->slots[next->slot];
    if (who->manager != NULL && next->bytes != 0) {
        void *address = NULL;
        must(berth_alloc(who->manager, next->bytes, who->stream, &address));
        *slot = berth_address(address);
    } else if (who->manager != NULL) {
        must(berth_free(who->manager, berth_pointer(*slot)));
    } else if (who->stream_ordered && next->bytes != 0) {
        CU(peers, cuMemAllocAsync, slot, next->bytes, who->native);
    } else if (who->stream_ordered) {
        CU(peers, cuMemFreeAsync, *slot, who->native);
    } else if (next->bytes != 0) {
        CU(cu, cuMemAlloc, slot, next->bytes);
    } else {
        CU(cu, cuMemFree, *slot);
    }
    if (who->manager != NULL && next->ends_step) {
        must(berth_step(who->manager));
    }
}

static uint64_t free_bytes(void)
{
    size_t available = 0;
    size_t total = 0;
    CU(peers, cuMemGetInfo, &available, &total);
    return available;
}

static bool prepare(contender *who, const char *name)
{
    CU(cu, cuStreamCreate, &who->native, BERTH_CU_STREAM_NON_BLOCKING);
    if (strcmp(name, "berth") == 0) {
        berth_manager_options options = {.struct_size = sizeof(options), .device_name = "cuda"};
        must(berth_manager_create(&options, &who->manager));
        must(berth_stream_wrap(who->manager, who->native, 0, &who->stream));
    } else if (strcmp(name, "cuMemAllocAsync") == 0) {
        int supported = 0;
        CU(cu, cuDeviceGetAttribute, &supported, BERTH_CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
           card);
        if (!supported) {
            return false;
        }
        /* By default the pool gives its memory back at every synchronisation. */
        CUmemoryPool pool = NULL;
        uint64_t keep_all = UINT64_MAX;
        CU(peers, cuDeviceGetDefaultMemPool, &pool, card);
        CU(peers, cuMemPoolSetAttribute, pool, BERTH_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all);
        who->stream_ordered = true;
    }
    return true;
}

/* Held bytes are the fall in the card's free memory, so all three are measured alike. */
static void time_calls(const char *name, const char *path)
{
    workload load = workload_load(path);
    contender who = {.slots = must_allocate(load.slots, sizeof(CUdeviceptr))};
    bool possible = prepare(&who, name);
    uint64_t before = free_bytes();
    if (!possible || load.peak_bytes + load.peak_bytes / 4 > before) {
        printf("| %s | %s | skipped: the card %s | | |\n", load.name, name,
               possible ? "is too small" : "has no memory pools");
        load.count = 0;
    }
    uint64_t least = before;
    uint64_t cold_ns = 0;
    for (size_t i = 0; i < load.count; i++) {
        uint64_t start = now_ns();
        make_call(&who, &load.calls[i]);
        cold_ns += now_ns() - start;
        least = load.calls[i].bytes != 0 ? berth_min(least, free_bytes()) : least;
    }
    uint64_t calls = 0;
    uint64_t start = now_ns();
    while (load.count != 0 && (calls == 0 || now_ns() - start < WARM_NS)) {
        for (size_t i = 0; i < load.count; i++, calls++) {
            make_call(&who, &load.calls[i]);
        }
        CU(peers, cuStreamSynchronize, who.native);
    }
    if (calls != 0) {
        printf("| %s | %s | %.0f | %.1f | %s (%.3f) |\n", load.name, name,
               (double)cold_ns / (double)load.count, (double)(now_ns() - start) / (double)calls,
               BERTH_SIZE(before - least), (double)(before - least) / (double)load.peak_bytes);
    }
    berth_manager_destroy(who.manager);
    free(who.slots);
    free(load.calls);
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "conform") == 0) {
        conform();
    } else if (argc == 2 && strcmp(argv[1], "mapping") == 0) {
        enter_context();
        time_mapping();
    } else if (argc == 3) {
        enter_context();
        time_calls(argv[1], argv[2]);
    } else {
        fputs("usage: bench_cuda conform | mapping | (berth|cuMemAlloc|cuMemAllocAsync TRACE)\n",
              stderr);
        return 2;
    }
    return 0;
}
