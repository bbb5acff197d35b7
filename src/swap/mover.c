#include "swap/mover.h"
#include "base/thread.h"
#include "device/host/faults.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#define TRIES 3 /* of a device call whose failure no one could act on */

#define DEVICE_CALL(mover, entry, ...)                                                             \
    ((mover)->courier->device->table.entry((mover)->courier->device->context, __VA_ARGS__))

/* A shard on its way, through its slot's staging piece or straight to or from its address. */
typedef struct flight {
    berth_errand *errand; /* NULL if the slot is free */
    berth_shard *shard;
    uint64_t address, done;
    bool is_straight, is_buffered;
} flight;

/* The state of a mover's thread. Errands overlap, so that short ones keep the disk busy too. */
typedef struct trip {
    berth_mover *mover;
    berth_errand *current; /* whose shards are taking off */
    size_t next_shard;
    flight flights[BERTH_IO_DEPTH];
    unsigned in_flight;
} trip;

static void note_outcome(const trip *t, berth_errand *errand, berth_status status)
{
    berth_dossier *dossier = errand->dossier;
    if (status != BERTH_OK && !errand->has_failed) {
        errand->has_failed = true;
        pthread_mutex_lock(&t->mover->courier->lock);
        *(t->mover->writes ? &dossier->write_status : &dossier->read_status) = status;
        snprintf(dossier->message, sizeof(dossier->message), "%.*s",
                 (int)sizeof(dossier->message) - 1, berth_last_error());
        pthread_mutex_unlock(&t->mover->courier->lock);
    }
}

void berth_courier_drop_fence(const berth_courier *courier, void *fence)
{
    berth_device_drop(courier->device, courier->device->table.fence_destroy, fence);
}

static uint8_t *piece_of(const berth_mover *mover, unsigned slot)
{
    return mover->staging + slot * mover->courier->piece_bytes;
}

static uint64_t padded(const berth_shard *shard)
{
    return berth_round_up(shard->bytes, BERTH_SECTOR);
}

static bool is_in_reach(const berth_mover *mover, const berth_errand *errand)
{
    return errand->is_on_host || berth_device_can(mover->courier->device, BERTH_DEVICE_HOST_ACCESS);
}

static uint8_t *memory_of(const trip *t, unsigned slot)
{
    const flight *f = &t->flights[slot];
    return f->is_straight ? berth_pointer(f->address) : piece_of(t->mover, slot);
}

/* Any thread may call it. */
static berth_status drain(const berth_mover *mover)
{
    berth_status status = BERTH_OK;
    for (int tries = 0; mover->has_stream && tries < TRIES && (tries == 0 || status != BERTH_OK);
         tries++) {
        status = DEVICE_CALL(mover, fence_record, mover->fence, mover->stream);
        status = status == BERTH_OK ? DEVICE_CALL(mover, fence_sync, mover->fence) : status;
    }
    return status;
}

/* Between the piece and the errand's memory, in the mover's direction. It is done on return. */
static berth_status carry(const trip *t, unsigned slot)
{
    berth_mover *mover = t->mover;
    void *far = berth_pointer(t->flights[slot].address);
    void *to = mover->writes ? piece_of(mover, slot) : far;
    const void *from = mover->writes ? far : piece_of(mover, slot);
    uint64_t bytes = t->flights[slot].shard->bytes;
    if (t->flights[slot].is_straight) {
        return BERTH_OK;
    }
    if (is_in_reach(mover, t->flights[slot].errand)) {
        memcpy(to, from, bytes);
        return BERTH_OK;
    }
    BERTH_TRY(DEVICE_CALL(mover, copy, mover->stream,
                          mover->writes ? BERTH_COPY_TO_HOST : BERTH_COPY_TO_DEVICE, to, from,
                          bytes));
    berth_status status = drain(mover);
    if (status != BERTH_OK) {
        mover->has_loose_copy = true;
        berth_dossier *dossier = t->flights[slot].errand->dossier;
        atomic_store(&dossier->loose, mover);
        atomic_fetch_add(&dossier->loose_copies, 1);
    }
    return status;
}

static berth_status fail_io(const trip *t, int error)
{
    return berth_fail_errno(BERTH_ERR_IO, error,
                            t->mover->writes ? "writing the swap file" : "reading the swap file");
}

static berth_status submit(trip *t, unsigned slot)
{
    berth_courier *courier = t->mover->courier;
    const flight *f = &t->flights[slot];
    berth_io_request request = {t->mover->writes, memory_of(t, slot) + f->done,
                                padded(f->shard) - f->done, f->shard->offset + f->done};
    int error = courier->tamper != NULL ? courier->tamper(courier->tamper_user, &request) : 0;
    if (error != 0) {
        return fail_io(t, error);
    }
    berth_io_submit(&t->mover->io, slot, request);
    t->in_flight++;
    return BERTH_OK;
}

static berth_status take_off(trip *t, unsigned slot)
{
    berth_shard *shard = t->flights[slot].shard;
    BERTH_TRY(t->mover->has_loose_copy ? drain(t->mover) : BERTH_OK);
    t->mover->has_loose_copy = false;
    if (t->mover->writes) {
        BERTH_TRY(carry(t, slot));
        memset(memory_of(t, slot) + shard->bytes, 0, padded(shard) - shard->bytes);
    }
    BERTH_TRY(submit(t, slot));
    if (t->mover->writes) {
        shard->checksum = berth_checksum(memory_of(t, slot), padded(shard));
    }
    return BERTH_OK;
}

/* One that fell short goes on from its last whole sector. */
static berth_status go_on(trip *t, unsigned slot, int64_t result)
{
    flight *f = &t->flights[slot];
    if (result == -EINTR || result == -EAGAIN) {
        return submit(t, slot);
    }
    /* Some kinds of memory cannot take part in direct I/O. */
    if (f->is_straight && (result == -EFAULT || result == -EINVAL)) {
        *f = (flight){f->errand, f->shard, f->address};
        return take_off(t, slot);
    }
    /* A file system may accept O_DIRECT, and then want a larger alignment. */
    if (!f->is_buffered && (result == -EFAULT || result == -EINVAL)) {
        f->is_buffered = true;
        fcntl(t->mover->courier->file, F_SETFL, 0);
        atomic_store(&t->mover->courier->has_left_direct_io, true);
        return submit(t, slot);
    }
    if (result < BERTH_SECTOR) {
        return fail_io(t, result < 0 ? (int)-result : t->mover->writes ? ENOSPC : ENODATA);
    }
    f->done += berth_round_down((uint64_t)result, BERTH_SECTOR);
    if (f->done < padded(f->shard)) {
        return submit(t, slot);
    }
    if (!t->mover->writes && berth_checksum(memory_of(t, slot), f->done) != f->shard->checksum) {
        return BERTH_FAIL(BERTH_ERR_IO,
                          "the swap file is corrupt: the %" PRIu64 " bytes at its offset %" PRIu64
                          " are not those that were written",
                          f->shard->bytes, f->shard->offset);
    }
    return t->mover->writes ? BERTH_OK : carry(t, slot);
}

static void end_if_done(const trip *t, berth_errand *errand)
{
    berth_courier *courier = t->mover->courier;
    bool is_busy = errand == t->current;
    for (unsigned slot = 0; slot < BERTH_IO_DEPTH; slot++) {
        is_busy |= t->flights[slot].errand == errand;
    }
    if (!is_busy) {
        pthread_mutex_lock(&courier->lock);
        --*(t->mover->writes ? &errand->dossier->writes : &errand->dossier->reads);
        berth_heap_free(courier->heap, errand, sizeof(*errand));
        pthread_cond_broadcast(&courier->changed);
        pthread_mutex_unlock(&courier->lock);
    }
}

/* Waits for a request. */
static void land(trip *t)
{
    int64_t result = 0;
    unsigned slot = berth_io_reap(&t->mover->io, &result);
    berth_errand *errand = t->flights[slot].errand;
    unsigned others = --t->in_flight;
    note_outcome(t, errand, go_on(t, slot, result));
    if (t->in_flight == others) {
        t->flights[slot].errand = NULL;
        end_if_done(t, errand);
    }
}

/* Meets a full disk early, and spares the writes from extending the file one by one. */
static berth_status reserve_shards(const trip *t, const berth_dossier *dossier)
{
    for (size_t i = 0; i < dossier->shards.count;) {
        uint64_t start = dossier->shards.items[i].offset;
        uint64_t end = start;
        for (; i < dossier->shards.count && dossier->shards.items[i].offset == end; i++) {
            end += padded(&dossier->shards.items[i]);
        }
        int error = berth_file_reserve(t->mover->courier->file, start, end - start);
        if (error != 0) {
            return fail_io(t, error);
        }
    }
    return BERTH_OK;
}

static void begin(trip *t, berth_errand *errand)
{
    berth_mover *mover = t->mover;
    bool is_due = !errand->has_fence || t->in_flight == 0;
    /* Earlier errands must not end later for this one's wait. */
    while (!is_due) {
        if (DEVICE_CALL(mover, fence_query, errand->fence, &is_due) != BERTH_OK || !is_due) {
            land(t);
            is_due = t->in_flight == 0;
        }
    }
    if (errand->has_fence) {
        note_outcome(t, errand, DEVICE_CALL(mover, fence_sync, errand->fence));
        berth_courier_drop_fence(mover->courier, errand->fence);
    }
    /* A model has no bytes to keep. */
    bool is_model =
        berth_device_can(mover->courier->device, BERTH_DEVICE_NO_DATA) && !errand->is_on_host;
    if (mover->writes && !is_model && !errand->has_failed) {
        note_outcome(t, errand, reserve_shards(t, errand->dossier));
    }
    t->current = errand;
    t->next_shard = is_model ? errand->dossier->shards.count : 0;
}

/* Some slot is free. */
static void advance(trip *t)
{
    berth_errand *errand = t->current;
    if (errand->has_failed || t->next_shard == errand->dossier->shards.count) {
        t->current = NULL;
        end_if_done(t, errand);
        return;
    }
    unsigned slot = 0;
    while (t->flights[slot].errand != NULL) {
        slot++;
    }
    berth_shard *shard = &errand->dossier->shards.items[t->next_shard++];
    /* A paged frame may be moved while the kernel is still transferring to it. */
    bool may_go_straight = (errand->address | shard->bytes) % BERTH_SECTOR == 0 &&
                           !berth_faults_cover(errand->address);
    t->flights[slot] = (flight){errand, shard, errand->address,
                                .is_straight = may_go_straight && is_in_reach(t->mover, errand)};
    errand->address += shard->bytes;
    berth_status status = take_off(t, slot);
    t->flights[slot].errand = status == BERTH_OK ? errand : NULL;
    note_outcome(t, errand, status);
}

/* The next errand that can start. If `waits`, NULL means that the courier is closing. */
static berth_errand *take_errand(berth_mover *mover, bool waits)
{
    berth_courier *courier = mover->courier;
    berth_errand *errand = NULL;
    pthread_mutex_lock(&courier->lock);
    for (;;) {
        errand = mover->first;
        errand = errand != NULL && (mover->writes || errand->dossier->writes == 0) ? errand : NULL;
        if (errand != NULL || !waits || (mover->first == NULL && courier->is_closing)) {
            break;
        }
        pthread_cond_wait(&courier->changed, &courier->lock);
    }
    if (errand != NULL) {
        errand->has_failed = errand->dossier->write_status != BERTH_OK;
        mover->first = errand->next;
        mover->last = mover->first != NULL ? mover->last : &mover->first;
    }
    pthread_mutex_unlock(&courier->lock);
    return errand;
}

static void *work(void *argument)
{
    for (trip t = {argument};;) {
        bool has_slot = t.in_flight < BERTH_IO_DEPTH;
        berth_errand *errand =
            has_slot && t.current == NULL ? take_errand(t.mover, t.in_flight == 0) : NULL;
        if (errand != NULL) {
            begin(&t, errand);
        } else if (has_slot && t.current != NULL) {
            advance(&t);
        } else if (t.in_flight != 0) {
            land(&t);
        } else {
            return NULL;
        }
    }
}

berth_status berth_mover_open(berth_mover *mover, bool may_use_ring)
{
    berth_courier *courier = mover->courier;
    mover->last = &mover->first;
    mover->has_io = true;
    BERTH_TRY(berth_io_open(&mover->io, courier->file, may_use_ring, courier->heap));
    if (berth_device_can(courier->device, BERTH_DEVICE_STREAMS) &&
        !berth_device_can(courier->device, BERTH_DEVICE_HOST_ACCESS)) {
        BERTH_TRY(DEVICE_CALL(mover, fence_create, &mover->fence));
        mover->has_fence = true;
        BERTH_TRY(DEVICE_CALL(mover, stream_create, &mover->stream));
        mover->has_stream = true;
    }
    int error = berth_thread_start(&mover->thread, work, mover);
    mover->has_thread = error == 0;
    return error == 0 ? BERTH_OK
                      : berth_fail_errno(BERTH_ERR_IO, error, "starting a thread for the disk");
}

bool berth_mover_close(berth_mover *mover)
{
    if (mover->has_thread) {
        pthread_join(mover->thread, NULL);
    }
    bool is_done = !mover->has_loose_copy || drain(mover) == BERTH_OK;
    if (mover->has_stream) {
        berth_device *device = mover->courier->device;
        berth_device_drop(device, device->table.stream_destroy, mover->stream);
    }
    if (mover->has_fence) {
        berth_courier_drop_fence(mover->courier, mover->fence);
    }
    if (mover->has_io) {
        berth_io_close(&mover->io, mover->courier->heap);
    }
    return is_done;
}

void berth_mover_send(berth_mover *mover, berth_errand *errand)
{
    pthread_mutex_lock(&mover->courier->lock);
    ++*(mover->writes ? &errand->dossier->writes : &errand->dossier->reads);
    *mover->last = errand;
    mover->last = &errand->next;
    pthread_cond_broadcast(&mover->courier->changed);
    pthread_mutex_unlock(&mover->courier->lock);
}

bool berth_dossier_is_idle(berth_courier *courier, const berth_dossier *dossier, bool waits)
{
    pthread_mutex_lock(&courier->lock);
    while (waits && dossier->writes + dossier->reads != 0) {
        pthread_cond_wait(&courier->changed, &courier->lock);
    }
    bool is_idle = dossier->writes + dossier->reads == 0;
    pthread_mutex_unlock(&courier->lock);
    return is_idle;
}

berth_status berth_dossier_settle(berth_dossier *dossier)
{
    uint64_t copies = atomic_load(&dossier->loose_copies);
    if (atomic_load(&dossier->settled_copies) < copies) {
        BERTH_TRY(drain(atomic_load(&dossier->loose)));
        atomic_store(&dossier->settled_copies, copies);
    }
    return BERTH_OK;
}

berth_status berth_dossier_outcome(berth_courier *courier, berth_dossier *dossier)
{
    pthread_mutex_lock(&courier->lock);
    berth_status status =
        dossier->write_status != BERTH_OK ? dossier->write_status : dossier->read_status;
    dossier->read_status = BERTH_OK;
    if (status != BERTH_OK) {
        berth_fail(status, "%s", dossier->message);
    }
    pthread_mutex_unlock(&courier->lock);
    return status;
}
