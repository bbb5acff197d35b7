/* A program fills a large block of its heap faster than a disk takes pages. So under a limit on the
 * process, pages give way before the block is made. */
#include "preload.h"

#include <errno.h>

#define LEAST_COUNTED ((size_t)64 << 10)
#define LARGE_BYTES ((size_t)4 << 20) /* in one block, or in several */

static __attribute__((noinline)) void give_way(size_t bytes)
{
    static size_t counted;
    if (bytes < LARGE_BYTES &&
        __atomic_add_fetch(&counted, bytes, __ATOMIC_RELAXED) < LARGE_BYTES) {
        return;
    }
    int error = errno;
    bytes += __atomic_exchange_n(&counted, 0, __ATOMIC_RELAXED);
    berth_link.give_way(berth_link.manager, bytes); /* or the next paged block says why not */
    errno = error;
}

static const berth_libc_functions *after_making_room(size_t bytes)
{
    if (bytes >= LEAST_COUNTED && berth_link.bytes != 0) {
        give_way(bytes);
    }
    return berth_libc();
}

BERTH_STAND_IN(void *, malloc, size_t bytes)
{
    return after_making_room(bytes)->malloc(bytes);
}

/* Before glibc 2.34, dlsym() asks for a record while the functions are being found, and does
 * without if it gets none. */
BERTH_STAND_IN(void *, calloc, size_t count, size_t size)
{
    const berth_libc_functions *libc = after_making_room(count * size);
    return libc->calloc != NULL ? libc->calloc(count, size) : NULL;
}

BERTH_STAND_IN(void *, realloc, void *old, size_t bytes)
{
    size_t had = bytes >= LEAST_COUNTED ? malloc_usable_size(old) : bytes;
    return after_making_room(bytes > had ? bytes - had : 0)->realloc(old, bytes);
}

BERTH_STAND_IN(int, posix_memalign, void **out, size_t alignment, size_t bytes)
{
    return after_making_room(bytes)->posix_memalign(out, alignment, bytes);
}

BERTH_STAND_IN(void *, aligned_alloc, size_t alignment, size_t bytes)
{
    return after_making_room(bytes)->aligned_alloc(alignment, bytes);
}

BERTH_STAND_IN(void *, memalign, size_t alignment, size_t bytes)
{
    return after_making_room(bytes)->memalign(alignment, bytes);
}
