/* NumPy's memory handler, as NEP 49 lays it out. */
#include "glue.h"

#include <string.h>
#include <sys/mman.h>

#define HUGE_PAGE ((size_t)2 << 20)
#define LEAST_LAZY_BYTES (16 * HUGE_PAGE)

static void *numpy_malloc(void *manager, size_t bytes)
{
    void *memory = NULL;
    if (berth_python_alloc(manager, bytes, NULL, &memory) != BERTH_OK) {
        berth_python_explain_refusal();
    }
    return memory;
}

/* The system clears the pages of a large array as they are touched, so a sparse one stays cheap. */
static void *numpy_calloc(void *manager, size_t count, size_t size)
{
    size_t bytes = 0;
    char *memory =
        __builtin_mul_overflow(count, size, &bytes) ? NULL : numpy_malloc(manager, bytes);
    if (memory == NULL) {
        return NULL;
    }
    berth_status status =
        bytes >= HUGE_PAGE ? berth_paging_zero(manager, memory, bytes) : BERTH_ERR_ADDRESS;
    if (status == BERTH_OK) {
        return memory;
    }
    if (status != BERTH_ERR_ADDRESS && status != BERTH_ERR_ARGUMENT) { /* it is paged, then */
        berth_free(manager, memory);
        return NULL;
    }
    size_t head = -(uintptr_t)memory % HUGE_PAGE;
    size_t lazy = bytes >= LEAST_LAZY_BYTES ? (bytes - head) / HUGE_PAGE * HUGE_PAGE : 0;
    if (lazy == 0 || madvise(memory + head, lazy, MADV_DONTNEED) != 0) {
        head = lazy = 0;
    }
    memset(memory, 0, head);
    memset(memory + head + lazy, 0, bytes - head - lazy);
    return memory;
}

static void *numpy_realloc(void *manager, void *old, size_t bytes)
{
    berth_block block = {.struct_size = sizeof(block)};
    if (old != NULL && berth_manager_get_block(manager, old, &block) != BERTH_OK) {
        return NULL;
    }
    void *memory = numpy_malloc(manager, bytes);
    if (memory != NULL && old != NULL) {
        memcpy(memory, old, bytes < block.requested_bytes ? bytes : block.requested_bytes);
        berth_free(manager, old);
    }
    return memory;
}

/* NumPy's `bytes` may differ from what it asked for. */
static void numpy_free(void *manager, void *memory, size_t bytes)
{
    (void)bytes;
    berth_free(manager, memory);
}

void *berth_python_numpy_handler(berth_manager *manager)
{
    static struct {
        char name[127];
        uint8_t version;
        void *context;
        void *(*malloc)(void *, size_t);
        void *(*calloc)(void *, size_t, size_t);
        void *(*realloc)(void *, void *, size_t);
        void (*free)(void *, void *, size_t);
    } handler = {"berth", 1, NULL, numpy_malloc, numpy_calloc, numpy_realloc, numpy_free};
    handler.context = manager;
    return &handler;
}
