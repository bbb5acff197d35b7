/* The threads that serve the queue. */
#include "base/thread.h"
#include "device/host/faults.h"
#include "store/queue.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#define TRIES 3 /* of a device call whose failure no one could act on */

#define DEVICE_CALL(worker, entry, ...)                                                            \
    ((worker)->queue->device->table.entry((worker)->queue->device->context, __VA_ARGS__))

/* A piece on its way, through its slot's staging buffer or straight to or from its address. */
typedef struct transfer {
    berth_io_job *job; /* NULL if the slot is free */
    berth_file_piece *piece;
    uint64_t address, done;
    bool is_straight, is_buffered;
} transfer;

/* The state of a worker's thread. Jobs overlap, so that short ones keep the disk busy too. */
typedef struct progress {
    berth_io_worker *worker;
    bool may_go_straight;
    berth_io_job *current; /* whose pieces are being started */
    size_t next_piece;
    transfer transfers[BERTH_IO_DEPTH];
    unsigned in_flight;
} progress;

static void note_outcome(const progress *t, berth_io_job *job, berth_status status)
{
    if (status != BERTH_OK) {
        berth_io_queue_fail(t->worker->queue, job, status);
    }
}

static uint8_t *staging_of(const berth_io_worker *worker, unsigned slot)
{
    return worker->staging + slot * worker->queue->piece_bytes;
}

/* The bytes of the piece's first sector that come before the piece. */
static uint64_t lead_of(const berth_file_piece *piece)
{
    return piece->offset % BERTH_SECTOR;
}

static uint64_t padded(const berth_file_piece *piece)
{
    return berth_round_up(lead_of(piece) + piece->bytes, BERTH_SECTOR);
}

static bool is_in_reach(const berth_io_worker *worker, const berth_io_job *job)
{
    return job->is_on_host || berth_device_can(worker->queue->device, BERTH_DEVICE_HOST_ACCESS);
}

static uint8_t *memory_of(const progress *t, unsigned slot)
{
    const transfer *f = &t->transfers[slot];
    return f->is_straight ? berth_pointer(f->address) : staging_of(t->worker, slot);
}

/* Any thread may call it. */
static berth_status drain(const berth_io_worker *worker)
{
    berth_status status = BERTH_OK;
    for (int tries = 0; worker->has_stream && tries < TRIES && (tries == 0 || status != BERTH_OK);
         tries++) {
        status = DEVICE_CALL(worker, fence_record, worker->fence, worker->stream);
        status = status == BERTH_OK ? DEVICE_CALL(worker, fence_sync, worker->fence) : status;
    }
    return status;
}

/* Between host memory and the job's memory, in the worker's direction. It is done on return. */
static berth_status copy_for(berth_io_worker *worker, const berth_io_job *job, void *to,
                             const void *from, uint64_t bytes)
{
    if (is_in_reach(worker, job)) {
        memcpy(to, from, bytes);
        return BERTH_OK;
    }
    BERTH_TRY(DEVICE_CALL(worker, copy, worker->stream,
                          worker->writes ? BERTH_COPY_TO_HOST : BERTH_COPY_TO_DEVICE, to, from,
                          bytes));
    berth_status status = drain(worker);
    if (status != BERTH_OK) {
        worker->has_unsynced_copy = true;
        atomic_store(&job->copy->unsynced, worker);
        atomic_fetch_add(&job->copy->unsynced_copies, 1);
    }
    return status;
}

/* Copies a piece to or from its staging buffer. */
static berth_status stage(const progress *t, unsigned slot)
{
    const transfer *f = &t->transfers[slot];
    void *far = berth_pointer(f->address);
    void *near = staging_of(t->worker, slot) + lead_of(f->piece);
    return f->is_straight      ? BERTH_OK
           : t->worker->writes ? copy_for(t->worker, f->job, near, far, f->piece->bytes)
                               : copy_for(t->worker, f->job, far, near, f->piece->bytes);
}

static const char *activity_of(const berth_io_job *job)
{
    return job->copy->is_users ? "reading a buffer's file"
           : job->writes       ? "writing the swap file"
                               : "reading the swap file";
}

static berth_status fail_io(const berth_io_job *job, int error)
{
    return berth_fail_errno(BERTH_ERR_IO, error, activity_of(job));
}

static berth_status submit(progress *t, unsigned slot)
{
    berth_io_queue *queue = t->worker->queue;
    const transfer *f = &t->transfers[slot];
    berth_io_request request = {t->worker->writes, memory_of(t, slot) + f->done,
                                padded(f->piece) - f->done,
                                f->piece->offset - lead_of(f->piece) + f->done};
    int error =
        queue->tamper.function != NULL ? queue->tamper.function(queue->tamper.user, &request) : 0;
    if (error != 0) {
        return fail_io(f->job, error);
    }
    berth_io_submit(&t->worker->io, f->job->copy->file->descriptor.number, slot, request);
    t->in_flight++;
    return BERTH_OK;
}

static berth_status start_piece(progress *t, unsigned slot)
{
    berth_file_piece *piece = t->transfers[slot].piece;
    BERTH_TRY(t->worker->has_unsynced_copy ? drain(t->worker) : BERTH_OK);
    t->worker->has_unsynced_copy = false;
    if (t->worker->writes) {
        BERTH_TRY(stage(t, slot));
        memset(memory_of(t, slot) + piece->bytes, 0, padded(piece) - piece->bytes);
    }
    BERTH_TRY(submit(t, slot));
    if (t->worker->writes) {
        piece->checksum = berth_checksum(memory_of(t, slot), padded(piece));
    }
    return BERTH_OK;
}

/* A user's file has no checksum, so its size and its time stand for its bytes. */
static berth_status check_unchanged(const berth_file *file)
{
    return berth_file_has_changed(file)
               ? BERTH_FAIL(BERTH_ERR_IO,
                            "a buffer's file was written to after the buffer was made")
               : BERTH_OK;
}

/* One that fell short goes on from its last whole sector. */
static berth_status resume(progress *t, unsigned slot, int64_t result)
{
    transfer *f = &t->transfers[slot];
    if (result == -EINTR || result == -EAGAIN) {
        return submit(t, slot);
    }
    /* Some kinds of memory cannot take part in direct I/O. */
    if (f->is_straight && (result == -EFAULT || result == -EINVAL)) {
        *f = (transfer){f->job, f->piece, f->address};
        return start_piece(t, slot);
    }
    /* A file system may accept O_DIRECT, and then want a larger alignment. */
    if (!f->is_buffered && (result == -EFAULT || result == -EINVAL)) {
        f->is_buffered = true;
        fcntl(f->job->copy->file->descriptor.number, F_SETFL, 0);
        atomic_store(&f->job->copy->file->is_direct, false);
        return submit(t, slot);
    }
    if (f->job->copy->is_users) {
        BERTH_TRY(check_unchanged(f->job->copy->file));
        /* Such a file may end within a sector. */
        if (result > 0 && f->done + (uint64_t)result >= lead_of(f->piece) + f->piece->bytes) {
            return stage(t, slot);
        }
    }
    if (result < BERTH_SECTOR) {
        return fail_io(f->job, result < 0 ? (int)-result : t->worker->writes ? ENOSPC : ENODATA);
    }
    f->done += berth_round_down((uint64_t)result, BERTH_SECTOR);
    if (f->done < padded(f->piece)) {
        return submit(t, slot);
    }
    if (!t->worker->writes && berth_checksum(memory_of(t, slot), f->done) != f->piece->checksum) {
        return BERTH_FAIL(BERTH_ERR_IO,
                          "the swap file is corrupt: the %" PRIu64 " bytes at its offset %" PRIu64
                          " are not those that were written",
                          f->piece->bytes, f->piece->offset);
    }
    return t->worker->writes ? BERTH_OK : stage(t, slot);
}

static void end_if_done(const progress *t, berth_io_job *job)
{
    bool is_busy = job == t->current;
    for (unsigned slot = 0; slot < BERTH_IO_DEPTH; slot++) {
        is_busy |= t->transfers[slot].job == job;
    }
    if (!is_busy) {
        berth_io_queue_end(t->worker->queue, job);
    }
}

/* Waits for a request. */
static void reap(progress *t)
{
    int64_t result = 0;
    unsigned slot = berth_io_reap(&t->worker->io, &result);
    berth_io_job *job = t->transfers[slot].job;
    unsigned others = --t->in_flight;
    note_outcome(t, job, resume(t, slot, result));
    if (t->in_flight == others) {
        t->transfers[slot].job = NULL;
        end_if_done(t, job);
    }
}

/* Meets a full disk early, and spares the writes from extending the file one by one. */
static berth_status reserve_pieces(const berth_io_job *job)
{
    const berth_file_copy *copy = job->copy;
    for (size_t i = 0; i < copy->pieces.count;) {
        uint64_t start = copy->pieces.items[i].offset;
        uint64_t end = start;
        for (; i < copy->pieces.count && copy->pieces.items[i].offset == end; i++) {
            end += padded(&copy->pieces.items[i]);
        }
        int error = berth_file_reserve(copy->file->descriptor.number, start, end - start);
        if (error != 0) {
            return fail_io(job, error);
        }
    }
    return BERTH_OK;
}

static berth_status prepare_file(const berth_io_job *job)
{
    if (!berth_descriptor_is_intact(job->copy->file->descriptor)) {
        return BERTH_FAIL(BERTH_ERR_IO, "%s: %s",
                          job->copy->is_users ? "a buffer's file" : "the swap file",
                          berth_file_cause(EBADF));
    }
    return job->writes ? reserve_pieces(job) : BERTH_OK;
}

static void begin(progress *t, berth_io_job *job)
{
    if (!job->has_failed && job->copy->file != NULL) {
        note_outcome(t, job, prepare_file(job));
    }
    t->current = job;
    t->next_piece = 0;
}

/* Some slot is free. */
static void advance(progress *t)
{
    berth_io_job *job = t->current;
    if (job->has_failed || t->next_piece == job->copy->pieces.count) {
        t->current = NULL;
        end_if_done(t, job);
        return;
    }
    unsigned slot = 0;
    while (t->transfers[slot].job != NULL) {
        slot++;
    }
    berth_file_piece *piece = &job->copy->pieces.items[t->next_piece++];
    if (job->copy->memory != NULL) {
        note_outcome(
            t, job,
            copy_for(t->worker, job, berth_pointer(job->address), job->copy->memory, piece->bytes));
        return;
    }
    /* A paged frame may be moved while the kernel is still transferring to it. */
    bool may_go_straight = t->may_go_straight &&
                           (job->address | piece->bytes | piece->offset) % BERTH_SECTOR == 0 &&
                           !berth_faults_cover(job->address);
    t->transfers[slot] = (transfer){job, piece, job->address,
                                    .is_straight = may_go_straight && is_in_reach(t->worker, job)};
    job->address += piece->bytes;
    berth_status status = start_piece(t, slot);
    t->transfers[slot].job = status == BERTH_OK ? job : NULL;
    note_outcome(t, job, status);
}

/* After a fork, a write beside a direct read may copy the page that the read is filling. From Linux
 * 5.8 on it copies one small page, which matters if that has several sectors. From 6.5 on, a fork
 * leaves such a page to the parent. */
static bool straight_reads_survive_forks(void)
{
    struct utsname system;
    uname(&system);
    return strverscmp(system.release, sysconf(_SC_PAGESIZE) == BERTH_SECTOR ? "5.8" : "6.5") >= 0;
}

static void *work(void *argument)
{
    berth_io_worker *worker = argument;
    for (progress t = {worker, worker->writes || straight_reads_survive_forks()};;) {
        bool has_slot = t.in_flight < BERTH_IO_DEPTH;
        berth_io_job *job =
            has_slot && t.current == NULL ? berth_io_queue_take(t.worker, t.in_flight == 0) : NULL;
        if (job != NULL) {
            begin(&t, job);
        } else if (has_slot && t.current != NULL) {
            advance(&t);
        } else if (t.in_flight != 0) {
            reap(&t);
        } else {
            return NULL;
        }
    }
}

static berth_status start(berth_io_worker *worker, uint8_t *staging, bool may_use_ring)
{
    berth_io_queue *queue = worker->queue;
    worker->staging = staging;
    worker->has_io = true;
    BERTH_TRY(berth_io_open(&worker->io, may_use_ring, queue->heap));
    if (berth_device_can(queue->device, BERTH_DEVICE_STREAMS) &&
        !berth_device_can(queue->device, BERTH_DEVICE_HOST_ACCESS)) {
        BERTH_TRY(DEVICE_CALL(worker, fence_create, &worker->fence));
        worker->has_fence = true;
        BERTH_TRY(DEVICE_CALL(worker, stream_create, &worker->stream));
        worker->has_stream = true;
    }
    int error = berth_thread_start(&worker->thread, work, worker);
    worker->has_thread = error == 0;
    return error == 0 ? BERTH_OK
                      : berth_fail_errno(BERTH_ERR_IO, error, "starting a thread for the disk");
}

static bool stop(berth_io_worker *worker)
{
    if (worker->has_thread) {
        pthread_join(worker->thread, NULL);
    }
    bool is_done = !worker->has_unsynced_copy || drain(worker) == BERTH_OK;
    if (worker->has_stream) {
        berth_device *device = worker->queue->device;
        berth_device_drop(device, device->table.stream_destroy, worker->stream);
    }
    if (worker->has_fence) {
        berth_device *device = worker->queue->device;
        berth_device_drop(device, device->table.fence_destroy, worker->fence);
    }
    if (worker->has_io) {
        berth_io_close(&worker->io, worker->queue->heap);
    }
    worker->has_io = worker->has_stream = worker->has_fence = worker->has_thread = false;
    return is_done;
}

berth_status berth_io_workers_start(berth_io_queue *queue, uint8_t *staging, bool may_use_ring)
{
    queue->is_stopping = false;
    BERTH_TRY(start(&queue->writer, staging, may_use_ring));
    BERTH_TRY(start(&queue->reader,
                    staging != NULL ? staging + BERTH_IO_DEPTH * queue->piece_bytes : NULL,
                    may_use_ring));
    pthread_mutex_lock(&queue->lock);
    queue->is_started = true;
    pthread_mutex_unlock(&queue->lock);
    return BERTH_OK;
}

bool berth_io_workers_stop(berth_io_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->is_started = false;
    queue->is_stopping = true;
    pthread_cond_signal(&queue->writer.has_work);
    pthread_cond_signal(&queue->reader.has_work);
    pthread_mutex_unlock(&queue->lock);
    bool is_done = stop(&queue->writer);
    return stop(&queue->reader) && is_done;
}

berth_status berth_file_copy_sync(berth_file_copy *copy)
{
    uint64_t copies = atomic_load(&copy->unsynced_copies);
    if (atomic_load(&copy->synced_copies) < copies) {
        BERTH_TRY(drain(atomic_load(&copy->unsynced)));
        atomic_store(&copy->synced_copies, copies);
    }
    return BERTH_OK;
}
