/* The copy to or from the bounce buffer faults as any access does. So a transfer may be larger than
 * the capacity, and may block for ever with no page pinned. A signal handler may call this. */
#include "preload.h"

#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#define PIECE_BYTES ((size_t)1 << 20) /* more than a datagram, and aligned for direct I/O */
#define SPARE_BUFFERS 4

static _Atomic(char *) spares[SPARE_BUFFERS];

static char *take_buffer(void)
{
    for (size_t i = 0; i < SPARE_BUFFERS; i++) {
        char *spare = atomic_exchange(&spares[i], NULL);
        if (spare != NULL) {
            return spare;
        }
    }
    void *made =
        mmap(NULL, PIECE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return made != MAP_FAILED ? made : NULL;
}

static void give_buffer(char *buffer)
{
    for (size_t i = 0; i < SPARE_BUFFERS && buffer != NULL; i++) {
        buffer = atomic_exchange(&spares[i], buffer);
    }
    if (buffer != NULL) {
        int error = errno;
        munmap(buffer, PIECE_BYTES);
        errno = error;
    }
}

bool berth_has_paged_part(const struct iovec *parts, size_t count)
{
    bool found = false;
    for (size_t i = 0; berth_link.bytes != 0 && parts != NULL && count <= IOV_MAX && i < count;
         i++) {
        found |= berth_is_paged(parts[i].iov_base);
    }
    return found;
}

typedef struct position {
    const struct iovec *part, *end;
    size_t offset;
} position;

typedef enum direction { COUNT_ONLY, TO_BUFFER, FROM_BUFFER } direction;

/* Goes on by at most `bytes`, and returns how far. */
static size_t advance(position *at, char *buffer, size_t bytes, direction way)
{
    size_t done = 0;
    while (at->part < at->end && done < bytes) {
        char *memory = (char *)at->part->iov_base + at->offset;
        size_t left = at->part->iov_len - at->offset;
        size_t step = left < bytes - done ? left : bytes - done;
        if (way != COUNT_ONLY && step != 0) {
            memcpy(way == TO_BUFFER ? buffer + done : memory,
                   way == TO_BUFFER ? memory : buffer + done, step);
        }
        done += step;
        *at = step == left ? (position){at->part + 1, at->end, 0}
                           : (position){at->part, at->end, at->offset + step};
    }
    return done;
}

ssize_t berth_bounce(const berth_transfer *transfer, const struct iovec *parts, size_t count)
{
    char *buffer = take_buffer();
    if (buffer == NULL) {
        return -1;
    }
    position at = {parts, parts + count, 0};
    size_t done = 0;
    ssize_t moved = 0;
    for (bool goes_on = true; goes_on;) {
        position first = at;
        bool overwrites = transfer->fills && !transfer->may_skip;
        size_t bytes = advance(&at, buffer, PIECE_BYTES, overwrites ? COUNT_ONLY : TO_BUFFER);
        moved = transfer->move(transfer, (struct iovec){buffer, bytes}, done);
        if (moved > 0 && transfer->fills) {
            /* With MSG_TRUNC, a socket reports more than it has stored. */
            advance(&first, buffer, (size_t)moved < bytes ? (size_t)moved : bytes, FROM_BUFFER);
        }
        done += moved > 0 ? (size_t)moved : 0;
        position next = at;
        goes_on = moved == PIECE_BYTES && !transfer->is_one_piece &&
                  advance(&next, buffer, 1, COUNT_ONLY) != 0;
    }
    give_buffer(buffer);
    return done != 0 ? (ssize_t)done : moved;
}

void berth_fail_check(void) __asm__("__chk_fail");

void berth_check_room(size_t bytes, size_t room)
{
    if (bytes > room) {
        berth_fail_check();
    }
}
