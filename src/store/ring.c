/* io_uring, through liburing. Its header is needed to build this, and the library is loaded at run
 * time, so a program that has Berth needs neither. */
#include "store/io.h"

#if __has_include(<liburing.h>)
#include "base/descriptor.h"
#include "base/thread.h"

#include <dlfcn.h>
#include <errno.h>
#include <liburing.h>
#include <string.h>

typedef struct pending {
    int file;
    unsigned slot;
    berth_io_request request;
} pending;

typedef struct berth_ring {
    struct io_uring ring;
    berth_descriptor descriptor;
    /* The program has closed the descriptor, or the system refuses to enter the ring or to give it
     * threads. Requests are then done one at a time, without it. */
    bool is_lost;
    pending untaken[BERTH_IO_DEPTH]; /* by the kernel, the oldest first */
    size_t untaken_count;
    void *library;
    __typeof__(io_uring_queue_init) *queue_init;
    __typeof__(io_uring_queue_exit) *queue_exit;
    __typeof__(io_uring_submit_and_wait) *submit_and_wait;
    __typeof__(io_uring_peek_batch_cqe) *peek_batch_cqe;
    struct io_uring_sqe *(*get_sqe)(struct io_uring *);
} berth_ring;

static bool resolve(void *library, const char *name, void *field)
{
    void *function = dlsym(library, name);
    memcpy(field, &function, sizeof(function));
    return function != NULL;
}

#define RESOLVE(ring, name) resolve((ring)->library, "io_uring_" #name, &(ring)->name)

berth_ring *berth_ring_open(berth_heap *heap)
{
    berth_ring *ring = berth_heap_alloc(heap, sizeof(*ring));
    if (ring == NULL) {
        return NULL;
    }
    *ring = (berth_ring){.library = dlopen("liburing.so.2", RTLD_NOW | RTLD_LOCAL)};
    berth_standard_numbers reserved = berth_standard_numbers_reserve();
    bool is_open = ring->library != NULL && RESOLVE(ring, queue_init) &&
                   RESOLVE(ring, queue_exit) && RESOLVE(ring, submit_and_wait) &&
                   RESOLVE(ring, peek_batch_cqe) && RESOLVE(ring, get_sqe) &&
                   ring->queue_init(BERTH_IO_DEPTH, &ring->ring, 0) == 0;
    berth_standard_numbers_release(reserved);
    /* Plain reads and writes came with the same kernel as this feature. */
    if (is_open && (ring->ring.features & IORING_FEAT_RW_CUR_POS) != 0) {
        ring->descriptor = berth_descriptor_of(ring->ring.ring_fd);
        return ring;
    }
    if (is_open) {
        ring->queue_exit(&ring->ring);
    }
    if (ring->library != NULL) {
        dlclose(ring->library);
    }
    berth_heap_free(heap, ring, sizeof(*ring));
    return NULL;
}

void berth_ring_close(berth_ring *ring, bool unloads, berth_heap *heap)
{
    if (!berth_descriptor_is_intact(ring->descriptor)) {
        ring->ring.ring_fd = -1; /* the number may be the program's by now */
    }
    ring->queue_exit(&ring->ring);
    if (unloads) {
        dlclose(ring->library);
    }
    berth_heap_free(heap, ring, sizeof(*ring));
}

static void drop_untaken(berth_ring *ring, size_t count)
{
    ring->untaken_count -= count;
    memmove(ring->untaken, ring->untaken + count, ring->untaken_count * sizeof(pending));
}

/* Hands the kernel the untaken requests, and waits for so many results. Returns whether it could.
 */
static bool enter(berth_ring *ring, unsigned results)
{
    int taken = !ring->is_lost && berth_descriptor_is_intact(ring->descriptor)
                    ? ring->submit_and_wait(&ring->ring, results)
                    : -EBADF;
    if (taken < 0) {
        ring->is_lost = taken != -EINTR && taken != -EAGAIN && taken != -EBUSY && taken != -ENOMEM;
        return false;
    }
    drop_untaken(ring, berth_min((size_t)taken, ring->untaken_count));
    return true;
}

/* If the kernel is short of memory now, the entry goes in with the next reap. */
void berth_ring_submit(berth_ring *ring, int file, unsigned slot, berth_io_request request)
{
    ring->untaken[ring->untaken_count++] = (pending){file, slot, request};
    if (ring->is_lost) {
        return;
    }
    struct io_uring_sqe *entry = ring->get_sqe(&ring->ring);
    io_uring_prep_rw(request.writes ? IORING_OP_WRITE : IORING_OP_READ, entry, file, request.memory,
                     (unsigned)request.bytes, request.offset);
    entry->user_data = slot;
    enter(ring, 0);
}

/* What the kernel has taken ends in the ring's memory, even if the ring is lost. */
unsigned berth_ring_reap(berth_ring *ring, int64_t *result)
{
    struct io_uring_cqe *entry = NULL;
    while (ring->peek_batch_cqe(&ring->ring, &entry, 1) == 0) {
        if (ring->is_lost && ring->untaken_count != 0) {
            pending oldest = ring->untaken[0];
            drop_untaken(ring, 1);
            *result = berth_io_perform(oldest.file, oldest.request);
            return oldest.slot;
        }
        if (!enter(ring, 1)) {
            berth_thread_nap();
        }
    }
    unsigned slot = (unsigned)entry->user_data;
    /* The kernel cancels a request for which it can start no thread. */
    ring->is_lost |= entry->res == -ECANCELED;
    *result = entry->res == -ECANCELED ? -EAGAIN : entry->res;
    io_uring_cq_advance(&ring->ring, 1);
    return slot;
}

#else

/* With no ring to be had, the others are never called. */
struct berth_ring *berth_ring_open(berth_heap *heap)
{
    (void)heap;
    return NULL;
}

void berth_ring_close(struct berth_ring *ring, bool unloads, berth_heap *heap)
{
    (void)ring, (void)unloads, (void)heap;
}

void berth_ring_submit(struct berth_ring *ring, int file, unsigned slot, berth_io_request request)
{
    (void)ring, (void)file, (void)slot, (void)request;
}

unsigned berth_ring_reap(struct berth_ring *ring, int64_t *result)
{
    (void)ring;
    *result = 0;
    return 0;
}

#endif
