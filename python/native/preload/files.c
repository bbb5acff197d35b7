/* Reads and writes of descriptors and of stdio's streams. */
#include "preload.h"

#include <string.h>
#include <sys/stat.h>

static ssize_t move_piece(const berth_transfer *transfer, struct iovec piece, size_t done)
{
    off_t offset = transfer->offset != -1 ? transfer->offset + (off_t)done : -1;
    return (transfer->fills ? berth_libc()->preadv2 : berth_libc()->pwritev2)(
        transfer->descriptor, &piece, 1, offset, transfer->flags);
}

static ssize_t bounce_write(int descriptor, const struct iovec *parts, int count, off_t offset,
                            int flags)
{
    berth_transfer transfer = {move_piece, false, false, descriptor, flags, offset};
    return berth_bounce(&transfer, parts, (size_t)count);
}

static ssize_t bounce_read(int descriptor, const struct iovec *parts, int count, off_t offset,
                           int flags)
{
    struct stat file;
    bool may_block =
        fstat(descriptor, &file) != 0 || S_ISFIFO(file.st_mode) || S_ISSOCK(file.st_mode);
    berth_transfer transfer = {move_piece, true, may_block, descriptor, flags, offset};
    return berth_bounce(&transfer, parts, (size_t)count);
}

BERTH_STAND_IN(ssize_t, read, int descriptor, void *memory, size_t bytes)
{
    struct iovec part = {memory, bytes};
    return berth_is_paged(memory) ? bounce_read(descriptor, &part, 1, -1, 0)
                                  : berth_libc()->read(descriptor, memory, bytes);
}

BERTH_STAND_IN(ssize_t, write, int descriptor, const void *memory, size_t bytes)
{
    struct iovec part = berth_part(memory, bytes);
    return berth_is_paged(memory) ? bounce_write(descriptor, &part, 1, -1, 0)
                                  : berth_libc()->write(descriptor, memory, bytes);
}

BERTH_STAND_IN(ssize_t, pread, int descriptor, void *memory, size_t bytes, off_t offset)
{
    struct iovec part = {memory, bytes};
    return berth_is_paged(memory) && offset >= 0
               ? bounce_read(descriptor, &part, 1, offset, 0)
               : berth_libc()->pread(descriptor, memory, bytes, offset);
}

BERTH_STAND_IN(ssize_t, pwrite, int descriptor, const void *memory, size_t bytes, off_t offset)
{
    struct iovec part = berth_part(memory, bytes);
    return berth_is_paged(memory) && offset >= 0
               ? bounce_write(descriptor, &part, 1, offset, 0)
               : berth_libc()->pwrite(descriptor, memory, bytes, offset);
}

BERTH_STAND_IN(ssize_t, readv, int descriptor, const struct iovec *parts, int count)
{
    return berth_has_paged_part(parts, (size_t)count)
               ? bounce_read(descriptor, parts, count, -1, 0)
               : berth_libc()->readv(descriptor, parts, count);
}

BERTH_STAND_IN(ssize_t, writev, int descriptor, const struct iovec *parts, int count)
{
    return berth_has_paged_part(parts, (size_t)count)
               ? bounce_write(descriptor, parts, count, -1, 0)
               : berth_libc()->writev(descriptor, parts, count);
}

BERTH_STAND_IN(ssize_t, preadv, int descriptor, const struct iovec *parts, int count, off_t offset)
{
    return berth_has_paged_part(parts, (size_t)count) && offset >= 0
               ? bounce_read(descriptor, parts, count, offset, 0)
               : berth_libc()->preadv(descriptor, parts, count, offset);
}

BERTH_STAND_IN(ssize_t, pwritev, int descriptor, const struct iovec *parts, int count, off_t offset)
{
    return berth_has_paged_part(parts, (size_t)count) && offset >= 0
               ? bounce_write(descriptor, parts, count, offset, 0)
               : berth_libc()->pwritev(descriptor, parts, count, offset);
}

BERTH_STAND_IN(ssize_t, preadv2, int descriptor, const struct iovec *parts, int count, off_t offset,
               int flags)
{
    return (berth_has_paged_part(parts, (size_t)count) ? bounce_read : berth_libc()->preadv2)(
        descriptor, parts, count, offset, flags);
}

BERTH_STAND_IN(ssize_t, pwritev2, int descriptor, const struct iovec *parts, int count,
               off_t offset, int flags)
{
    return (berth_has_paged_part(parts, (size_t)count) ? bounce_write : berth_libc()->pwritev2)(
        descriptor, parts, count, offset, flags);
}

/* A pipe would keep the frames themselves, which go on to hold other pages. So it gets a copy. */
BERTH_STAND_IN(ssize_t, vmsplice, int descriptor, const struct iovec *parts, size_t count,
               unsigned flags)
{
    if (!berth_has_paged_part(parts, count)) {
        return berth_libc()->vmsplice(descriptor, parts, count, flags);
    }
    bool reads = (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY;
    return (reads ? bounce_read : bounce_write)(descriptor, parts, (int)count, -1,
                                                (flags & SPLICE_F_NONBLOCK) != 0 ? RWF_NOWAIT : 0);
}

static ssize_t draw_piece(const berth_transfer *transfer, struct iovec piece, size_t done)
{
    (void)done;
    return berth_libc()->getrandom(piece.iov_base, piece.iov_len, (unsigned)transfer->flags);
}

BERTH_STAND_IN(ssize_t, getrandom, void *memory, size_t bytes, unsigned flags)
{
    berth_transfer transfer = {draw_piece, true, .flags = (int)flags};
    return berth_is_paged(memory) ? berth_bounce(&transfer, &(struct iovec){memory, bytes}, 1)
                                  : berth_libc()->getrandom(memory, bytes, flags);
}

static ssize_t stream_piece(const berth_transfer *transfer, struct iovec piece, size_t done)
{
    (void)done;
    FILE *stream = transfer->subject;
    return (ssize_t)(transfer->fills
                         ? berth_libc()->fread_unlocked(piece.iov_base, 1, piece.iov_len, stream)
                         : berth_libc()->fwrite_unlocked(piece.iov_base, 1, piece.iov_len, stream));
}

/* stdio hands a large request straight to the kernel, past the stand-ins above. */
static size_t bounce_stream(bool fills, const void *memory, size_t size, size_t count, FILE *stream)
{
    berth_transfer transfer = {stream_piece, fills, .subject = stream};
    struct iovec part = berth_part(memory, size * count);
    flockfile(stream);
    ssize_t moved = berth_bounce(&transfer, &part, 1);
    funlockfile(stream);
    return moved > 0 && size != 0 ? (size_t)moved / size : 0;
}

BERTH_STAND_IN(size_t, fread, void *memory, size_t size, size_t count, FILE *stream)
{
    return berth_is_paged(memory) ? bounce_stream(true, memory, size, count, stream)
                                  : berth_libc()->fread(memory, size, count, stream);
}

BERTH_STAND_IN(size_t, fwrite, const void *memory, size_t size, size_t count, FILE *stream)
{
    return berth_is_paged(memory) ? bounce_stream(false, memory, size, count, stream)
                                  : berth_libc()->fwrite(memory, size, count, stream);
}

BERTH_STAND_IN(size_t, fread_unlocked, void *memory, size_t size, size_t count, FILE *stream)
{
    return berth_is_paged(memory) ? bounce_stream(true, memory, size, count, stream)
                                  : berth_libc()->fread_unlocked(memory, size, count, stream);
}

BERTH_STAND_IN(size_t, fwrite_unlocked, const void *memory, size_t size, size_t count, FILE *stream)
{
    return berth_is_paged(memory) ? bounce_stream(false, memory, size, count, stream)
                                  : berth_libc()->fwrite_unlocked(memory, size, count, stream);
}

BERTH_STAND_IN(int, fputs, const char *text, FILE *stream)
{
    if (!berth_is_paged(text)) {
        return berth_libc()->fputs(text, stream);
    }
    size_t length = strlen(text);
    return bounce_stream(false, text, 1, length, stream) == length ? 1 : EOF;
}

BERTH_STAND_IN(int, puts, const char *text)
{
    if (!berth_is_paged(text)) {
        return berth_libc()->puts(text);
    }
    return stand_in_fputs(text, stdout) != EOF ? putchar('\n') : EOF;
}

/* The forms that code built with _FORTIFY_SOURCE calls. */

BERTH_STAND_IN(ssize_t, __read_chk, int descriptor, void *memory, size_t bytes, size_t room)
{
    berth_check_room(bytes, room);
    return stand_in_read(descriptor, memory, bytes);
}

BERTH_STAND_IN(ssize_t, __pread_chk, int descriptor, void *memory, size_t bytes, off_t offset,
               size_t room)
{
    berth_check_room(bytes, room);
    return stand_in_pread(descriptor, memory, bytes, offset);
}

BERTH_STAND_IN(size_t, __fread_chk, void *memory, size_t room, size_t size, size_t count,
               FILE *stream)
{
    berth_check_room(size != 0 ? count : 0, size != 0 ? room / size : 0);
    return stand_in_fread(memory, size, count, stream);
}

BERTH_ALSO(__fread_chk, __fread_unlocked_chk);
BERTH_ALSO(__pread_chk, __pread64_chk);
BERTH_ALSO(pread, pread64);
BERTH_ALSO(pwrite, pwrite64);
BERTH_ALSO(preadv, preadv64);
BERTH_ALSO(pwritev, pwritev64);
BERTH_ALSO(preadv2, preadv64v2);
BERTH_ALSO(pwritev2, pwritev64v2);
