/* A swap file of equal slots, one for each page that is kept in it.
 *
 * A forked child reads its parent's file, and writes to a file of its own. So the parent does not
 * reuse a slot that was taken at a fork until that child, and all its descendants, are gone. They
 * hold one end of a pipe, by which the parent can tell.
 *
 * The owner's lock covers all of this. A fault may call it: failures are errno values. */
#ifndef BERTH_STORE_SLOTS_H
#define BERTH_STORE_SLOTS_H
#include "store/file.h"

typedef struct berth_slot_record {
    uint32_t taken_at, freed_at; /* in forks so far */
    uint32_t next;               /* of the free slots, or of those that are kept for children */
    bool is_taken;
} berth_slot_record;

typedef struct berth_child {
    uint32_t number;       /* of its fork, from 1 */
    berth_descriptor pipe; /* if there was none to be had, the child counts as alive for ever */
} berth_child;

typedef struct berth_slots {
    const char *folder;
    uint64_t slot_bytes, most_slots;
    berth_file *file;  /* the latest of `files`; NULL until a slot is reserved */
    berth_file *files; /* the ancestors' come first */
    size_t file_count;

    berth_slot_record *records;
    uint32_t count, first_free, first_kept;
    uint32_t taken;
    uint32_t shared; /* that some child may read, whether they are taken or not */

    berth_child *children; /* oldest first */
    size_t child_count;
    uint32_t forks;
    berth_descriptor new_pipe[2]; /* during a fork */
} berth_slots;

/* `folder` must outlive the slots. The file never exceeds `most_slots`. Close follows even a failed
 * open. */
berth_status berth_slots_open(berth_slots *slots, const char *folder, uint64_t slot_bytes,
                              uint64_t most_slots);
void berth_slots_close(berth_slots *slots);

/* Makes the file hold `count` slots, besides those that children may read. */
int berth_slots_reserve(berth_slots *slots, uint64_t count);
/* Takes a free slot, for which the file grows if need be. */
int berth_slots_take(berth_slots *slots, uint32_t *slot);
void berth_slots_give(berth_slots *slots, uint32_t slot);
/* Whether a child may read a slot that is taken. */
bool berth_slots_is_shared(const berth_slots *slots, uint32_t slot);
/* Gives the disk back, if no slot is in use. */
void berth_slots_trim(berth_slots *slots);

/* No transfer may be in flight from the first of these to one of the others. In the child, the
 * slots that are taken stay readable in the old `file`, and are not given back. */
void berth_slots_before_fork(berth_slots *slots);
void berth_slots_in_parent(berth_slots *slots);
void berth_slots_in_child(berth_slots *slots);

#endif
