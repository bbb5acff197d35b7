#include "base/lazy.h"

#include <string.h>
#include <sys/mman.h>

#define CHUNK_BYTES (64 * BERTH_KIB)

void *berth_lazy_alloc(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) {
        return NULL;
    }
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    return memory;
}

void berth_lazy_free(void *memory, size_t bytes)
{
    if (memory != NULL) {
        munmap(memory, bytes);
    }
}

void berth_lazy_give(berth_lazy_slab *slab, void *record)
{
    memcpy(record, &slab->spare, sizeof(slab->spare));
    slab->spare = record;
}

void *berth_lazy_take(berth_lazy_slab *slab)
{
    if (slab->spare == NULL) {
        void **chunk = berth_lazy_alloc(CHUNK_BYTES);
        if (chunk == NULL) {
            return NULL;
        }
        *chunk = slab->chunks;
        slab->chunks = chunk;
        size_t count = CHUNK_BYTES / slab->record_bytes;
        do {
            berth_lazy_give(slab, (char *)chunk + --count * slab->record_bytes);
        } while (count > 1);
    }
    void *record = slab->spare;
    memcpy(&slab->spare, record, sizeof(slab->spare));
    return memset(record, 0, slab->record_bytes);
}

void berth_lazy_close(berth_lazy_slab *slab)
{
    while (slab->chunks != NULL) {
        void **chunk = slab->chunks;
        slab->chunks = *chunk;
        berth_lazy_free(chunk, CHUNK_BYTES);
    }
    slab->spare = NULL;
}
