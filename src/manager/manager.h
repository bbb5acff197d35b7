/* The manager's state. The pool's lock covers all of it. */
#ifndef BERTH_MANAGER_MANAGER_H
#define BERTH_MANAGER_MANAGER_H
#include "base/fork.h"
#include "base/names.h"
#include "learn/learner.h"
#include "manager/captures.h"
#include "manager/graphs.h"
#include "manager/paging.h"
#include "manager/swapping.h"
#include "scope/scope.h"
#include "swap/residence.h"
#include "swap/sleep.h"

#define BERTH_MAX_LISTENERS 8
#define BERTH_WINDOW_SLOTS 16
#define BERTH_GUARD_CHUNK_BYTES 1024

/* Peaks of live bytes over recent rounds. A round is a step, or where steps are not marked, a tick:
 * a fixed number of allocations. */
typedef struct berth_history {
    uint64_t peaks[BERTH_WINDOW_SLOTS];
    uint64_t slot;
    uint64_t rounds_per_slot, rounds_in_slot;
    uint64_t high_bytes;     /* the peak since the last shrink */
    uint64_t given_up_bytes; /* the peak that the last shrink gave up on; 0 once it has come back */
    uint64_t remapped_at_shrink, remapped_at_round, high_at_round; /* the pool's total; the peak */
    uint64_t restless_rounds; /* since the last shrink: those that remapped, with no new peak */
    uint64_t next_tick;       /* in allocations */
    uint64_t ticks_in_step, most_ticks_in_step;
} berth_history;

typedef struct berth_listener {
    berth_event_fn *function;
    void *user;
} berth_listener;

struct berth_manager {
    /* The fast path serves allocations while their count is below one of these: from the bins, from
     * a plan, or from the bins and into a record. It serves frees unless the first is 0. */
    uint64_t fast_until, planned_until, recorded_until;
    _Atomic(uint64_t) most_fast_bytes; /* larger blocks are paged, or too large */
    uint64_t round_up_bytes;           /* the tail padding, and the grain less one */
    uint64_t grain_mask;
    berth_pool pool;
    berth_learner learner;
    berth_buffers buffers;

    berth_manager_options options; /* with the defaults filled in */
    bool owns_device;
    bool careful; /* the capacity calls for placing each block by a search, not from the bins */
    bool loan_may_have_holes;
    bool was_trimmed;       /* in this step */
    uint64_t strayed_bytes; /* in this step: requests off the plan that found no free range */
    berth_heap heap;
    berth_fork_hook fork_hook;
    berth_history history;
    berth_shortage shortage;
    berth_tiers tiers;
    berth_swapping swapping;
    berth_paging paging;
    berth_map dormitories; /* by tag */
    berth_scopes scopes;
    berth_estates estates;
    berth_captures captures;
    struct berth_registered *registered; /* a list, which the slow lock owns */
    berth_names tag_names;               /* a tag is its name's number plus 1, */
    BERTH_ARRAY(berth_tag_stats) tags;   /* and likewise here */
    berth_listener listeners[BERTH_MAX_LISTENERS];
    size_t listener_count;
    atomic_uintptr_t listening_thread; /* the thread that is inside a listener, or 0 */
    berth_stream *host_work;           /* runs the work of the host stream; made on first use */
    /* Waits for it that failed, and how many of those a later wait has made up for. While they
     * differ, its work may be queued on any block. */
    uint64_t host_waits_failed, host_waits_made_up;
    /* Where guards are copied to, under the slow lock. It outlasts a copy whose wait failed. */
    uint8_t guard_chunk[BERTH_GUARD_CHUNK_BYTES];
};

static inline bool berth_manager_has(const berth_manager *manager, uint64_t flag)
{
    return (manager->options.flags & flag) != 0;
}

/* manager.c */

/* Takes the lock, unless the manager is NULL or this thread is inside one of its listeners. */
berth_status berth_manager_enter(berth_manager *manager);
/* The same for a call that an open capture would change or refuse: it first catches up on one that
 * has ended. */
berth_status berth_manager_enter_settled(berth_manager *manager);
/* Gives the lock back, and returns `status`. Pages first give way to what the pool has taken. */
berth_status berth_manager_leave(berth_manager *manager, berth_status status);
/* Adds the pool's slow lock to the lock that is held. Unlocks meanwhile. */
void berth_manager_begin_slow(berth_manager *manager);
berth_status berth_manager_end_slow(berth_manager *manager, berth_status status);
/* Takes both locks and freezes the buffers, or does neither; and the reverse. */
berth_status berth_manager_enter_frozen(berth_manager *manager);
berth_status berth_manager_leave_frozen(berth_manager *manager, berth_status status);
/* berth_manager_enter_frozen(), for a call that is refused while a capture is open. */
berth_status berth_manager_enter_to_move(berth_manager *manager, const char *what);
/* Lets other threads have the lock for a moment. */
void berth_manager_nap(berth_manager *manager);
/* Opens or closes each fast path. */
void berth_manager_gate(berth_manager *manager);

/* Everything below is called with the lock held, and is marked as in pool.h. */

/* alloc.c */

/* Adjacent blocks, as for berth_alloc_contiguous(). */
typedef struct berth_block_order {
    const uint64_t *sizes;
    size_t count;
    const berth_alloc_options *options;
    berth_owner owner;
    uint64_t address; /* that a swap schedule has cleared for it, or 0 */
    bool is_packed;   /* only the first is aligned */
} berth_block_order;

/* Copies and checks a caller's options. Needs no lock. */
berth_status berth_alloc_options_read(berth_alloc_options *own, const berth_alloc_options *options);
/* Fills in the parts, and the request but for its stream. Its bytes exceed BERTH_MAX_BYTES if
 * theirs do. */
void berth_manager_lay_out(const berth_manager *manager, const berth_block_order *blocks,
                           berth_part *parts, berth_request *request);
/* Unlocks. */
berth_status berth_manager_alloc(berth_manager *manager, const berth_block_order *blocks,
                                 void **out);

/* free.c */

/* Frees a block that `owner` may free. Unlocks. */
berth_status berth_manager_free(berth_manager *manager, uint64_t address, berth_owner owner);
/* The same, whoever owns it, and with no look at its guards. */
berth_status berth_manager_free_unchecked(berth_manager *manager, uint64_t address);
/* The same, even if a capture has kept it. */
berth_status berth_manager_free_now(berth_manager *manager, uint64_t address);
/* Whether a free of the block would not unlock. */
bool berth_manager_frees_at_once(const berth_manager *manager, const berth_span *block);
berth_status berth_manager_note_use(berth_manager *manager, uint64_t address, berth_stream *stream);

/* streams.c */

/* Turns NULL into the host, and refuses a stream that is retired or another manager's. */
berth_status berth_manager_resolve(berth_manager *manager, berth_stream **stream);

typedef struct berth_work {
    enum { BERTH_WORK_COPY, BERTH_WORK_FILL, BERTH_WORK_CALL } kind;
    berth_copy_kind direction;
    void *target; /* or the task's argument */
    const void *source;
    uint64_t bytes;
    uint8_t value;
    berth_task_fn *task;
} berth_work;

/* Makes `host_work`, if the device has streams and it is not there yet. Slow; unlocks. */
berth_status berth_manager_equip_host(berth_manager *manager);
/* Waits for the work of the host stream, if a failure has left some queued. Unlocks. */
berth_status berth_manager_settle_host(berth_manager *manager);
/* Queues the work; on the host stream, which must be equipped, it is done on return. Unlocks. */
berth_status berth_manager_submit(berth_manager *manager, berth_stream *stream,
                                  const berth_work *work);

/* The same, after equipping the host stream if need be. Unlocks. */
berth_status berth_manager_queue(berth_manager *manager, berth_stream *stream,
                                 const berth_work *work);

/* The stream as callers see it. */
static inline berth_stream *berth_stream_public(berth_stream *stream)
{
    return stream->id != 0 ? stream : NULL;
}

/* shortage.c */

/* Decides `careful` anew. This happens at ticks and misses only, which are the same with and
 * without the fast path: so a listener never changes where blocks go. */
void berth_shortage_review(berth_manager *manager);

typedef enum berth_need {
    BERTH_NEED_PLAIN,
    BERTH_NEED_LONG_LIVED,
    BERTH_NEED_FORESEEN, /* by the plan, which leaves it to the pool */
    BERTH_NEED_TENTATIVE /* the caller has another way, so a failure is not reported */
} berth_need;

/* Fails if that many more bytes cannot fit, whatever is moved or evicted. */
berth_status berth_shortage_refuse_if_hopeless(const berth_manager *manager, uint64_t bytes);
/* A claimed span for the request, by whatever means. Slow; unlocks. */
berth_status berth_shortage_find_room(berth_manager *manager, const berth_request *request,
                                      berth_need need, berth_span **out);
/* The same at the slot's address; `*out` stays NULL if that is taken, or has no memory. Unlocks. */
berth_status berth_shortage_take_slot(berth_manager *manager, const berth_request *request,
                                      berth_slot slot, berth_span **out);
/* Gives back idle memory down to `keep_bytes`, but no segment that leaves less than `floor_bytes`.
 * Slow; unlocks. */
berth_status berth_shortage_shrink(berth_manager *manager, uint64_t keep_bytes,
                                   uint64_t floor_bytes);

/* rearrange.c */

/* Slow. They nest. */
void berth_manager_freeze(berth_manager *manager);
berth_status berth_manager_thaw(berth_manager *manager, berth_status status);
/* The live bytes that cannot move, or else those that will not be evicted. O(storages). */
uint64_t berth_rearrange_bytes_that_stay(const berth_manager *manager, bool may_move);
/* Replaces a stream that moves cannot be queued on. Slow; unlocks. */
berth_status berth_rearrange_mover(berth_manager *manager, berth_stream **stream);
/* Moves or evicts buffers, so that another try at the request may succeed. Frozen; unlocks. */
berth_status berth_rearrange(berth_manager *manager, const berth_request *request, bool may_remap,
                             bool *has_helped);

/* buffers.c and acquire.c */

/* Needs no lock. */
berth_status berth_manager_open_buffers(berth_manager *manager);

/* sleep.c */

/* NULL unless the tag may sleep. */
berth_dormitory *berth_sleep_dormitory(const berth_manager *manager, berth_tag tag);
/* Makes a block of such a tag. Unlocks. */
berth_status berth_sleep_alloc(berth_manager *manager, const berth_block_order *blocks,
                               const berth_request *request, const berth_part *part,
                               berth_span **out);
/* Frees the block at the address if it is asleep, and is that owner's. Unlocks. */
berth_status berth_sleep_free(berth_manager *manager, uint64_t address, berth_owner owner,
                              bool *found);
/* Gives up what is still kept for sleeping blocks that were freed. Slow; unlocks. */
void berth_sleep_sweep(berth_manager *manager);
/* Needs no lock. */
void berth_sleep_close(berth_manager *manager);

/* captured.c; captures.h has the rest. */

/* Unlocks. */
berth_status berth_captured_alloc(berth_manager *manager, berth_graph_pool *graph,
                                  const berth_block_order *blocks, void **out);

/* registered.c */

/* Whether a registered block starts there. `out` may be NULL. */
bool berth_registered_describe(const berth_manager *manager, uint64_t address, berth_block *out);
/* Unlocks. */
void berth_registered_free(berth_manager *manager, uint64_t address);
/* Outside captures, gives back those that were freed. Slow; unlocks. */
berth_status berth_registered_sweep(berth_manager *manager);
/* Needs no lock. */
void berth_registered_close(berth_manager *manager);

/* report.c */

/* Fails with BERTH_ERR_NO_MEMORY and the report. The thread's message is the cause. */
berth_status berth_report_shortage(berth_manager *manager, berth_stream *stream,
                                   uint64_t requested_bytes);

/* history.c */

/* The peak of live bytes since the manager last shrank. */
static inline uint64_t berth_history_peak(const berth_manager *manager)
{
    return berth_max(manager->history.high_bytes, manager->pool.recent_peak_bytes);
}

/* How much more may be held for a request before idle memory is the better source. */
uint64_t berth_history_growth_allowed(const berth_manager *manager, uint64_t bytes);
/* The remapping so far no longer widens what may be held. */
void berth_history_forget_remapping(berth_manager *manager);
/* Moves the pool's recent peak into the totals and the window. */
void berth_history_fold(berth_manager *manager);
/* Gives back idle memory, a plan's too, until at most `keep_bytes` are held. Slow; unlocks. */
berth_status berth_history_release_idle(berth_manager *manager, uint64_t keep_bytes);
/* The upkeep that is due every so many allocations. Unlocks. */
void berth_history_tick(berth_manager *manager);

/* learning.c */

/* Lends the memory of the plan that is followed, and no other. Slow. */
void berth_learning_renew_loan(berth_manager *manager);
/* The same if that plan has changed. Unlocks. */
void berth_learning_update_loan(berth_manager *manager);
/* Unlocks. */
void berth_learning_end_step(berth_manager *manager);

/* events.c */

void berth_events_send(berth_manager *manager, berth_event *event);
void berth_events_send_block(berth_manager *manager, berth_event_kind kind, const berth_span *block,
                             berth_stream *stream, uint64_t alignment);

/* tags.c */

berth_status berth_tags_check(const berth_manager *manager, berth_tag tag);
const char *berth_tags_name(const berth_manager *manager, berth_tag tag);
void berth_tags_count_alloc(berth_manager *manager, const berth_span *block);
void berth_tags_count_free(berth_manager *manager, const berth_span *block);

/* guards.c */

/* Fills the padding in a claimed span that the host may use. A failure frees the span. Slow;
 * unlocks. */
berth_status berth_guards_fill(berth_manager *manager, berth_span *span, const berth_part *parts,
                               size_t count);
/* `is_slow` says that the caller has the slow lock. Unlocks. */
berth_status berth_guards_check(berth_manager *manager, const berth_span *block, bool is_slow);

/* inspect.c */

typedef struct berth_block_cursor {
    const berth_span *block;
    size_t paged;
} berth_block_cursor;

/* Visits the pool's blocks and then the paged ones, from a cursor of zeros. NULL after the last. */
const berth_span *berth_manager_next_block(const berth_manager *manager,
                                           berth_block_cursor *cursor);

#define BERTH_EACH_BLOCK(each, manager)                                                            \
    for (berth_block_cursor cursor = {0}, *once = &cursor; once != NULL; once = NULL)              \
        for (const berth_span *(each) = NULL;                                                      \
             ((each) = berth_manager_next_block(manager, &cursor)) != NULL;)

/* The live blocks, by address. The caller frees the array from the manager's heap. */
typedef BERTH_ARRAY(berth_block) berth_block_list;
berth_status berth_manager_list_blocks(berth_manager *manager, berth_block_list *list);
/* Gives the lock back, visits the list if `status` is BERTH_OK, and frees it. */
berth_status berth_manager_visit(berth_manager *manager, berth_status status,
                                 berth_block_list *list, berth_block_fn *visit, void *user);

#endif
