/* A thread that streams bytes between memory and the swap file, through a few staging pieces, or
 * straight where the memory is the host's and lies as the sectors do. It knows nothing of the pool,
 * and none of these functions needs the pool's lock. */
#ifndef BERTH_SWAP_MOVER_H
#define BERTH_SWAP_MOVER_H
#include "device/device.h"
#include "store/file.h"

/* A stretch of the file, of at most one staging piece. Its length there is whole sectors. */
typedef struct berth_shard {
    uint64_t offset, bytes, checksum;
} berth_shard;

/* Some bytes in the file. */
typedef struct berth_dossier {
    BERTH_ARRAY(berth_shard) shards;
    /* Under the courier's lock. */
    unsigned writes, reads; /* pending */
    berth_status write_status, read_status;
    char message[200];
    /* That has queued a copy for it, and could not wait for that. So the copy may still run. */
    _Atomic(struct berth_mover *) loose;
    /* Counted, since another may come loose while a thread waits for the earlier ones. */
    _Atomic(uint64_t) loose_copies, settled_copies;
} berth_dossier;

/* What the two movers share. */
typedef struct berth_courier {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    berth_device *device;
    berth_heap *heap;
    int file;
    uint64_t piece_bytes;
    bool is_closing;
    atomic_bool has_left_direct_io;
    berth_io_tamper_fn *tamper;
    void *tamper_user;
} berth_courier;

typedef struct berth_errand {
    berth_dossier *dossier;
    uint64_t address;
    bool is_on_host;
    bool has_fence; /* that it waits for first, and destroys */
    void *fence;
    bool has_failed;
    struct berth_errand *next;
} berth_errand;

typedef struct berth_mover {
    berth_courier *courier;
    bool writes;
    uint8_t *staging; /* BERTH_IO_DEPTH pieces */
    berth_io io;
    void *stream, *fence;
    bool has_io, has_stream, has_fence, has_thread;
    bool has_loose_copy; /* on some staging piece */
    pthread_t thread;
    berth_errand *first, **last;
} berth_mover;

/* The caller has zeroed it and set the first three fields. Close it even after a failure. */
berth_status berth_mover_open(berth_mover *mover, bool may_use_ring);
/* Finishes its errands first. The courier is closing. Says whether its copies are known to be done.
 */
bool berth_mover_close(berth_mover *mover);
/* Takes the errand, which is from the courier's heap. A read waits for its dossier's write. */
void berth_mover_send(berth_mover *mover, berth_errand *errand);

void berth_courier_drop_fence(const berth_courier *courier, void *fence);

/* Whether none of the dossier's errands is pending; if `waits`, it waits for that. */
bool berth_dossier_is_idle(berth_courier *courier, const berth_dossier *dossier, bool waits);
/* Of an idle one: waits for its loose copy. Until this succeeds, that copy's memory must stay. */
berth_status berth_dossier_settle(berth_dossier *dossier);
/* The failure of its write, or else of the reads since the last call. */
berth_status berth_dossier_outcome(berth_courier *courier, berth_dossier *dossier);

#endif
