/* Padding, guards, and contiguous lists. */
#include "support/rig.h"

TEST(mindspore_sizes_are_reproduced)
{
    static const uint64_t ordinary[][2] = {{0, 512}, {480, 512}, {481, 1024}};
    static const uint64_t communication[][2] = {{0, 1024}, {1, 1536}, {512, 1536}, {513, 2048}};
    rig r = rig_on("sim", MANAGER(.tail_bytes = 32, .guard_bytes = 512));
    for (size_t i = 0; i < BERTH_COUNT(ordinary); i++) {
        assert_int_equal(bytes_of(&r, alloc_on(&r, ordinary[i][0], r.a)), ordinary[i][1]);
    }
    for (size_t i = 0; i < BERTH_COUNT(communication); i++) {
        char *before = alloc_on(&r, 1, r.a);
        char *block = alloc_with(&r, communication[i][0],
                                 WITH(.stream = r.a, .flags = BERTH_ALLOC_COMMUNICATION));
        assert_int_equal(bytes_of(&r, block), communication[i][1]);
        assert_ptr_equal(block, before + 512 + 512);
        assert_ptr_equal(alloc_on(&r, 1, r.a), before + 512 + communication[i][1]);
    }
    rig_close(&r);
}

TEST(a_list_is_cut_at_its_alignment)
{
    static const uint64_t sizes[] = {100, 0, 3, 5000};
    static const struct {
        uint64_t alignment, offsets[4], total;
    } cases[] = {
        {1, {0, 100, 101, 104}, 5120},
        {64, {0, 128, 192, 256}, 5632},
        {0, {0, 512, 1024, 1536}, 6656},
        {4096, {0, 4096, 8192, 12288}, 17408},
    };
    for (size_t i = 0; i < BERTH_COUNT(cases); i++) {
        rig r = rig_on("sim", NULL);
        void *blocks[4];
        assert_ok(berth_alloc_contiguous(r.manager, sizes, 4, WITH(.alignment = cases[i].alignment),
                                         blocks));
        assert_int_equal(stats_of(&r).live_bytes, cases[i].total);
        for (size_t k = 0; k < 4; k++) {
            assert_ptr_equal(blocks[k], (char *)blocks[0] + cases[i].offsets[k]);
        }
        for (size_t k = 0; k < 4; k++) {
            assert_ok(berth_free(r.manager, blocks[(k * 3 + 1) % 4]));
            assert_ok(berth_manager_check(r.manager));
        }
        assert_ok(berth_trim(r.manager, 0));
        assert_int_equal(stats_of(&r).held_bytes, 0);
        rig_close(&r);
    }
}

TEST(a_freed_member_serves_others_while_its_neighbours_live)
{
    const uint64_t sizes[] = {1001, MIB, 1001};
    rig r = rig_on("sim", MANAGER(.capacity_bytes = 2 * MIB));
    void *blocks[3];
    assert_ok(
        berth_alloc_contiguous(r.manager, sizes, 3, WITH(.stream = r.a, .alignment = 1), blocks));
    for (size_t i = 0; i < 3; i++) {
        kernel_writes(&r, r.a, blocks[i], sizes[i], i + 1);
    }
    assert_ok(berth_free(r.manager, blocks[1]));
    assert_fails(berth_free(r.manager, blocks[1]), BERTH_ERR_ADDRESS, "freed already");
    char *tenant = alloc_on(&r, MIB - 512, r.b);
    assert_ptr_equal(tenant, (char *)blocks[0] + 1024);
    kernel_writes(&r, r.b, tenant, MIB - 512, 4);
    kernel_reads(&r, r.a, blocks[0], sizes[0], 1);
    kernel_reads(&r, r.a, blocks[2], sizes[2], 3);
    rig_close(&r);
}

TEST(a_shared_grain_waits_for_the_streams_of_all_its_members)
{
    const uint64_t sizes[] = {100, 100};
    rig r = rig_on("sim", NULL);
    void *blocks[2];
    assert_ok(
        berth_alloc_contiguous(r.manager, sizes, 2, WITH(.stream = r.a, .alignment = 1), blocks));
    kernel_writes(&r, r.b, blocks[0], 100, 1);
    assert_ok(berth_free_on(r.manager, blocks[0], r.b));
    assert_ok(berth_free(r.manager, blocks[1]));
    char *tenant = alloc_on(&r, 2 * MIB, r.a);
    assert_ptr_equal(tenant, blocks[0]);
    kernel_writes(&r, r.a, tenant, 2 * MIB, 2);
    rig_close(&r);
}

TEST(a_long_list_is_all_or_none)
{
    enum { COUNT = 3000 };
    static uint64_t sizes[COUNT];
    static void *blocks[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        sizes[i] = 699;
    }
    rig r = rig_on("sim", MANAGER(.capacity_bytes = 2 * MIB));
    assert_fails(berth_alloc_contiguous(r.manager, sizes, COUNT, NULL, blocks), BERTH_ERR_NO_MEMORY,
                 "requested 2.93 MiB");
    assert_null(blocks[0]);
    assert_ok(berth_alloc_contiguous(r.manager, sizes, COUNT, WITH(.alignment = 1), blocks));
    assert_ptr_equal(blocks[COUNT - 1], (char *)blocks[0] + (COUNT - 1) * 699);
    assert_ok(berth_alloc_contiguous(r.manager, NULL, 0, NULL, NULL));
    assert_int_equal(stats_of(&r).live_blocks, COUNT);
    rig_close(&r);
}

static void overrun_guards(rig r)
{
    berth_stream *streams[] = {NULL, r.a};
    for (size_t i = 0; i < BERTH_COUNT(streams); i++) {
        berth_stream *stream = streams[i];
        char *block = alloc_on(&r, 512, stream);
        assert_ok(berth_stream_fill(r.manager, stream, block, 0, 512));
        assert_ok(berth_free(r.manager, block));

        block = alloc_on(&r, 512, stream);
        assert_ok(berth_stream_wait(r.manager, r.b, stream));
        assert_ok(berth_stream_fill(r.manager, r.b, block, 0, 513));
        assert_fails(berth_free_on(r.manager, block, r.b), BERTH_ERR_OVERRUN, "at offset 512");

        berth_tag tag = 0;
        assert_ok(berth_tag_get(r.manager, "bucket", &tag));
        block = alloc_with(&r, 100,
                           WITH(.stream = stream, .flags = BERTH_ALLOC_COMMUNICATION, .tag = tag));
        assert_ok(berth_stream_fill(r.manager, stream, block - 4, 0, 4));
        assert_fails(berth_free(r.manager, block), BERTH_ERR_OVERRUN,
                     "tagged bucket was overrun: its guard was written at offset -4");
        assert_int_equal(stats_of(&r).live_blocks, 0);
    }
    rig_close(&r);
}

TEST(an_overrun_is_reported_at_the_free)
{
    const berth_manager_options *checked = MANAGER(.flags = BERTH_MANAGER_CHECK_GUARDS);
    overrun_guards(rig_on("host", checked));
    overrun_guards(rig_on_sim(SIM(.flags = BERTH_SIM_REAL_BYTES), checked));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mindspore_sizes_are_reproduced),
        cmocka_unit_test(a_list_is_cut_at_its_alignment),
        cmocka_unit_test(a_freed_member_serves_others_while_its_neighbours_live),
        cmocka_unit_test(a_shared_grain_waits_for_the_streams_of_all_its_members),
        cmocka_unit_test(a_long_list_is_all_or_none),
        cmocka_unit_test(an_overrun_is_reported_at_the_free),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
