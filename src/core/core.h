/* The core: the manager's state, and the calls that allocate, free and acquire. The pool's lock
 * covers all of the state. */
#ifndef BERTH_CORE_CORE_H
#define BERTH_CORE_CORE_H
#include "base/fork.h"
#include "core/feature.h"
#include "page/pager.h"
#include "policy/policy.h"

#define BERTH_GUARD_CHUNK_BYTES 1024

struct berth_manager {
    _Atomic(uint64_t) most_fast_bytes; /* larger blocks are paged, or too large */
    uint64_t round_up_bytes;           /* the tail padding, and the grain less one */
    uint64_t grain_mask;
    berth_pool pool;
    berth_learner learner;
    berth_buffers buffers;
    berth_tiers tiers;
    berth_policy policy;

    berth_manager_options options; /* with the defaults filled in */
    bool owns_device, is_setting_capacity;
    bool owes_sync; /* to a berth_manager_sync() that came while a capture was open */
    berth_heap heap;
    berth_fork_hook fork_hook;
    berth_shortage shortage;
    _Atomic(berth_pager *) pager;         /* NULL until paging is enabled */
    uint64_t unpaged_bytes;               /* as the pager was last told */
    const berth_feature *const *features; /* by owner */
    void *feature_states[BERTH_OWNERS];
    /* Where guards are copied to, by one call at a time. It outlasts a copy whose wait failed. */
    bool is_checking_guards;
    uint8_t guard_chunk[BERTH_GUARD_CHUNK_BYTES];
};

static inline bool berth_manager_has(const berth_manager *manager, uint64_t flag)
{
    return (manager->options.flags & flag) != 0;
}

static inline const berth_feature *berth_owner_of(const berth_manager *manager,
                                                  const berth_span *block)
{
    return manager->features[berth_block_mark(block).owner];
}

/* Visits the features that have the entry. */
#define BERTH_EACH_FEATURE(feature, manager, entry)                                                \
    for (const berth_feature *const *(feature) = (manager)->features;                              \
         (feature) < (manager)->features + BERTH_OWNERS; (feature)++)                              \
        if ((*(feature))->entry != NULL)

/* listen.c */

/* berth_manager_listen() for any listener. Called without the lock. */
berth_status berth_manager_add_listener(berth_manager *manager, berth_listener listener);

/* enter.c */

/* Takes the lock, unless the manager is NULL or this thread is inside one of its listeners. */
berth_status berth_manager_enter(berth_manager *manager);
/* The same, after which the features catch up: on a capture that has ended, for one. */
berth_status berth_manager_enter_current(berth_manager *manager);
/* Gives the lock back, and returns `status`. Pages first give way to what the pool has taken. */
berth_status berth_manager_leave(berth_manager *manager, berth_status status);
/* Takes both locks, or neither; and the reverse. */
berth_status berth_manager_enter_slow(berth_manager *manager);
berth_status berth_manager_leave_slow(berth_manager *manager, berth_status status);
/* berth_manager_enter_slow(), for a call that is refused while a capture is open. */
berth_status berth_manager_enter_to_move(berth_manager *manager, const char *what);

/* Tells the features of a call that the fast path did not serve. The lock is held. Waits. */
void berth_manager_end_slow_call(berth_manager *manager, uint64_t address);

/* Everything below is called with the lock held, and is marked as in pool.h. */

/* alloc.c */

BERTH_INLINE berth_note berth_note_of(const berth_request *request, uint64_t address,
                                      berth_note_kind kind)
{
    return (berth_note){.kind = (uint8_t)kind,
                        .address = address,
                        .bytes = request->bytes,
                        .stream = (uint16_t)request->stream->id,
                        .alignment_bits = (uint8_t)__builtin_ctzll(request->alignment)};
}

/* berth_alloc() without its fast path. Called without the lock. */
berth_status berth_alloc_slowly(berth_manager *manager, uint64_t bytes, berth_stream *stream,
                                void **out);
/* The same for any blocks, with options that have been read. */
berth_status berth_alloc_list(berth_manager *manager, const uint64_t *sizes, size_t count,
                              const berth_alloc_options *options, void **out);
/* Copies and checks a caller's options. Needs no lock. */
berth_status berth_alloc_options_read(berth_alloc_options *own, const berth_alloc_options *options);
/* Fills in the parts, and the request but for its stream. The request's bytes exceed
 * BERTH_MAX_BYTES if the parts' do. */
void berth_manager_lay_out(const berth_manager *manager, const berth_block_order *blocks,
                           berth_part *parts, berth_request *request);
/* Unlocks. */
berth_status berth_manager_alloc(berth_manager *manager, const berth_block_order *blocks,
                                 void **out);
/* Gives a new block in the regions to its tag, to the learner and to the listeners. */
void berth_manager_announce_block(berth_manager *manager, const berth_block_order *blocks,
                                  const berth_request *request, const berth_span *block,
                                  bool is_first);

/* free.c */

/* berth_free_on() without its fast path. Called without the lock. */
berth_status berth_free_slowly(berth_manager *manager, void *address, berth_stream *stream);
/* Frees a block, unless it is not for `owner` to free. Unlocks, but not once a block of the pool's
 * is free. */
berth_status berth_manager_free(berth_manager *manager, uint64_t address, berth_owner owner);
/* The same, whoever owns it, and with no look at its guards. Unlocks. */
berth_status berth_manager_free_unchecked(berth_manager *manager, uint64_t address);
/* The same, even if a feature needs the block. Unlocks, for a foreign block alone. */
berth_status berth_manager_free_now(berth_manager *manager, uint64_t address);
/* Whether a free of the block would not unlock. */
bool berth_manager_frees_at_once(const berth_manager *manager, const berth_span *block);
/* Unlocks. */
berth_status berth_manager_note_use(berth_manager *manager, uint64_t address, berth_stream *stream);

/* buffers.c */

extern const berth_feature berth_buffer_feature;
/* A buffer with no room until it is first wanted, and with no guards. On success it owns `copy`,
 * which may be NULL. The options are not for communication. */
berth_status berth_manager_add_absent_buffer(berth_manager *manager, uint64_t bytes,
                                             const berth_alloc_options *options,
                                             berth_backing *copy, berth_buffer *out);

/* acquire.c */

/* berth_acquire() and berth_release() for a caller that follows a schedule of its own, so that the
 * learner does not hear of them. Both wait. */
berth_status berth_manager_acquire_scheduled(berth_manager *manager, berth_access *accesses,
                                             size_t count, berth_stream *stream);
berth_status berth_manager_release_scheduled(berth_manager *manager, const berth_access *accesses,
                                             size_t count);

/* step.c */

/* The part of a capacity that the pool may use beside the pager, which may be NULL. Fails if that
 * leaves the pool too little. */
berth_status berth_manager_split_capacity(const berth_manager *manager, const berth_pager *pager,
                                          uint64_t capacity_bytes, uint64_t *pool_bytes);

/* report.c */

/* Fails with BERTH_ERR_NO_MEMORY and the report. The thread's message is the cause. */
berth_status berth_manager_report_shortage(berth_manager *manager, berth_stream *stream,
                                           uint64_t requested_bytes);
/* berth_policy_find_room(), with a report if there is none. Slow; unlocks. */
berth_status berth_manager_find_room(berth_manager *manager, const berth_request *request,
                                     berth_need need, berth_span **out);

/* guards.c */

/* Fills the padding in a claimed span that the host may use. A failure frees the span. Slow;
 * unlocks. */
berth_status berth_guards_fill(berth_manager *manager, berth_span *span, const berth_part *parts,
                               size_t count);
/* Waits. */
berth_status berth_guards_check(berth_manager *manager, const berth_span *block);

/* inspect.c */

/* The statistics, but for the pager's resident bytes. */
berth_stats berth_manager_sum_stats(const berth_manager *manager);
berth_block berth_manager_describe(const berth_manager *manager, const berth_span *block);
/* The live blocks, by address. The caller frees the array from the manager's heap. */
typedef BERTH_ARRAY(berth_block) berth_block_list;
berth_status berth_manager_list_blocks(berth_manager *manager, berth_block_list *list);
/* Gives the lock back, visits the list if `status` is BERTH_OK, and frees the list. */
berth_status berth_manager_visit(berth_manager *manager, berth_status status,
                                 berth_block_list *list, berth_block_fn *visit, void *user);

#endif
