/* The swap file, and the room in it. It has no name, so it goes with the process however that ends.
 * A dossier may lie in any number of pieces, so the file never needs to be larger than its quota.
 */
#include "swap/tiers.h"

#include <sys/mman.h>
#include <unistd.h>

#define PIECES (2 * BERTH_IO_DEPTH)
#define MOST_PIECE_BYTES (4 * BERTH_MIB)
#define LEAST_SPLIT_BYTES BERTH_MIB
#define STAGING_SHARE 16 /* of the host limit, at most */

static uint64_t piece_bytes(const berth_tiers *tiers)
{
    uint64_t all = berth_excess(tiers->stats.host_limit_bytes / STAGING_SHARE, BERTH_SECTOR);
    uint64_t share = berth_round_down(all / PIECES, BERTH_SECTOR);
    return berth_max(berth_min(share, MOST_PIECE_BYTES), BERTH_SECTOR);
}

/* With a sector to align them by. */
uint64_t berth_tiers_staging_bytes(const berth_tiers *tiers)
{
    uint64_t bytes = PIECES * piece_bytes(tiers) + BERTH_SECTOR;
    bool has_disk = (tiers->options->flags & BERTH_MANAGER_NO_DISK) == 0;
    return has_disk && bytes <= tiers->stats.host_limit_bytes ? bytes : 0;
}

static berth_status open_file(berth_tiers *tiers, int *descriptor)
{
    berth_file file;
    int error = berth_file_create(&file, tiers->folder);
    if (error != 0) {
        return BERTH_FAIL(BERTH_ERR_IO, "making a swap file in %.600s: %s", tiers->folder,
                          berth_file_cause(error));
    }
    *descriptor = file.descriptor.number;
    tiers->stats.disk_is_ram = file.is_ram;
    tiers->stats.disk_is_direct = file.is_direct;
    return BERTH_OK;
}

static berth_status start(berth_tiers *tiers, berth_disk *disk)
{
    berth_courier *courier = &disk->courier;
    BERTH_TRY(open_file(tiers, &courier->file));
    if (tiers->staging_bytes == 0) {
        BERTH_TRY(berth_pinned_acquire(tiers, berth_tiers_staging_bytes(tiers), &tiers->staging));
        tiers->staging_bytes = berth_tiers_staging_bytes(tiers);
    }
    uint8_t *pieces = berth_pointer(berth_round_up(berth_address(tiers->staging), BERTH_SECTOR));
    if (berth_device_can(courier->device, BERTH_DEVICE_HOST_ACCESS)) {
        /* A fork would part these pages from a direct transfer that is in flight. */
        madvise(pieces, PIECES * courier->piece_bytes, MADV_DONTFORK);
    }
    disk->writer = (berth_mover){courier, true, pieces};
    disk->reader = (berth_mover){courier, false, pieces + BERTH_IO_DEPTH * courier->piece_bytes};
    bool may_use_ring = (tiers->options->flags & BERTH_MANAGER_NO_IO_URING) == 0;
    berth_lock_give(&tiers->pool->lock);
    berth_status status = berth_mover_open(&disk->writer, may_use_ring);
    status = status == BERTH_OK ? berth_mover_open(&disk->reader, may_use_ring) : status;
    berth_lock_take(&tiers->pool->lock);
    tiers->stats.disk_uses_io_uring = disk->writer.io.ring != NULL;
    return status;
}

berth_status berth_disk_check_owner(const berth_tiers *tiers)
{
    if (tiers->is_forked) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED,
                          "the swap file belongs to the parent of this process");
    }
    return BERTH_OK;
}

static berth_status open_disk(berth_tiers *tiers)
{
    berth_pool *pool = tiers->pool;
    if ((tiers->options->flags & BERTH_MANAGER_NO_DISK) != 0) {
        return BERTH_FAIL(BERTH_ERR_NO_MEMORY,
                          "the host tier is full or is passed by, and the disk may not be used");
    }
    if (berth_tiers_staging_bytes(tiers) == 0) {
        return BERTH_FAIL(BERTH_ERR_NO_MEMORY,
                          "the host limit of %s is too small to reach the disk through",
                          BERTH_SIZE(tiers->stats.host_limit_bytes));
    }
    berth_disk *disk = berth_heap_alloc(pool->heap, sizeof(*disk));
    if (disk == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    disk->courier = (berth_courier){
        .device = pool->device, .heap = pool->heap, .file = -1, .piece_bytes = piece_bytes(tiers)};
    pthread_mutex_init(&disk->courier.lock, NULL);
    pthread_cond_init(&disk->courier.changed, NULL);
    tiers->disk = disk;
    berth_failure failure;
    berth_failure_keep(&failure, start(tiers, disk));
    if (failure.status == BERTH_OK) {
        return BERTH_OK;
    }
    berth_disk_close(tiers);
    return berth_failure_raise(&failure);
}

void berth_disk_disown(berth_tiers *tiers)
{
    for (berth_parcel *parcel = tiers->parcels; parcel != NULL; parcel = parcel->next) {
        parcel->waiters = 0;
    }
    if (tiers->disk != NULL && !tiers->is_forked) {
        close(tiers->disk->courier.file);
        tiers->is_forked = true;
    }
}

static void stop(berth_tiers *tiers, berth_disk *disk)
{
    berth_lock_give(&tiers->pool->lock);
    pthread_mutex_lock(&disk->courier.lock);
    disk->courier.is_closing = true;
    pthread_cond_broadcast(&disk->courier.changed);
    pthread_mutex_unlock(&disk->courier.lock);
    bool is_done = berth_mover_close(&disk->writer);
    is_done &= berth_mover_close(&disk->reader);
    if (disk->courier.file >= 0) {
        close(disk->courier.file);
    }
    berth_lock_take(&tiers->pool->lock);
    tiers->pool->has_lost_work |= !is_done;
    pthread_cond_destroy(&disk->courier.changed);
    pthread_mutex_destroy(&disk->courier.lock);
    BERTH_ARRAY_FREE(tiers->pool->heap, &disk->spaces);
    berth_heap_free(tiers->pool->heap, disk, sizeof(*disk));
    tiers->disk = NULL;
}

void berth_disk_close(berth_tiers *tiers)
{
    if (tiers->is_forked) {
        return;
    }
    if (tiers->disk != NULL) {
        stop(tiers, tiers->disk);
    }
    if (tiers->staging_bytes != 0 && !tiers->pool->has_lost_work &&
        berth_pinned_release(tiers, tiers->staging, tiers->staging_bytes) == BERTH_OK) {
        tiers->staging_bytes = 0;
    }
}

static berth_status add_shards(berth_tiers *tiers, berth_dossier *dossier, uint64_t bytes)
{
    berth_disk *disk = tiers->disk;
    berth_heap *heap = tiers->pool->heap;
    while (bytes != 0) {
        BERTH_TRY(BERTH_ARRAY_RESERVE(heap, &dossier->shards, dossier->shards.count + 1));
        BERTH_TRY(BERTH_ARRAY_RESERVE(heap, &disk->spaces, disk->shards + 3));
        uint64_t length = berth_min(berth_round_up(bytes, BERTH_SECTOR), disk->courier.piece_bytes);
        uint64_t offset = disk->end;
        if (disk->spaces.count != 0) {
            berth_space *space = berth_spaces_best(&disk->spaces, length);
            space = space != NULL ? space : disk->spaces.items;
            length = berth_min(length, space->bytes);
            offset = berth_spaces_take(&disk->spaces, space, length).start;
        } else {
            disk->end += length;
        }
        dossier->shards.items[dossier->shards.count++] =
            (berth_shard){offset, berth_min(length, bytes)};
        bytes -= berth_min(length, bytes);
        disk->shards++;
        tiers->stats.disk_bytes += length;
    }
    tiers->stats.peak_disk_bytes = berth_max(tiers->stats.peak_disk_bytes, tiers->stats.disk_bytes);
    return BERTH_OK;
}

berth_status berth_disk_take(berth_tiers *tiers, uint64_t address, uint64_t bytes,
                             berth_dossier **out)
{
    uint64_t quota = tiers->options->disk_quota_bytes;
    BERTH_TRY(berth_disk_check_owner(tiers));
    if (quota != 0 && tiers->stats.disk_bytes + berth_round_up(bytes, BERTH_SECTOR) > quota) {
        return BERTH_FAIL(
            BERTH_ERR_NO_MEMORY, "the disk has %s of its quota of %s, and cannot take %s more",
            BERTH_SIZE(tiers->stats.disk_bytes), BERTH_SIZE(quota), BERTH_SIZE(bytes));
    }
    BERTH_TRY(tiers->disk == NULL ? open_disk(tiers) : BERTH_OK);
    BERTH_ASSERT(tiers->disk != NULL);
    berth_dossier *dossier = berth_heap_alloc(tiers->pool->heap, sizeof(*dossier));
    if (dossier == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    /* The ends get shards of their own, so that the whole sectors between need no staging. */
    bool splits = bytes >= LEAST_SPLIT_BYTES &&
                  (quota == 0 || tiers->stats.disk_bytes + bytes + 2 * BERTH_SECTOR <= quota);
    uint64_t head = splits ? berth_round_up(address, BERTH_SECTOR) - address : 0;
    uint64_t tail = splits ? (bytes - head) % BERTH_SECTOR : 0;
    berth_status status = add_shards(tiers, dossier, head);
    status = status == BERTH_OK ? add_shards(tiers, dossier, bytes - head - tail) : status;
    status = status == BERTH_OK ? add_shards(tiers, dossier, tail) : status;
    if (status != BERTH_OK) {
        berth_disk_give(tiers, dossier);
        return status;
    }
    *out = dossier;
    return BERTH_OK;
}

void berth_disk_give(berth_tiers *tiers, berth_dossier *dossier)
{
    for (size_t i = 0; i < dossier->shards.count; i++) {
        berth_space space = {dossier->shards.items[i].offset,
                             berth_round_up(dossier->shards.items[i].bytes, BERTH_SECTOR)};
        berth_spaces_give(&tiers->disk->spaces, space);
        tiers->disk->shards--;
        tiers->stats.disk_bytes -= space.bytes;
    }
    BERTH_ARRAY_FREE(tiers->pool->heap, &dossier->shards);
    berth_heap_free(tiers->pool->heap, dossier, sizeof(*dossier));
}

berth_status berth_disk_send(berth_tiers *tiers, bool writes, berth_errand errand,
                             berth_stream *after)
{
    berth_pool *pool = tiers->pool;
    BERTH_TRY(berth_disk_check_owner(tiers));
    berth_errand *sent = berth_heap_alloc(pool->heap, sizeof(*sent));
    if (sent == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    berth_status status =
        after->id != 0 ? BERTH_POOL_CALL(pool, fence_create, &errand.fence) : BERTH_OK;
    errand.has_fence = after->id != 0 && status == BERTH_OK;
    if (errand.has_fence &&
        (status = BERTH_POOL_CALL(pool, fence_record, errand.fence, after->native)) != BERTH_OK) {
        berth_failure failure;
        berth_failure_keep(&failure, status);
        berth_lock_give(&pool->lock);
        berth_courier_drop_fence(&tiers->disk->courier, errand.fence);
        berth_lock_take(&pool->lock);
        berth_failure_raise(&failure);
    }
    if (status != BERTH_OK) {
        berth_heap_free(pool->heap, sent, sizeof(*sent));
        return status;
    }
    *sent = errand;
    berth_mover_send(writes ? &tiers->disk->writer : &tiers->disk->reader, sent);
    return BERTH_OK;
}
