/* Calls whose buffer cannot go in pieces. Its pages are pinned for the length of the call. */
#include "preload.h"

#include <errno.h>
#include <limits.h>

/* Sets errno and returns false if the capacity has no room. `*pin` is 0 if nothing is paged. */
static bool pin_parts(const struct iovec *parts, size_t count, bool writes, berth_announcement *pin)
{
    *pin = 0;
    if (!berth_has_paged_part(parts, count)) {
        return true;
    }
    berth_operand *operands = calloc(count, sizeof(*operands));
    for (size_t i = 0; operands != NULL && i < count; i++) {
        operands[i] = (berth_operand){parts[i].iov_base, parts[i].iov_len, writes};
    }
    berth_announce_options options = {sizeof(options), .flags = BERTH_ANNOUNCE_PIN};
    bool is_pinned = operands != NULL && berth_link.announce(berth_link.manager, operands, count,
                                                             &options, pin) == BERTH_OK;
    free(operands);
    errno = is_pinned ? errno : ENOMEM;
    return is_pinned;
}

static bool pin_one(const void *memory, size_t bytes, bool writes, berth_announcement *pin)
{
    struct iovec part = berth_part(memory, bytes);
    return pin_parts(&part, 1, writes, pin);
}

static ssize_t unpin(berth_announcement pin, ssize_t result)
{
    if (pin != 0) {
        int error = errno;
        berth_link.announce_end(berth_link.manager, pin);
        errno = error;
    }
    return result;
}

/* The body of a stand-in whose `memory` is read, or written. */
#define PINNED(result, bytes, writes, call)                                                        \
    berth_announcement pin = 0;                                                                    \
    return pin_one(memory, bytes, writes, &pin) ? (result)unpin(pin, berth_libc()->call) : -1

BERTH_STAND_IN(int, getentropy, void *memory, size_t bytes)
{
    PINNED(int, bytes, true, getentropy(memory, bytes));
}

BERTH_STAND_IN(ssize_t, readlink, const char *path, char *memory, size_t bytes)
{
    PINNED(ssize_t, bytes < PATH_MAX ? bytes : PATH_MAX, true, readlink(path, memory, bytes));
}

BERTH_STAND_IN(ssize_t, getxattr, const char *path, const char *name, void *memory, size_t bytes)
{
    PINNED(ssize_t, bytes, true, getxattr(path, name, memory, bytes));
}

BERTH_STAND_IN(ssize_t, fgetxattr, int file, const char *name, void *memory, size_t bytes)
{
    PINNED(ssize_t, bytes, true, fgetxattr(file, name, memory, bytes));
}

BERTH_STAND_IN(int, setxattr, const char *path, const char *name, const void *memory, size_t bytes,
               int flags)
{
    PINNED(int, bytes, false, setxattr(path, name, memory, bytes, flags));
}

BERTH_STAND_IN(int, fsetxattr, int file, const char *name, const void *memory, size_t bytes,
               int flags)
{
    PINNED(int, bytes, false, fsetxattr(file, name, memory, bytes, flags));
}

BERTH_STAND_IN(int, mq_send, mqd_t queue, const char *memory, size_t bytes, unsigned priority)
{
    PINNED(int, bytes, false, mq_send(queue, memory, bytes, priority));
}

BERTH_STAND_IN(ssize_t, mq_receive, mqd_t queue, char *memory, size_t bytes, unsigned *priority)
{
    PINNED(ssize_t, bytes, true, mq_receive(queue, memory, bytes, priority));
}

BERTH_STAND_IN(int, mq_timedsend, mqd_t queue, const char *memory, size_t bytes, unsigned priority,
               const struct timespec *until)
{
    PINNED(int, bytes, false, mq_timedsend(queue, memory, bytes, priority, until));
}

BERTH_STAND_IN(ssize_t, mq_timedreceive, mqd_t queue, char *memory, size_t bytes,
               unsigned *priority, const struct timespec *until)
{
    PINNED(ssize_t, bytes, true, mq_timedreceive(queue, memory, bytes, priority, until));
}

BERTH_STAND_IN(int, msgsnd, int queue, const void *memory, size_t bytes, int flags)
{
    PINNED(int, sizeof(long) + bytes, false, msgsnd(queue, memory, bytes, flags));
}

BERTH_STAND_IN(ssize_t, msgrcv, int queue, void *memory, size_t bytes, long type, int flags)
{
    PINNED(ssize_t, sizeof(long) + bytes, true, msgrcv(queue, memory, bytes, type, flags));
}

/* The other process's pages are beyond reach. */
BERTH_STAND_IN(ssize_t, process_vm_readv, pid_t process, const struct iovec *own, size_t count,
               const struct iovec *theirs, size_t their_count, unsigned long flags)
{
    berth_announcement pin = 0;
    return pin_parts(own, count, true, &pin)
               ? unpin(pin, berth_libc()->process_vm_readv(process, own, count, theirs, their_count,
                                                           flags))
               : -1;
}

BERTH_STAND_IN(ssize_t, process_vm_writev, pid_t process, const struct iovec *own, size_t count,
               const struct iovec *theirs, size_t their_count, unsigned long flags)
{
    berth_announcement pin = 0;
    return pin_parts(own, count, false, &pin)
               ? unpin(pin, berth_libc()->process_vm_writev(process, own, count, theirs,
                                                            their_count, flags))
               : -1;
}
