/* The tiers as callers use them: pinned memory, and stored bytes behind tokens. */
#include "manager/manager.h"

#define KNOWN_FLAGS (BERTH_TRANSFER_HOST_MEMORY | BERTH_TRANSFER_TO_DISK)

static berth_status enter(berth_manager *manager)
{
    BERTH_TRY(berth_manager_enter_settled(manager));
    berth_manager_begin_slow(manager);
    return BERTH_OK;
}

static berth_status leave(berth_manager *manager, berth_status status)
{
    return berth_manager_leave(manager, berth_manager_end_slow(manager, status));
}

/* Stored bytes may be spare copies of buffers, which is why those are frozen. */
static berth_status lend(berth_manager *manager, uint64_t bytes, void **out)
{
    berth_tiers *tiers = &manager->tiers;
    berth_stream *host = berth_pool_host(&manager->pool);
    berth_space space = {0};
    BERTH_TRY(berth_tiers_equip(tiers));
    BERTH_TRY(berth_map_reserve(&tiers->lent, &manager->heap, tiers->lent.count + 1));
    BERTH_TRY(bytes <= BERTH_MAX_BYTES ? berth_tiers_take_host(tiers, bytes, 0, &space) : BERTH_OK);
    if (space.bytes == 0) {
        return BERTH_FAIL(BERTH_ERR_NO_MEMORY,
                          "no room for %s of pinned memory: %s is in use, under a limit of %s; %s "
                          "is held, and %s is for staging",
                          BERTH_SIZE(bytes), BERTH_SIZE(tiers->stats.host_bytes),
                          BERTH_SIZE(tiers->stats.host_limit_bytes),
                          BERTH_SIZE(tiers->stats.host_held_bytes),
                          BERTH_SIZE(berth_tiers_staging_bytes(tiers)));
    }
    berth_status status = berth_order_after(host, tiers->out, tiers->pinned.written_epoch);
    status =
        status == BERTH_OK ? berth_order_after(host, tiers->in, tiers->pinned.read_epoch) : status;
    if (status != BERTH_OK) {
        berth_pinned_give(tiers, space);
        return status;
    }
    berth_map_put(&tiers->lent, space.start, space.bytes);
    *out = berth_pointer(space.start);
    return BERTH_OK;
}

berth_status berth_pinned_alloc(berth_manager *manager, uint64_t bytes, void **out)
{
    BERTH_REQUIRE(out);
    BERTH_TRY(berth_manager_enter_to_move(manager, "taking pinned memory"));
    return berth_manager_leave_frozen(manager, lend(manager, bytes, out));
}

berth_status berth_pinned_free(berth_manager *manager, void *memory)
{
    if (memory == NULL) {
        return BERTH_OK;
    }
    BERTH_TRY(enter(manager));
    berth_tiers *tiers = &manager->tiers;
    berth_space space = {berth_address(memory)};
    if (berth_map_find(&tiers->lent, space.start) == NULL) {
        return leave(manager,
                     BERTH_FAIL(BERTH_ERR_ADDRESS,
                                "%p is not from berth_pinned_alloc(), or was freed already",
                                memory));
    }
    space.bytes = berth_map_remove(&tiers->lent, space.start);
    for (size_t i = 0; i < tiers->pinned.chunks.count; i++) {
        berth_space chunk = tiers->pinned.chunks.items[i];
        space.arena = space.start - chunk.start < chunk.bytes ? chunk.arena : space.arena;
    }
    berth_pinned_give(tiers, space);
    return leave(manager, BERTH_OK);
}

static berth_status store(berth_manager *manager, const void *from, uint64_t bytes, uint32_t flags,
                          berth_stream *stream, berth_token *out)
{
    berth_tiers *tiers = &manager->tiers;
    berth_parcel *parcel = NULL;
    BERTH_TRY(berth_manager_resolve(manager, &stream));
    BERTH_TRY(berth_tiers_equip(tiers));
    BERTH_TRY(berth_map_reserve(&tiers->tokens, &manager->heap, tiers->tokens.count + 1));
    BERTH_TRY(stream->id != 0 ? berth_order_catch_up(tiers->out, stream) : BERTH_OK);
    /* The oldest is taken to be wanted last, as in a backward pass, and later than any buffer. */
    BERTH_TRY(berth_tiers_store(tiers, berth_address(from), bytes, flags,
                                UINT64_MAX - tiers->last_token, &parcel));
    *out = manager->buffers.first_generation + ++tiers->last_token;
    berth_map_put(&tiers->tokens, *out, berth_address(parcel));
    return BERTH_OK;
}

berth_status berth_store(berth_manager *manager, const void *from, uint64_t bytes, uint32_t flags,
                         berth_stream *stream, berth_token *out)
{
    BERTH_REQUIRE(out);
    BERTH_TRY(berth_flags_check(flags, KNOWN_FLAGS, "berth_store"));
    if (bytes != 0) {
        BERTH_REQUIRE(from);
    }
    if (bytes > BERTH_MAX_BYTES) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "no range has more than %s",
                          BERTH_SIZE(BERTH_MAX_BYTES));
    }
    BERTH_TRY(berth_manager_enter_to_move(manager, "a store"));
    return berth_manager_leave_frozen(manager, store(manager, from, bytes, flags, stream, out));
}

static berth_status find(const berth_manager *manager, berth_token token, berth_parcel **out)
{
    const uint64_t *found = token != 0 ? berth_map_find(&manager->tiers.tokens, token) : NULL;
    if (found == NULL) {
        return BERTH_FAIL(
            BERTH_ERR_NOT_FOUND,
            "there is no token %" PRIu64 ": it has been deleted, or is not this manager's", token);
    }
    *out = berth_pointer(*found);
    return BERTH_OK;
}

static berth_status restore(berth_manager *manager, berth_token token, void *to, uint32_t flags,
                            berth_stream *stream)
{
    berth_parcel *parcel = NULL;
    BERTH_TRY(berth_captures_refuse(manager, "a restore"));
    BERTH_TRY(berth_manager_resolve(manager, &stream));
    BERTH_TRY(find(manager, token, &parcel));
    if (parcel->bytes != 0) {
        BERTH_REQUIRE(to);
    }
    BERTH_TRY(stream->id != 0 ? berth_order_catch_up(manager->tiers.in, stream) : BERTH_OK);
    BERTH_TRY(berth_tiers_restore(&manager->tiers, parcel, berth_address(to), flags));
    parcel->read_status = BERTH_OK;
    return BERTH_OK;
}

berth_status berth_restore(berth_manager *manager, berth_token token, void *to, uint32_t flags,
                           berth_stream *stream)
{
    BERTH_TRY(berth_flags_check(flags, KNOWN_FLAGS, "berth_restore"));
    if ((flags & BERTH_TRANSFER_TO_DISK) != 0) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "BERTH_TRANSFER_TO_DISK is only for berth_store()");
    }
    BERTH_TRY(enter(manager));
    return leave(manager, restore(manager, token, to, flags, stream));
}

/* Entered with the slow lock, which it gives up so that the wait holds up no other thread. */
static berth_status wait_and_leave(berth_manager *manager, berth_parcel *parcel,
                                   berth_stream *stream)
{
    berth_tiers *tiers = &manager->tiers;
    parcel->waiters++;
    berth_manager_end_slow(manager, BERTH_OK);
    berth_status status = berth_tiers_await_disk(tiers, parcel);
    if (status != BERTH_OK) {
        parcel->read_status = status;
    } else if (parcel->read_status != BERTH_OK) {
        status = BERTH_FAIL(parcel->read_status,
                            "reading the swap file failed, as an earlier wait has found");
    }
    status =
        status == BERTH_OK ? berth_order_after(stream, tiers->out, parcel->saved_epoch) : status;
    status = status == BERTH_OK ? berth_order_after(stream, tiers->in, parcel->read_epoch) : status;
    parcel->waiters--;
    return berth_manager_leave(manager, status);
}

berth_status berth_token_wait(berth_manager *manager, berth_token token, berth_stream *stream)
{
    berth_parcel *parcel = NULL;
    BERTH_TRY(enter(manager));
    berth_status status = berth_manager_resolve(manager, &stream);
    status = status == BERTH_OK ? find(manager, token, &parcel) : status;
    return status == BERTH_OK ? wait_and_leave(manager, parcel, stream) : leave(manager, status);
}

static berth_status poll(berth_manager *manager, const berth_parcel *parcel, bool *done)
{
    berth_tiers *tiers = &manager->tiers;
    berth_stream *host = berth_pool_host(&manager->pool);
    BERTH_TRY(parcel->dossier != NULL ? berth_disk_check_owner(tiers) : BERTH_OK);
    BERTH_TRY(berth_order_poll(tiers->out, parcel->saved_epoch));
    BERTH_TRY(berth_order_poll(tiers->in, parcel->read_epoch));
    *done = berth_order_is_ready(host, tiers->out, parcel->saved_epoch) &&
            berth_order_is_ready(host, tiers->in, parcel->read_epoch) &&
            (parcel->dossier == NULL ||
             berth_dossier_is_idle(&tiers->disk->courier, parcel->dossier, false));
    return BERTH_OK;
}

berth_status berth_token_poll(berth_manager *manager, berth_token token, bool *done)
{
    BERTH_REQUIRE(done);
    berth_parcel *parcel = NULL;
    BERTH_TRY(enter(manager));
    berth_status status = find(manager, token, &parcel);
    status = status == BERTH_OK ? poll(manager, parcel, done) : status;
    return status == BERTH_OK && *done
               ? wait_and_leave(manager, parcel, berth_pool_host(&manager->pool))
               : leave(manager, status);
}

static berth_status delete_token(berth_manager *manager, berth_token token)
{
    berth_tiers *tiers = &manager->tiers;
    berth_stream *host = berth_pool_host(&manager->pool);
    berth_parcel *parcel = NULL;
    BERTH_TRY(find(manager, token, &parcel));
    BERTH_TRY(berth_order_after(host, tiers->out, parcel->saved_epoch));
    BERTH_TRY(berth_order_after(host, tiers->in, parcel->read_epoch));
    BERTH_TRY(berth_tiers_settle(tiers, parcel));
    while (parcel->waiters != 0) {
        berth_manager_nap(manager);
    }
    berth_map_remove(&tiers->tokens, token);
    berth_tiers_delete(tiers, parcel);
    return BERTH_OK;
}

berth_status berth_token_delete(berth_manager *manager, berth_token token)
{
    if (token == 0) {
        return BERTH_OK;
    }
    BERTH_TRY(enter(manager));
    return leave(manager, delete_token(manager, token));
}

berth_status berth_manager_get_swap_stats(berth_manager *manager, berth_swap_stats *stats)
{
    BERTH_REQUIRE(stats);
    BERTH_TRY(berth_manager_enter(manager));
    berth_swap_stats now = manager->tiers.stats;
    now.is_on_schedule = manager->swapping.is_following;
    const berth_disk *disk = manager->tiers.disk;
    now.disk_is_direct &= disk == NULL || !atomic_load(&disk->courier.has_left_direct_io);
    now.storages = manager->buffers.count;
    now.away_bytes = manager->buffers.away_bytes;
    berth_manager_leave(manager, BERTH_OK);
    berth_paging_stats paged = berth_pager_stats(manager->paging.pager, false);
    bool is_disk = berth_device_is_host(manager->pool.device);
    now.away_bytes += paged.away_bytes;
    now.evicted_bytes += paged.evicted_bytes;
    now.loaded_bytes += paged.read_bytes;
    *(is_disk ? &now.to_disk_bytes : &now.to_host_bytes) += paged.written_bytes;
    *(is_disk ? &now.from_disk_bytes : &now.from_host_bytes) += paged.read_bytes;
    now.disk_bytes += paged.disk_bytes;
    now.peak_disk_bytes = berth_max(now.peak_disk_bytes, now.disk_bytes);
    now.disk_is_ram |= paged.disk_is_ram;
    return berth_struct_write(stats, &now, sizeof(now), "berth_swap_stats");
}
