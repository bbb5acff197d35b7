/* Allocating and freeing on one stream: placement, capacity, and the caller's mistakes. */
#include "support/rig.h"

TEST(four_calls_are_enough)
{
    berth_manager *manager = NULL;
    void *block = NULL;
    assert_ok(berth_manager_create(NULL, &manager));
    assert_ok(berth_alloc(manager, 1000, NULL, &block));
    assert_int_equal(berth_address(block) % 64, 0);
    memset(block, 1, 1000);
    assert_ok(berth_free(manager, block));
    assert_ok(berth_free(manager, NULL));
    berth_manager_destroy(manager);
    berth_manager_destroy(NULL);
}

TEST(the_best_fit_is_taken_and_neighbours_merge)
{
    rig r = rig_on("sim", NULL);
    const uint64_t sizes[] = {40 * KIB, 10 * KIB, 20 * KIB};
    char *gaps[3];
    char *walls[3];
    for (size_t i = 0; i < 3; i++) {
        gaps[i] = alloc_on(&r, sizes[i], r.a);
        walls[i] = alloc_on(&r, 512, r.a);
    }
    for (size_t i = 0; i < 3; i++) {
        assert_ok(berth_free(r.manager, gaps[i]));
    }
    assert_ptr_equal(alloc_on(&r, 15 * KIB, r.a), gaps[2]);
    assert_ptr_equal(alloc_on(&r, 5 * KIB, r.a), gaps[2] + 15 * KIB);
    assert_ok(berth_free(r.manager, walls[0]));
    assert_ptr_equal(alloc_on(&r, 50 * KIB + 512, r.a), gaps[0]);
    rig_close(&r);
}

TEST(reuse_on_one_stream_calls_no_driver)
{
    rig r = rig_on("sim", NULL);
    assert_ok(berth_free(r.manager, alloc_on(&r, 64 * MIB, r.a)));
    uint64_t calls = sim_stats_of(r.device).calls;
    for (uint64_t i = 1; i < 5000; i++) {
        char *large = alloc_on(&r, 60 * MIB - i * KIB, r.a);
        char *small = alloc_on(&r, i, r.a);
        kernel_writes(&r, r.a, small, i, i);
        assert_ok(berth_free(r.manager, large));
        assert_ok(berth_free_on(r.manager, small, r.a));
    }
    assert_int_equal(sim_stats_of(r.device).calls, calls);
    rig_close(&r);
}

TEST(every_power_of_two_alignment_is_honoured)
{
    const uint64_t flags[] = {0, BERTH_MANAGER_NO_VIRTUAL_MEMORY};
    for (size_t i = 0; i < BERTH_COUNT(flags); i++) {
        rig r = rig_on("sim", MANAGER(.flags = flags[i]));
        for (uint64_t alignment = 1; alignment <= 4 * GIB; alignment *= 2) {
            char *block = alloc_with(&r, 700, WITH(.alignment = alignment));
            assert_int_equal(berth_address(block) % berth_max(alignment, 512), 0);
            assert_int_equal(bytes_of(&r, block), 1024);
        }
        assert_true(flags[i] != 0 || stats_of(&r).held_bytes <= 16 * 2 * MIB);
        void *block = NULL;
        assert_fails(berth_alloc_with(r.manager, 1, WITH(.alignment = 48), &block),
                     BERTH_ERR_ARGUMENT, "not a power of two");
        rig_close(&r);
    }
}

TEST(empty_blocks_have_addresses_of_their_own)
{
    rig r = rig_on("sim", NULL);
    char *first = alloc_on(&r, 0, NULL);
    assert_ptr_not_equal(first, alloc_on(&r, 0, NULL));
    assert_int_equal(bytes_of(&r, first), 512);
    rig_close(&r);
}

TEST(bad_frees_are_named_and_change_nothing)
{
    rig r = rig_on("sim", NULL);
    char *freed = alloc_on(&r, 4096, r.a);
    char *live = alloc_on(&r, 4096, r.a);
    assert_ok(berth_free(r.manager, freed));
    berth_stats before = stats_of(&r);
    assert_fails(berth_free(r.manager, freed), BERTH_ERR_ADDRESS, "freed already");
    assert_fails(berth_free(r.manager, live + 512), BERTH_ERR_ADDRESS, "offset 512 of the block");
    assert_fails(berth_free(r.manager, &r), BERTH_ERR_ADDRESS, "not this manager's");
    assert_fails(berth_note_use(r.manager, freed, r.b), BERTH_ERR_ADDRESS, "freed already");
    assert_fails(berth_free(NULL, live), BERTH_ERR_ARGUMENT, "manager is NULL");
    berth_stats after = stats_of(&r);
    assert_memory_equal(&before, &after, sizeof(before));
    rig_close(&r);
}

TEST(overflowing_sizes_are_refused)
{
    rig r = rig_on("sim", MANAGER(.tail_bytes = 32));
    void *blocks[3] = {NULL};
    const uint64_t sizes[] = {UINT64_MAX, UINT64_MAX - 511, UINT64_C(1) << 63, 1};
    for (size_t i = 0; i < 3; i++) {
        assert_fails(berth_alloc(r.manager, sizes[i], r.a, blocks), BERTH_ERR_NO_MEMORY,
                     "no request may exceed");
        assert_fails(berth_alloc_contiguous(r.manager, sizes + i, 2, NULL, blocks),
                     BERTH_ERR_NO_MEMORY, "no request may exceed");
    }
    assert_fails(berth_alloc(r.manager, 2048 * GIB, r.a, blocks), BERTH_ERR_NO_MEMORY,
                 "the device has only 1 TiB");
    assert_fails(berth_alloc(r.manager, 1, r.a, NULL), BERTH_ERR_ARGUMENT, "`out` is NULL");
    assert_null(blocks[0]);
    assert_int_equal(sim_stats_of(r.device).peak_held_bytes, 0);
    rig_close(&r);
}

TEST(bad_options_are_refused)
{
    berth_manager *manager = NULL;
    assert_fails(berth_manager_create(MANAGER(.page_bytes = 3 * MIB), &manager), BERTH_ERR_ARGUMENT,
                 "`page_bytes` is 3145728");
    assert_fails(berth_manager_create(MANAGER(.tail_bytes = UINT64_MAX), &manager),
                 BERTH_ERR_ARGUMENT, "may be up to");
    assert_fails(berth_manager_create(
                     MANAGER(.device_name = "sim", .flags = BERTH_MANAGER_CHECK_GUARDS), &manager),
                 BERTH_ERR_UNSUPPORTED, "real bytes");
    assert_null(manager);
}

TEST(idle_pages_move_to_where_they_are_needed)
{
    const uint64_t pages[] = {2 * MIB, 8 * MIB};
    for (size_t i = 0; i < BERTH_COUNT(pages); i++) {
        uint64_t page = pages[i];
        rig r = rig_on("sim", MANAGER(.capacity_bytes = 16 * page, .page_bytes = page));
        char *blocks[8];
        for (size_t k = 0; k < 8; k++) {
            blocks[k] = alloc_on(&r, 2 * page, r.a);
            kernel_writes(&r, r.a, blocks[k], 2 * page, k + 1);
        }
        for (size_t k = 0; k < 8; k += 2) {
            assert_ok(berth_free(r.manager, blocks[k]));
        }
        kernel_writes(&r, r.a, alloc_on(&r, 8 * page, r.a), 8 * page, 9);
        for (size_t k = 1; k < 8; k += 2) {
            kernel_reads(&r, r.a, blocks[k], 2 * page, k + 1);
        }
        assert_int_equal(stats_of(&r).remapped_bytes, 8 * page);
        assert_int_equal(sim_stats_of(r.device).peak_held_bytes, 16 * page);
        rig_close(&r);
    }
}

TEST(idle_pages_move_when_the_device_itself_is_full)
{
    rig r = rig_on_sim(SIM(.total_bytes = 20 * MIB), MANAGER(.capacity_bytes = GIB));
    char *idle = alloc_on(&r, 10 * MIB, r.a);
    alloc_on(&r, 2 * MIB, r.a);
    assert_ok(berth_free(r.manager, idle));
    alloc_on(&r, 18 * MIB, r.a);
    void *block = NULL;
    uint64_t calls = sim_stats_of(r.device).calls;
    assert_fails(berth_alloc(r.manager, 1, r.a, &block), BERTH_ERR_NO_MEMORY, "has only 20 MiB");
    assert_int_equal(sim_stats_of(r.device).calls, calls);
    rig_close(&r);
}

TEST(a_shortage_is_reported)
{
    rig r = rig_on("sim", MANAGER(.capacity_bytes = 8 * MIB));
    berth_tag weights = 0;
    assert_ok(berth_tag_get(r.manager, "weights", &weights));
    char *largest = alloc_with(&r, 3 * MIB, WITH(.tag = weights));
    char *gap = alloc_on(&r, 2 * MIB, NULL);
    alloc_on(&r, 2 * MIB, NULL);
    assert_ok(berth_free(r.manager, gap));
    void *block = NULL;
    assert_int_equal(berth_alloc(r.manager, 3 * MIB, NULL, &block), BERTH_ERR_NO_MEMORY);
    assert_string_equal(
        berth_last_error(),
        "out of memory on sim: the capacity is reached, and too few pages are idle\n"
        "  requested 3 MiB, live 5 MiB, held 8 MiB, capacity 8 MiB\n"
        "  pinned 5 MiB, free 3 MiB, largest gap 2 MiB\n"
        "  largest blocks: 3 MiB (weights), 2 MiB\n"
        "  largest tags: weights 3 MiB");
    berth_shortage shortage = {.struct_size = sizeof(shortage)};
    assert_ok(berth_manager_get_shortage(r.manager, &shortage));
    assert_int_equal(shortage.requested_bytes, 3 * MIB);
    assert_int_equal(shortage.largest_gap_bytes, 2 * MIB);
    assert_ptr_equal(shortage.holders[0].address, largest);
    assert_int_equal(shortage.holders[2].bytes, 0);
    assert_int_equal(stats_of(&r).shortages, 1);
    assert_ptr_equal(alloc_on(&r, 2 * MIB, NULL), gap);
    rig_close(&r);
}

TEST(a_capacity_is_used_in_whole_pages)
{
    rig r = rig_on("sim", MANAGER(.capacity_bytes = MIB));
    void *block = NULL;
    assert_fails(berth_alloc(r.manager, 1, NULL, &block), BERTH_ERR_NO_MEMORY, "pages of 2 MiB");
    rig_close(&r);
}

TEST(a_capacity_is_one_segment)
{
    rig r = rig_on_sim(SIM(.flags = BERTH_SIM_NO_VIRTUAL_MEMORY, .granularity = 4),
                       MANAGER(.capacity_bytes = 136));
    char *first = alloc_on(&r, 32, r.a);
    assert_int_equal(stats_of(&r).held_bytes, 136);
    assert_ptr_equal(alloc_on(&r, 103, r.a), first + 32);
    void *block = NULL;
    assert_fails(berth_alloc(r.manager, 1, r.a, &block), BERTH_ERR_NO_MEMORY, "by 4 B");
    rig_close(&r);
}

TEST(idle_segments_are_traded_for_a_larger_one)
{
    rig r = rig_on("sim", MANAGER(.flags = BERTH_MANAGER_NO_VIRTUAL_MEMORY,
                                  .capacity_bytes = 32 * MIB, .segment_bytes = 8 * MIB));
    char *blocks[4];
    for (size_t i = 0; i < 4; i++) {
        blocks[i] = alloc_on(&r, 8 * MIB, r.a);
        kernel_writes(&r, r.a, blocks[i], 8 * MIB, 1);
    }
    for (size_t i = 1; i < 4; i++) {
        assert_ok(berth_free(r.manager, blocks[i]));
    }
    kernel_writes(&r, r.b, alloc_on(&r, 24 * MIB, r.b), 24 * MIB, 2);
    assert_int_equal(sim_stats_of(r.device).peak_held_bytes, 32 * MIB);
    rig_close(&r);
}

/* Weights made between temporaries. Returns whether all the rest is then one range. */
static bool rest_is_whole(uint64_t manager_flags, uint32_t weight_flags)
{
    rig r = rig_on("sim", MANAGER(.flags = manager_flags, .capacity_bytes = 64 * MIB));
    char *temporaries[8];
    for (size_t i = 0; i < 8; i++) {
        temporaries[i] = alloc_on(&r, 5 * MIB, r.a);
        alloc_with(&r, MIB / 2, WITH(.stream = r.a, .flags = weight_flags));
    }
    for (size_t i = 0; i < 8; i++) {
        assert_ok(berth_free(r.manager, temporaries[i]));
    }
    void *block = NULL;
    bool whole = berth_alloc(r.manager, 60 * MIB, r.a, &block) == BERTH_OK;
    assert_true(!whole || stats_of(&r).remapped_bytes == 0);
    rig_close(&r);
    return whole;
}

TEST(long_lived_blocks_do_not_split_the_space)
{
    assert_false(rest_is_whole(0, 0));
    assert_true(rest_is_whole(0, BERTH_ALLOC_LONG_LIVED));
    assert_false(rest_is_whole(BERTH_MANAGER_NO_VIRTUAL_MEMORY, 0));
    assert_true(rest_is_whole(BERTH_MANAGER_NO_VIRTUAL_MEMORY, BERTH_ALLOC_LONG_LIVED));
}

TEST(a_block_costs_at_most_128_bytes_of_metadata)
{
    enum { BLOCKS = 50000 };
    rig r = rig_on("sim", NULL);
    void **blocks = test_calloc(BLOCKS, sizeof(void *));
    uint64_t seed = 1;
    for (size_t i = 0; i < 4 * BLOCKS; i++) {
        void **slot = &blocks[i < BLOCKS ? i : draw(&seed, BLOCKS)];
        assert_ok(berth_free(r.manager, *slot));
        *slot = alloc_on(&r, draw(&seed, 64 * KIB), r.a);
    }
    assert_in_range(stats_of(&r).metadata_bytes, 64 * BLOCKS, 128 * BLOCKS);
    test_free(blocks);
    rig_close(&r);
}

TEST(an_aligned_block_may_take_a_whole_segment)
{
    rig r =
        rig_on("sim", MANAGER(.flags = BERTH_MANAGER_NO_VIRTUAL_MEMORY, .capacity_bytes = 8 * MIB));
    assert_int_equal(berth_address(alloc_with(&r, 8 * MIB, WITH(.alignment = 4096))) % 4096, 0);
    rig_close(&r);
}

TEST(a_gap_of_many_holes_is_used)
{
    enum { PAGES = 8000 };
    static void *blocks[PAGES];
    rig r = rig_on_sim(SIM(.granularity = 4096), MANAGER(.capacity_bytes = PAGES * 4096));
    for (size_t i = 0; i < PAGES; i++) {
        blocks[i] = alloc_on(&r, 4096, NULL);
    }
    for (size_t i = 0; i < PAGES - 2; i += 2) {
        assert_ok(berth_free(r.manager, blocks[i]));
    }
    assert_ok(berth_trim(r.manager, 0));
    for (size_t i = 1; i < PAGES - 2; i += 2) {
        assert_ok(berth_free(r.manager, blocks[i]));
    }
    alloc_on(&r, (PAGES - 2) * 4096, NULL);
    assert_int_equal(stats_of(&r).remapped_bytes, 0);
    rig_close(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(four_calls_are_enough),
        cmocka_unit_test(the_best_fit_is_taken_and_neighbours_merge),
        cmocka_unit_test(reuse_on_one_stream_calls_no_driver),
        cmocka_unit_test(every_power_of_two_alignment_is_honoured),
        cmocka_unit_test(empty_blocks_have_addresses_of_their_own),
        cmocka_unit_test(bad_frees_are_named_and_change_nothing),
        cmocka_unit_test(overflowing_sizes_are_refused),
        cmocka_unit_test(bad_options_are_refused),
        cmocka_unit_test(idle_pages_move_to_where_they_are_needed),
        cmocka_unit_test(idle_pages_move_when_the_device_itself_is_full),
        cmocka_unit_test(a_shortage_is_reported),
        cmocka_unit_test(a_capacity_is_used_in_whole_pages),
        cmocka_unit_test(a_capacity_is_one_segment),
        cmocka_unit_test(idle_segments_are_traded_for_a_larger_one),
        cmocka_unit_test(long_lived_blocks_do_not_split_the_space),
        cmocka_unit_test(a_block_costs_at_most_128_bytes_of_metadata),
        cmocka_unit_test(an_aligned_block_may_take_a_whole_segment),
        cmocka_unit_test(a_gap_of_many_holes_is_used),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
