/* Sends and receives. A message's address and its control data go with its first piece. */
#include "preload.h"

static ssize_t move_piece(const berth_transfer *transfer, struct iovec piece, size_t done)
{
    struct msghdr *whole = transfer->subject;
    struct msghdr message = done == 0 ? *whole : (struct msghdr){0};
    message.msg_iov = &piece;
    message.msg_iovlen = 1;
    if (!transfer->fills) {
        /* The kernel would go on reading the bounce buffer after the call. */
        return berth_libc()->sendmsg(transfer->descriptor, &message,
                                     transfer->flags & ~MSG_ZEROCOPY);
    }
    ssize_t moved = berth_libc()->recvmsg(transfer->descriptor, &message, transfer->flags);
    if (done == 0 && moved >= 0) {
        whole->msg_namelen = message.msg_namelen;
        whole->msg_controllen = message.msg_controllen;
        whole->msg_flags = message.msg_flags;
    }
    return moved;
}

static bool is_paged(const struct msghdr *message)
{
    return message != NULL && berth_has_paged_part(message->msg_iov, message->msg_iovlen);
}

BERTH_STAND_IN(ssize_t, recvmsg, int socket, struct msghdr *message, int flags)
{
    bool waits_for_all = (flags & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL;
    berth_transfer transfer = {move_piece, true, !waits_for_all, socket, flags, .subject = message};
    transfer.may_skip = (flags & MSG_TRUNC) != 0;
    return is_paged(message) ? berth_bounce(&transfer, message->msg_iov, message->msg_iovlen)
                             : berth_libc()->recvmsg(socket, message, flags);
}

BERTH_STAND_IN(ssize_t, sendmsg, int socket, const struct msghdr *message, int flags)
{
    if (!is_paged(message)) {
        return berth_libc()->sendmsg(socket, message, flags);
    }
    struct msghdr copy = *message;
    berth_transfer transfer = {move_piece, false, false, socket, flags, .subject = &copy};
    return berth_bounce(&transfer, copy.msg_iov, copy.msg_iovlen);
}

BERTH_STAND_IN(ssize_t, recvfrom, int socket, void *memory, size_t bytes, int flags,
               struct sockaddr *from, socklen_t *from_bytes)
{
    if (!berth_is_paged(memory)) {
        return berth_libc()->recvfrom(socket, memory, bytes, flags, (__SOCKADDR_ARG){from},
                                      from_bytes);
    }
    bool wants_sender = from != NULL && from_bytes != NULL;
    struct iovec part = {memory, bytes};
    struct msghdr message = {from, wants_sender ? *from_bytes : 0, &part, 1};
    ssize_t moved = stand_in_recvmsg(socket, &message, flags);
    if (moved >= 0 && wants_sender) {
        *from_bytes = message.msg_namelen;
    }
    return moved;
}

BERTH_STAND_IN(ssize_t, sendto, int socket, const void *memory, size_t bytes, int flags,
               const struct sockaddr *to, socklen_t to_bytes)
{
    struct iovec part = berth_part(memory, bytes);
    struct msghdr message = {berth_part(to, 0).iov_base, to != NULL ? to_bytes : 0, &part, 1};
    return berth_is_paged(memory) ? stand_in_sendmsg(socket, &message, flags)
                                  : berth_libc()->sendto(socket, memory, bytes, flags,
                                                         (__CONST_SOCKADDR_ARG){to}, to_bytes);
}

BERTH_STAND_IN(ssize_t, recv, int socket, void *memory, size_t bytes, int flags)
{
    return stand_in_recvfrom(socket, memory, bytes, flags, NULL, NULL);
}

BERTH_STAND_IN(ssize_t, send, int socket, const void *memory, size_t bytes, int flags)
{
    return stand_in_sendto(socket, memory, bytes, flags, NULL, 0);
}

static bool is_any_paged(const struct mmsghdr *messages, unsigned count)
{
    bool found = false;
    for (unsigned i = 0; berth_link.bytes != 0 && messages != NULL && i < count; i++) {
        found |= is_paged(&messages[i].msg_hdr);
    }
    return found;
}

BERTH_STAND_IN(int, sendmmsg, int socket, struct mmsghdr *messages, unsigned count, int flags)
{
    if (!is_any_paged(messages, count)) {
        return berth_libc()->sendmmsg(socket, messages, count, flags);
    }
    unsigned done = 0;
    ssize_t moved = 0;
    while (done < count &&
           (moved = stand_in_sendmsg(socket, &messages[done].msg_hdr, flags)) >= 0) {
        messages[done++].msg_len = (unsigned)moved;
    }
    return done != 0 ? (int)done : -1;
}

/* With a timeout, it takes the messages that are there once the first has come. */
BERTH_STAND_IN(int, recvmmsg, int socket, struct mmsghdr *messages, unsigned count, int flags,
               struct timespec *timeout)
{
    if (!is_any_paged(messages, count)) {
        return berth_libc()->recvmmsg(socket, messages, count, flags, timeout);
    }
    int later_flags = (flags & MSG_WAITFORONE) != 0 || timeout != NULL ? MSG_DONTWAIT : 0;
    flags &= ~MSG_WAITFORONE;
    unsigned done = 0;
    ssize_t moved = 0;
    while (done < count &&
           (moved = stand_in_recvmsg(socket, &messages[done].msg_hdr, flags)) >= 0) {
        messages[done++].msg_len = (unsigned)moved;
        flags |= later_flags;
    }
    return done != 0 ? (int)done : -1;
}

/* The forms that code built with _FORTIFY_SOURCE calls. */

BERTH_STAND_IN(ssize_t, __recvfrom_chk, int socket, void *memory, size_t bytes, size_t room,
               int flags, struct sockaddr *from, socklen_t *from_bytes)
{
    berth_check_room(bytes, room);
    return stand_in_recvfrom(socket, memory, bytes, flags, from, from_bytes);
}

BERTH_STAND_IN(ssize_t, __recv_chk, int socket, void *memory, size_t bytes, size_t room, int flags)
{
    return stand_in___recvfrom_chk(socket, memory, bytes, room, flags, NULL, NULL);
}
