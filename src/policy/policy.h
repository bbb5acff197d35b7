/* The policy: what to try when memory is short, when to give memory back, when to learn, and every
 * threshold of those decisions. It has no lock of its own. Every function is called with the pool's
 * lock held, and is marked as in pool.h. */
#ifndef BERTH_POLICY_POLICY_H
#define BERTH_POLICY_POLICY_H
#include "buffer/survey.h"
#include "learn/learner.h"
#include "policy/swapping.h"

#define BERTH_WINDOW_SLOTS 16

/* Peaks of live bytes over recent rounds. A round is a step, or where steps are not marked, a tick:
 * a fixed number of allocations. */
typedef struct berth_history {
    uint64_t peaks[BERTH_WINDOW_SLOTS];
    uint64_t slot;
    uint64_t rounds_per_slot, rounds_in_slot;
    uint64_t high_bytes;         /* the peak since the last shrink */
    uint64_t sampled_peak_bytes; /* and since the last sample of the monitor */
    uint64_t given_up_bytes; /* the peak that the last shrink gave up on; 0 once it has come back */
    uint64_t remapped_at_shrink, remapped_at_round, high_at_round; /* the pool's total; the peak */
    uint64_t restless_rounds; /* since the last shrink: those that remapped, with no new peak */
    uint64_t ticks_in_step, most_ticks_in_step;
    uint64_t next_upkeep; /* the count of allocations at which the next tick is due */
} berth_history;

struct berth_policy {
    berth_pool *pool;
    berth_learner *learner;
    berth_buffers *buffers;
    berth_tiers *tiers;
    const berth_manager_options *options;
    /* Has the manager's features free what they no longer need. Slow; unlocks. */
    berth_status (*reclaim)(berth_manager *manager);
    berth_manager *manager;

    bool packs_tightly; /* the capacity, or stranded bytes, call for placing each block by a search
                         */
    bool reservation_may_have_holes;
    bool was_trimmed;         /* in this step */
    uint64_t strayed_bytes;   /* in this step: requests off the plan that found no free range */
    uint64_t ran_out_in_step; /* the latest that waited for the whole device, plus 1 */
    berth_history history;
    berth_swapping swapping;
};

static inline bool berth_policy_has(const berth_policy *policy, uint64_t flag)
{
    return (policy->options->flags & flag) != 0;
}

/* A call that waits with no lock may find, again and again, that other threads have taken what it
 * waited for. After this many such rounds it is favoured, and they wait for it instead. */
#define BERTH_MOST_LOST_ROUNDS 8

typedef struct berth_overtaking {
    unsigned lost_rounds;
    bool is_favoured;
} berth_overtaking;

/* Both are slow. */
static inline void berth_overtaking_note(berth_overtaking *overtaking, berth_pool *pool,
                                         bool has_lost)
{
    overtaking->lost_rounds += has_lost;
    if (overtaking->lost_rounds >= BERTH_MOST_LOST_ROUNDS && !overtaking->is_favoured) {
        overtaking->is_favoured = berth_pool_begin_favour(pool);
    }
}

static inline berth_status berth_overtaking_end(const berth_overtaking *overtaking,
                                                berth_pool *pool, berth_status status)
{
    if (overtaking->is_favoured) {
        berth_pool_end_favour(pool);
    }
    return status;
}

/* growth.c */

/* The peak of live bytes since the manager last shrank. */
static inline uint64_t berth_policy_live_peak(const berth_policy *policy)
{
    return berth_max(policy->history.high_bytes, policy->pool->recent_peak_bytes);
}

/* How much more may be held for a request before idle memory is the better source. */
uint64_t berth_policy_growth_allowed(const berth_policy *policy, uint64_t bytes);
/* The same with the widest slack, which a plan may use if it does not fit in less. */
uint64_t berth_policy_most_growth(const berth_policy *policy);
/* The remapping so far no longer widens what may be held. */
void berth_policy_forget_remapping(berth_policy *policy);
/* Moves the pool's recent peak into the totals and the window. */
void berth_policy_fold_peak(berth_policy *policy);
/* The peak of live bytes since the last such call. */
uint64_t berth_policy_take_sampled_peak(berth_policy *policy);
bool berth_policy_is_near_capacity(const berth_policy *policy);
/* Decides `packs_tightly` anew. This happens at ticks and misses only, which are the same with and
 * without the fast path: so a listener never changes where blocks go. */
void berth_policy_review_packing(berth_policy *policy);
/* Whether berth_policy_find_room() would try berth_search_tightest() first, and change nothing
 * before that. The fast path may then do the same. */
bool berth_policy_starts_with_tightest(const berth_policy *policy);
/* Gives back idle memory down to `keep_bytes`, but no segment that leaves less than `floor_bytes`.
 * Slow; unlocks. */
berth_status berth_policy_shrink(berth_policy *policy, uint64_t keep_bytes, uint64_t floor_bytes);
/* Fails if that many more bytes cannot fit, whatever is moved or evicted. */
berth_status berth_policy_refuse_if_hopeless(const berth_policy *policy, uint64_t bytes);
/* Tells the fast path's gate what the policy and the learner are doing. */
void berth_policy_update_gate(berth_policy *policy);

/* learning.c */

/* Reserves the memory of the plan that is followed, and no other. Slow. */
void berth_learning_renew_reservation(berth_policy *policy);
/* The same if that plan has changed. Unlocks. */
void berth_learning_update_reservation(berth_policy *policy);
/* After a step that a plan has served: maps the rest of the plan's memory, and gives back what is
 * held beyond it. Unlocks. */
void berth_learning_complete_mapping(berth_policy *policy);

/* separate.c. All do nothing unless streams are separate, and all may wait once memory is short. */

/* For a request that has found no memory: waits for the whole device. Slow. */
berth_status berth_separate_await_device(berth_policy *policy);
/* Waits for the released graphs whose memory still counts as live, and says whether any was freed.
 * It leaves the last error as it was. Waits. */
bool berth_separate_reclaim(berth_policy *policy);
/* Unmapping may wait for all of a card's work, so unbidden it needs an idle device. Unlocks. */
bool berth_separate_may_shrink(berth_pool *pool);
/* Whether that many bytes of a plan can be mapped from idle pages and the slack. Slow. */
bool berth_separate_can_map(berth_policy *policy, uint64_t bytes);
/* Decides, if a plan is at its entry, whether it is entered in this step. */
void berth_separate_judge_entry(berth_policy *policy);

/* steps.c. All wait. */

/* Ends a step that the caller has marked. From the first mark on, no steps are found. */
void berth_steps_mark(berth_policy *policy);
/* Before an allocation that has reached the gate's `next_tick`, and sets the next. */
void berth_steps_tick(berth_policy *policy);
/* Before a creation or an acquire. */
void berth_steps_before_buffer_call(berth_policy *policy);

/* check.c */

berth_status berth_policy_check(const berth_policy *policy);

/* rearrange.c */

/* Replaces a stream that moves cannot be queued on. Slow; unlocks. */
berth_status berth_policy_choose_copy_stream(berth_policy *policy, berth_stream **stream);
/* Moves or evicts buffers, so that another try at the request may succeed. Slow; waits. */
berth_status berth_policy_rearrange(berth_policy *policy, const berth_request *request,
                                    bool may_remap, bool may_evict, bool *has_helped);
/* berth_compact(). Slow; waits. */
berth_status berth_policy_compact(berth_policy *policy, berth_request request);

/* transfers.c. Each is a hint: it may do nothing, and a failure loses no bytes. Each is slow and
 * may wait, after which any storage that the caller does not hold may be gone. No capture is open.
 */

/* A block next to the address, from which its span is found with no search; or 0. `guess` may be
 * such a block. This one is not slow, and does not unlock. */
uint64_t berth_policy_neighbour(const berth_policy *policy, uint64_t address, uint64_t guess);
/* Evicts the buffers in a range, if nothing else is in it, and gives the span at its start. `taker`
 * is the stream that wants the range. `*neighbour` is a guess as above, and is kept up to date. */
berth_span *berth_policy_clear_place(berth_policy *policy, uint64_t start, uint64_t bytes,
                                     berth_stream *taker, uint64_t *neighbour);
/* Starts to load the storage to the address, or to move it there, and evicts whatever is there. */
berth_status berth_policy_prefetch_to(berth_policy *policy, berth_storage *storage,
                                      uint64_t address);
/* The same for a storage that `user` is about to use. One with no bytes to keep is not copied. */
berth_status berth_policy_place(berth_policy *policy, berth_storage *storage, uint64_t address,
                                berth_stream *user);
/* Starts to load the storage, to wherever room can be made. */
berth_status berth_policy_prefetch(berth_policy *policy, berth_storage *storage);
/* Starts to write a copy of the storage, which stays resident. */
berth_status berth_policy_write_back(berth_policy *policy, berth_storage *storage);

/* remedies.c */

typedef enum berth_need {
    BERTH_NEED_PLAIN,
    BERTH_NEED_LONG_LIVED,
    BERTH_NEED_FORESEEN /* by the plan, which leaves it to the pool */
} berth_need;

/* A claimed span for the request, with no buffer moved or evicted. Unless `may_remap`, no idle page
 * is moved either. Slow; waits. */
berth_status berth_policy_try_pool(berth_policy *policy, const berth_request *request,
                                   berth_need need, bool may_remap, berth_span **out);

/* slots.c */

/* As berth_policy_try_pool(), at the slot's address; `*out` stays NULL if that is taken, or has no
 * memory. Unlocks. */
berth_status berth_policy_take_slot(berth_policy *policy, const berth_request *request,
                                    berth_slot slot, berth_span **out);

/* shortage.c */

/* Waits until no other thread is suspended in a slow call. Slow, and not nested. */
void berth_overtaking_await_alone(berth_overtaking *overtaking, berth_pool *pool);
/* Goes up with each allocation and each load, whichever thread's it is. */
uint64_t berth_policy_count_takings(const berth_policy *policy);
/* A claimed span for the request, by whatever means. Slow; waits. */
berth_status berth_policy_find_room(berth_policy *policy, const berth_request *request,
                                    berth_need need, berth_span **out);

/* shrink.c */

/* Gives back idle memory, a plan's too, until at most `keep_bytes` are held. Slow; unlocks. */
berth_status berth_policy_release_idle(berth_policy *policy, uint64_t keep_bytes);
/* The same, without the slow lock. Unlocks. */
berth_status berth_policy_trim(berth_policy *policy, uint64_t keep_bytes);
/* Gives back idle memory for a verdict of idle.h, and leaves the tiers alone. Waits for queued work
 * until the deadline at most, and never for a favoured thread. Returns whether it has finished. */
bool berth_policy_yield(berth_policy *policy, uint64_t keep_bytes, bool discards,
                        uint64_t deadline_ns);
/* The upkeep that is due every so many allocations. Unlocks. */
void berth_policy_tick(berth_policy *policy);
/* Unlocks. */
void berth_policy_end_step(berth_policy *policy);

#endif
