/* Buffers that leave the device: on demand, and by hand. */
#include "support/buffers.h"

#define UNIT (16 * KIB)

static rig swapping(uint64_t capacity, uint64_t host_limit, uint64_t flags)
{
    return rig_on_sim(REAL_SIM(),
                      MANAGER(.capacity_bytes = capacity, .host_limit_bytes = host_limit,
                              .flags = BERTH_MANAGER_SWAP | flags));
}

TEST(what_was_used_longest_ago_leaves_unless_advice_says_otherwise)
{
    rig r = swapping(4 * UNIT, 0, 0);
    berth_buffer b[8];
    for (uint64_t i = 0; i < 5; i++) {
        b[i] = make_buffer(&r, r.a, UNIT, i);
    }
    assert_int_equal(info_of(&r, b[0]).tier, BERTH_TIER_HOST);
    assert_ok(berth_buffer_advise(r.manager, b[1], BERTH_SWAP_NEVER));
    assert_ok(berth_buffer_advise(r.manager, b[4], BERTH_SWAP_FIRST));
    b[5] = make_buffer(&r, r.a, UNIT, 5);
    assert_int_equal(info_of(&r, b[4]).tier, BERTH_TIER_HOST);
    alloc_on(&r, 3 * UNIT, r.b);
    assert_int_equal(info_of(&r, b[1]).tier, BERTH_TIER_DEVICE);
    assert_fails(berth_buffer_evict(r.manager, b[1]), BERTH_ERR_ARGUMENT, "never to be swapped");
    berth_access access = {b[0]};
    assert_fails(berth_acquire(r.manager, &access, 1, r.a), BERTH_ERR_NO_MEMORY,
                 "exceed the capacity");
    assert_int_equal(swap_stats_of(&r).away_bytes, 5 * UNIT);
    rig_close(&r);
}

TEST(without_the_flag_nothing_leaves_by_itself)
{
    rig r = rig_on_sim(REAL_SIM(), MANAGER(.capacity_bytes = UNIT));
    berth_buffer first = make_buffer(&r, r.a, UNIT, 1);
    berth_buffer second = 0;
    assert_fails(berth_buffer_create(r.manager, UNIT, NULL, &second), BERTH_ERR_NO_MEMORY,
                 "exceed the capacity");
    assert_ok(berth_buffer_evict(r.manager, first));
    assert_ok(berth_buffer_create(r.manager, UNIT, NULL, &second));
    assert_ok(berth_buffer_evict(r.manager, second));
    assert_int_equal(info_of(&r, second).tier, BERTH_TIER_NONE);
    assert_buffer(&r, r.b, first, 1);
    rig_close(&r);
}

/* NVIDIA/Megatron-LM#7398: the copy back must not pass the copy out. */
TEST(a_buffer_comes_straight_back_and_a_clean_one_is_not_written_twice)
{
    rig r = swapping(4 * UNIT, 0, 0);
    void *junk = NULL;
    assert_ok(berth_pinned_alloc(r.manager, UNIT, &junk));
    memset(junk, 0xEE, UNIT);
    assert_ok(berth_pinned_free(r.manager, junk));
    berth_buffer buffer = make_buffer(&r, r.a, UNIT, 1);
    for (int round = 0; round < 3; round++) {
        assert_ok(berth_buffer_evict(r.manager, buffer));
        assert_ok(berth_buffer_prefetch(r.manager, buffer));
        assert_buffer(&r, r.b, buffer, 1);
    }
    assert_int_equal(swap_stats_of(&r).to_host_bytes, UNIT);
    assert_int_equal(info_of(&r, buffer).copy, BERTH_TIER_HOST);
    berth_access access = {buffer, true};
    assert_ok(berth_acquire(r.manager, &access, 1, r.b));
    write_pattern(&r, r.b, access.address, UNIT, 2);
    assert_fails(berth_buffer_evict(r.manager, buffer), BERTH_ERR_ARGUMENT, "is acquired");
    assert_ok(berth_release(r.manager, &access, 1));
    assert_ok(berth_buffer_evict(r.manager, buffer));
    assert_ok(berth_buffer_wait(r.manager, buffer));
    assert_buffer(&r, r.c, buffer, 2);
    assert_int_equal(swap_stats_of(&r).to_host_bytes, 2 * UNIT);
    rig_close(&r);
}

/* huggingface/diffusers#14657 */
TEST(a_queued_read_still_sees_a_buffer_whose_room_is_taken)
{
    for (int is_clean = 0; is_clean < 2; is_clean++) {
        rig r = swapping(UNIT, 0, 0);
        berth_access a = {make_buffer(&r, r.a, UNIT, 1)};
        assert_ok(is_clean ? berth_buffer_evict(r.manager, a.buffer) : BERTH_OK);
        uint8_t *seen = test_malloc(UNIT);
        uint8_t *pattern = make_pattern(UNIT, 1);
        assert_ok(berth_acquire(r.manager, &a, 1, r.a));
        kernel_reads(&r, r.a, a.address, UNIT, 0);
        assert_ok(berth_stream_copy(r.manager, r.a, BERTH_COPY_TO_HOST, seen, a.address, UNIT));
        assert_ok(berth_release(r.manager, &a, 1));
        assert_ok(berth_buffer_evict(r.manager, a.buffer));
        assert_ptr_equal(address_of(&r, make_buffer(&r, r.b, UNIT, 2)), a.address);
        assert_ok(berth_stream_sync(r.manager, r.a));
        assert_memory_equal(seen, pattern, UNIT);
        test_free(seen);
        test_free(pattern);
        rig_close(&r);
    }
}

TEST(the_host_tier_spills_to_disk_and_a_large_buffer_streams_past_it)
{
    const uint64_t limit = 36 * KIB + 3 * UNIT;
    for (uint64_t flags = 0; flags <= BERTH_MANAGER_NO_IO_URING;
         flags += BERTH_MANAGER_NO_IO_URING) {
        rig r = swapping(64 * UNIT, limit, flags);
        berth_buffer b[8];
        for (uint64_t i = 0; i < 8; i++) {
            b[i] = make_buffer(&r, r.a, i == 7 ? 40 * UNIT + 64 : UNIT, i);
        }
        alloc_on(&r, 63 * UNIT, r.b);
        assert_ok(berth_buffer_evict(r.manager, b[6]));
        assert_ok(berth_buffer_wait(r.manager, b[6]));
        berth_swap_stats stats = swap_stats_of(&r);
        assert_true(stats.peak_host_held_bytes <= limit && stats.host_bytes == 3 * UNIT);
        assert_int_equal(info_of(&r, b[7]).tier, BERTH_TIER_DISK);
        for (uint64_t i = 0; i < 7; i++) {
            assert_buffer(&r, r.c, b[i], i);
        }
        rig_close(&r);
    }
}

TEST(on_the_host_device_buffers_go_straight_to_disk)
{
    rig r = rig_on("host", MANAGER(.capacity_bytes = 8 * MIB, .flags = BERTH_MANAGER_SWAP));
    berth_buffer b[6];
    for (uint64_t i = 0; i < 6; i++) {
        b[i] = make_buffer(&r, i % 2 ? r.a : NULL, 3 * MIB + i, i);
    }
    assert_ok(berth_buffer_evict(r.manager, b[5]));
    assert_ok(berth_buffer_wait(r.manager, b[5]));
    assert_int_equal(info_of(&r, b[5]).tier, BERTH_TIER_DISK);
    assert_ok(berth_buffer_prefetch(r.manager, b[0]));
    for (uint64_t i = 0; i < 6; i++) {
        assert_buffer(&r, r.b, b[i], i);
    }
    assert_int_equal(swap_stats_of(&r).to_host_bytes, 0);
    rig_close(&r);
}

TEST(a_tier_that_is_full_leaves_the_bytes_where_they_are)
{
    for (int has_disk = 0; has_disk < 2; has_disk++) {
        rig r =
            rig_on_sim(REAL_SIM(), MANAGER(.capacity_bytes = 4 * UNIT, .host_limit_bytes = 48 * KIB,
                                           .disk_quota_bytes = has_disk ? UNIT : 0,
                                           .flags = BERTH_MANAGER_SWAP |
                                                    (has_disk ? 0 : BERTH_MANAGER_NO_DISK)));
        berth_buffer buffer = make_buffer(&r, r.a, 4 * UNIT, 1);
        void *block = NULL;
        assert_fails(berth_alloc(r.manager, UNIT, r.a, &block), BERTH_ERR_NO_MEMORY,
                     has_disk ? "of its quota" : "the disk may not be used");
        assert_buffer(&r, r.b, buffer, 1);
        rig_close(&r);
    }
}

/* MindSpore's example: s1 = x1 + x2, s2 = s1 + x3, s3 = s2 + x4, s4 = s3 + x5, and s4 * s1, with 32
 * bytes a tensor and 4 of workspace. */
static berth_status run_chain(uint64_t capacity)
{
    static const int inputs[5][2] = {{0, 1}, {5, 2}, {6, 3}, {7, 4}, {8, 5}};
    rig r = rig_on_sim(SIM(.granularity = 4, .alignment = 4,
                           .flags = BERTH_SIM_REAL_BYTES | BERTH_SIM_NO_VIRTUAL_MEMORY),
                       MANAGER(.capacity_bytes = capacity,
                               .flags = BERTH_MANAGER_SWAP | BERTH_MANAGER_WAIT_FOR_PLANS));
    berth_buffer t[11] = {0};
    berth_status status = BERTH_OK;
    for (uint64_t i = 0; i < 5; i++) {
        t[i] = make_buffer(&r, r.a, 32, i);
    }
    for (int i = 0; i < 6 * 5 && status == BERTH_OK; i++) {
        int node = i % 5;
        assert_ok(berth_buffer_create(r.manager, 32, WITH(.stream = r.a), &t[5 + node]));
        assert_ok(berth_buffer_create(r.manager, 4, WITH(.stream = r.a), &t[10]));
        berth_access set[] = {
            {t[inputs[node][0]]}, {t[inputs[node][1]]}, {t[5 + node], true}, {t[10], true}};
        if ((status = berth_acquire(r.manager, set, 4, r.a)) == BERTH_OK) {
            assert_pattern(&r, r.a, set[0].address, 32, (uint64_t)inputs[node][0]);
            assert_pattern(&r, r.a, set[1].address, 32, (uint64_t)inputs[node][1]);
            write_pattern(&r, r.a, set[2].address, 32, 5 + (uint64_t)node);
            assert_ok(berth_release(r.manager, set, 4));
        }
        for (int dead = node == 4 ? 5 : 10; dead <= 10; dead++) {
            assert_ok(berth_buffer_drop(r.manager, t[dead]));
        }
        assert_ok(node == 4 ? berth_step(r.manager) : BERTH_OK);
    }
    assert_true(status != BERTH_OK || swap_stats_of(&r).is_on_schedule);
    rig_close(&r);
    return status;
}

TEST(the_chain_of_mindspore_runs_down_to_its_minimum)
{
    assert_ok(run_chain(136));
    assert_ok(run_chain(100));
    assert_int_equal(run_chain(96), BERTH_ERR_NO_MEMORY);
}

TEST(a_request_takes_the_room_of_a_buffer_that_was_sent_to_disk_by_hand)
{
    rig r = rig_on("host", MANAGER(.capacity_bytes = 16 * MIB));
    berth_buffer buffer = make_buffer(&r, r.a, 10 * MIB, 1);
    assert_ok(berth_buffer_evict(r.manager, buffer));
    assert_ok(berth_free(r.manager, alloc_on(&r, 10 * MIB, r.a)));
    assert_buffer(&r, r.a, buffer, 1);
    rig_close(&r);
}

TEST(a_shortage_names_what_is_never_to_be_swapped)
{
    rig r = rig_on("host", MANAGER(.capacity_bytes = 16 * MIB, .flags = BERTH_MANAGER_SWAP));
    void *block = NULL;
    assert_ok(berth_buffer_advise(r.manager, make_buffer(&r, r.a, 10 * MIB, 1), BERTH_SWAP_NEVER));
    assert_fails(berth_alloc(r.manager, 10 * MIB, r.a, &block), BERTH_ERR_NO_MEMORY,
                 "10 MiB more is never to be swapped");
    assert_fails(berth_alloc(r.manager, 17 * MIB, r.a, &block), BERTH_ERR_NO_MEMORY,
                 "the request alone");
    rig_close(&r);
}

TEST(another_managers_handles_are_refused)
{
    rig rigs[] = {rig_on("host", NULL), rig_on("host", NULL)};
    berth_buffer buffers[2];
    berth_token tokens[2];
    for (int i = 0; i < 2; i++) {
        buffers[i] = make_buffer(&rigs[i], NULL, KIB, 1);
        assert_ok(berth_store(rigs[i].manager, NULL, 0, 0, NULL, &tokens[i]));
    }
    assert_fails(berth_buffer_retain(rigs[0].manager, buffers[1]), BERTH_ERR_NOT_FOUND,
                 "not this manager's");
    assert_fails(berth_token_delete(rigs[0].manager, tokens[1]), BERTH_ERR_NOT_FOUND,
                 "not this manager's");
    rig_close(&rigs[0]);
    rig_close(&rigs[1]);
}

TEST(an_acquire_that_is_too_large_says_what_it_takes_in_all)
{
    rig r = swapping(4 * MIB, 0, 0);
    berth_access operands[6];
    for (uint64_t i = 0; i < 5; i++) {
        operands[i] = (berth_access){make_buffer(&r, r.a, MIB, i)};
    }
    operands[5] = operands[4];
    assert_fails(berth_acquire(r.manager, operands, 6, r.a), BERTH_ERR_NO_MEMORY,
                 "one acquire take 5 MiB");
    rig_close(&r);
}

TEST(what_fits_by_remapping_or_moving_is_served_though_nothing_can_be_evicted)
{
    const uint64_t flags[] = {0, BERTH_MANAGER_NO_VIRTUAL_MEMORY};
    for (size_t f = 0; f < BERTH_COUNT(flags); f++) {
        rig r = rig_on_sim(REAL_SIM(),
                           MANAGER(.capacity_bytes = 8 * UNIT, .segment_bytes = 8 * UNIT,
                                   .host_limit_bytes = UNIT,
                                   .flags = BERTH_MANAGER_SWAP | BERTH_MANAGER_NO_DISK | flags[f]));
        berth_buffer b[9];
        for (uint64_t i = 0; i < BERTH_COUNT(b); i++) {
            b[i] = make_buffer(&r, r.a, UNIT, i);
        }
        assert_int_equal(swap_stats_of(&r).host_bytes, UNIT);
        assert_ok(berth_buffer_drop(r.manager, b[2]));
        assert_ok(berth_buffer_drop(r.manager, b[5]));
        alloc_on(&r, 2 * UNIT, r.a);
        void *block = NULL;
        assert_fails(berth_alloc(r.manager, UNIT, r.a, &block), BERTH_ERR_NO_MEMORY,
                     "the host tier is full");
        assert_buffer(&r, r.a, b[3], 3);
        assert_buffer(&r, r.a, b[4], 4);
        rig_close(&r);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_was_used_longest_ago_leaves_unless_advice_says_otherwise),
        cmocka_unit_test(without_the_flag_nothing_leaves_by_itself),
        cmocka_unit_test(a_buffer_comes_straight_back_and_a_clean_one_is_not_written_twice),
        cmocka_unit_test(a_queued_read_still_sees_a_buffer_whose_room_is_taken),
        cmocka_unit_test(the_host_tier_spills_to_disk_and_a_large_buffer_streams_past_it),
        cmocka_unit_test(on_the_host_device_buffers_go_straight_to_disk),
        cmocka_unit_test(a_tier_that_is_full_leaves_the_bytes_where_they_are),
        cmocka_unit_test(the_chain_of_mindspore_runs_down_to_its_minimum),
        cmocka_unit_test(a_request_takes_the_room_of_a_buffer_that_was_sent_to_disk_by_hand),
        cmocka_unit_test(a_shortage_names_what_is_never_to_be_swapped),
        cmocka_unit_test(another_managers_handles_are_refused),
        cmocka_unit_test(an_acquire_that_is_too_large_says_what_it_takes_in_all),
        cmocka_unit_test(what_fits_by_remapping_or_moving_is_served_though_nothing_can_be_evicted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
