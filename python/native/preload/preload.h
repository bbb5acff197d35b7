/* The library that `berth run --swap` preloads. The kernel answers a system call on an absent page
 * with EFAULT, and a thread that has blocked SIGSEGV dies of a fault. So this library stands in for
 * the functions of libc that could meet either. Until it is attached, it passes every call on. */
#ifndef BERTH_PYTHON_PRELOAD_H
#define BERTH_PYTHON_PRELOAD_H
#include "link.h"

#include <fcntl.h>
#include <malloc.h>
#include <mqueue.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/msg.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/xattr.h>
#include <unistd.h>

#undef fread_unlocked
#undef fwrite_unlocked

/* Defines `stand_in_<name>`, which the dynamic linker knows as `name`. */
#define BERTH_STAND_IN(result, name, ...)                                                          \
    BERTH_API result stand_in_##name(__VA_ARGS__) __asm__(#name);                                  \
    result stand_in_##name(__VA_ARGS__)
/* Gives a stand-in another of libc's names. */
#define BERTH_ALSO(name, other)                                                                    \
    BERTH_API __typeof__(stand_in_##name) stand_in_##other __asm__(#other)                         \
        __attribute__((alias(#name)))

/* clang-format off */
#define BERTH_LIBC_FUNCTIONS(X)                                                                    \
    X(malloc) X(calloc) X(realloc) X(posix_memalign) X(aligned_alloc) X(memalign)                  \
    X(read) X(write) X(pread) X(pwrite) X(readv) X(writev) X(preadv) X(pwritev)                    \
    X(preadv2) X(pwritev2) X(vmsplice) X(getrandom)                                                \
    X(fputs) X(puts) X(fread) X(fwrite) X(fread_unlocked) X(fwrite_unlocked)                                        \
    X(recvfrom) X(sendto) X(recvmsg) X(sendmsg) X(recvmmsg) X(sendmmsg)                            \
    X(getentropy) X(readlink) X(getxattr) X(fgetxattr) X(setxattr) X(fsetxattr)                    \
    X(mq_send) X(mq_receive) X(mq_timedsend) X(mq_timedreceive) X(msgsnd) X(msgrcv)                \
    X(process_vm_readv) X(process_vm_writev)                                                       \
    X(sigaction) X(signal) X(sysv_signal) X(sigprocmask) X(pthread_sigmask) X(sigsuspend)          \
    X(ppoll) X(pselect) X(epoll_pwait) X(pthread_create)
/* clang-format on */

/* The functions that come after this library's: libc's, or another preloaded library's. */
typedef struct berth_libc_functions {
#define BERTH_POINTER_TO(name) __typeof__(name) *(name);
    BERTH_LIBC_FUNCTIONS(BERTH_POINTER_TO)
} berth_libc_functions;

/* link.c */

extern berth_libc_functions berth_libc_found;
extern bool berth_libc_is_found;
extern berth_preload_link berth_link; /* all zero until it is attached */

void berth_libc_find(void);
/* False also in the child of vfork(), which shares this memory but has its own signal actions. */
bool berth_is_attached_process(void);

/* Another library's constructor may call before this library's has run. */
static inline const berth_libc_functions *berth_libc(void)
{
    if (!berth_libc_is_found) {
        berth_libc_find();
    }
    return &berth_libc_found;
}

static inline bool berth_is_paged(const void *address)
{
    return (uintptr_t)address - berth_link.start < berth_link.bytes;
}

/* signals.c. A thread may inherit a mask, or be given one, that blocks SIGSEGV. */

void berth_unblock_faults(void);

/* bounce.c: a transfer goes through a buffer that is not paged, piece by piece. */

typedef struct berth_transfer berth_transfer;

/* Moves one piece as read() or write() would, after `done` bytes. */
typedef ssize_t berth_piece_fn(const berth_transfer *transfer, struct iovec piece, size_t done);

struct berth_transfer {
    berth_piece_fn *move;
    bool fills;        /* the program's memory */
    bool is_one_piece; /* since a second piece could block, where the whole call would not */
    int descriptor, flags;
    off_t offset; /* -1 for the file's own position */
    void *subject;
    bool may_skip; /* bytes that it counts, and leave the memory as it was */
};

/* False for a list that the kernel would refuse. */
bool berth_has_paged_part(const struct iovec *parts, size_t count);
/* Returns the bytes that were moved, or -1 if the first piece failed. */
ssize_t berth_bounce(const berth_transfer *transfer, const struct iovec *parts, size_t count);
/* The check that _FORTIFY_SOURCE asks for. */
void berth_check_room(size_t bytes, size_t room);

static inline struct iovec berth_part(const void *memory, size_t bytes)
{
    union {
        const void *given;
        void *wanted;
    } pointer = {memory};
    return (struct iovec){pointer.wanted, bytes};
}

#endif
