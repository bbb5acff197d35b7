/* Records for code that runs inside a signal handler, where malloc() may not be called. They come
 * straight from the kernel, zeroed, and take memory only as they are touched. */
#ifndef BERTH_BASE_LAZY_H
#define BERTH_BASE_LAZY_H
#include "base/common.h"

/* NULL if there are no addresses for it. */
void *berth_lazy_alloc(size_t bytes);
/* NULL is ignored. */
void berth_lazy_free(void *memory, size_t bytes);

#define BERTH_LAZY_ARRAY(type, count) ((type *)berth_lazy_alloc((count) * sizeof(type)))
#define BERTH_LAZY_FREE(items, count) berth_lazy_free(items, (count) * sizeof(*(items)))

/* Records of one size. Set `record_bytes`, a multiple of 8, and zero the rest. */
typedef struct berth_lazy_slab {
    size_t record_bytes;
    void **chunks, **spare; /* lists, each through its items' first words */
} berth_lazy_slab;

/* A zeroed record, or NULL. */
void *berth_lazy_take(berth_lazy_slab *slab);
void berth_lazy_give(berth_lazy_slab *slab, void *record);
void berth_lazy_close(berth_lazy_slab *slab);

#endif
