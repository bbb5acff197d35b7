/* The whole of a request that has missed: the pool's remedies, then the buffers', then failure. */
#include "policy/policy.h"

void berth_overtaking_await_alone(berth_overtaking *overtaking, berth_pool *pool)
{
    while (pool->suspended != 0) {
        uint64_t suspensions = pool->suspensions;
        berth_pool_stand_aside(pool);
        berth_overtaking_note(overtaking, pool, pool->suspensions != suspensions);
    }
}

uint64_t berth_policy_count_takings(const berth_policy *policy)
{
    return policy->pool->allocs + policy->buffers->loads;
}

/* Moving a page takes longer than evicting or moving its bytes, so where buffers may be evicted, it
 * comes last. If the tiers can take nothing, the request goes on without evictions. */
static berth_status try_with_buffers(berth_policy *policy, const berth_request *request,
                                     berth_need need, berth_overtaking *overtaking,
                                     berth_span **out)
{
    berth_pool *pool = policy->pool;
    bool may_remap =
        !policy->buffers->may_swap || !pool->has_pages || pool->capacity_bytes == UINT64_MAX;
    berth_failure of_tiers;
    bool may_evict = true;
    berth_status status = berth_policy_try_pool(policy, request, need, may_remap, out);
    for (bool has_helped = true; status == BERTH_ERR_NO_MEMORY && has_helped;) {
        uint64_t takings = berth_policy_count_takings(policy);
        berth_failure failure;
        berth_failure_keep(&failure, status);
        status = berth_policy_rearrange(policy, request, may_remap, may_evict, &has_helped);
        if (may_evict && (status == BERTH_ERR_NO_MEMORY || status == BERTH_ERR_IO)) {
            berth_failure_keep(&of_tiers, status);
            may_evict = false;
            may_remap = has_helped = true;
        } else if (status != BERTH_OK) {
            return status;
        }
        if (!has_helped && !may_remap) {
            may_remap = has_helped = true;
        }
        status = has_helped ? berth_policy_try_pool(policy, request, need, may_remap, out)
                            : berth_failure_raise(&failure);
        bool has_lost =
            status == BERTH_ERR_NO_MEMORY && berth_policy_count_takings(policy) != takings;
        berth_overtaking_note(overtaking, pool, has_lost);
        BERTH_TRY(has_lost ? berth_policy_refuse_if_hopeless(policy, request->bytes) : BERTH_OK);
    }
    return status == BERTH_ERR_NO_MEMORY && !may_evict ? berth_failure_raise(&of_tiers) : status;
}

/* A request is refused only after a try that has seen all the memory: one during which no other
 * call had some of it claimed or chosen, and none ran during a wait. */
static berth_status try_until_sure(berth_policy *policy, const berth_request *request,
                                   berth_need need, berth_span **out)
{
    berth_pool *pool = policy->pool;
    const berth_buffers *buffers = policy->buffers;
    berth_overtaking overtaking = {0};
    berth_status status = BERTH_OK;
    while ((status = berth_policy_refuse_if_hopeless(policy, request->bytes)) == BERTH_OK) {
        uint64_t handovers = pool->handovers;
        status = buffers->count == 0 || pool->is_quiet
                     ? berth_policy_try_pool(policy, request, need, true, out)
                     : try_with_buffers(policy, request, need, &overtaking, out);
        bool was_alone = pool->handovers == handovers;
        bool is_in_use = pool->waiting_claims != 0 || buffers->busy != 0;
        if (status != BERTH_ERR_NO_MEMORY ||
            (!is_in_use && (was_alone || overtaking.lost_rounds > 2 * BERTH_MOST_LOST_ROUNDS))) {
            break;
        }
        berth_overtaking_note(&overtaking, pool, true);
        if (is_in_use) {
            berth_pool_await_change(pool);
        }
    }
    return berth_overtaking_end(&overtaking, pool, status);
}

berth_status berth_policy_find_room(berth_policy *policy, const berth_request *request,
                                    berth_need need, berth_span **out)
{
    berth_pool *pool = policy->pool;
    BERTH_ASSERT_SLOW(pool);
    berth_policy_review_packing(policy);
    uint64_t held_bytes = pool->totals.held_bytes;
    uint64_t peak_held_bytes = pool->totals.peak_held_bytes;
    berth_status status = try_until_sure(policy, request, need, out);
    if (status == BERTH_ERR_NO_MEMORY && berth_separate_reclaim(policy)) {
        status = try_until_sure(policy, request, need, out);
    }
    if (status != BERTH_OK && pool->totals.held_bytes > held_bytes) {
        berth_failure failure;
        berth_failure_keep(&failure, status);
        berth_policy_shrink(policy, held_bytes, 0);
        berth_failure_raise(&failure);
    }
    if (status != BERTH_OK) {
        pool->totals.peak_held_bytes = berth_max(
            pool->totals.held_bytes, berth_min(peak_held_bytes, pool->totals.peak_held_bytes));
    }
    return status;
}
