/* BERTH_MANAGER_SEPARATE_STREAMS. A stray stream is one that the manager has never heard of. */
#include "device/device.h"
#include "support/script.h"

#include <stdlib.h>

#define BYTES (8 * MIB)
#define SECOND UINT64_C(1000000000)
#define HOUR (3600 * SECOND)
#define SEPARATE BERTH_MANAGER_SEPARATE_STREAMS
#define DEVICE(r, entry, ...)                                                                      \
    assert_ok(berth_device_get_table((r)->device)                                                  \
                  ->entry(berth_device_get_context((r)->device), __VA_ARGS__))

static void *open_stray(const rig *r)
{
    void *stray = NULL;
    DEVICE(r, stream_create, &stray);
    return stray;
}

/* A wait that the manager does not hear of. */
static void wait_natively(const rig *r, void *waiter, void *other)
{
    void *fence = NULL;
    DEVICE(r, fence_create, &fence);
    DEVICE(r, fence_record, fence, other);
    DEVICE(r, stream_wait, waiter, fence);
    DEVICE(r, fence_destroy, fence);
}

static void read_on_stray(const rig *r, void *stray, berth_stream *owner, char *block,
                          uint64_t bytes, uint64_t stamp, uint64_t ns)
{
    wait_natively(r, stray, berth_stream_native(owner));
    berth_sim_access read = {block, bytes, stamp};
    assert_ok(berth_sim_launch(r->device, stray, ns, &read, 1));
}

/* A block of `a` that is freed while a stray stream has an hour's read of it queued. */
static char *freed_under_a_stray_read(const rig *r, void *stray)
{
    char *block = alloc_on(r, BYTES, r->a);
    kernel_writes(r, r->a, block, BYTES, 1);
    read_on_stray(r, stray, r->a, block, BYTES, 1, HOUR);
    assert_ok(berth_free(r->manager, block));
    return block;
}

static void assert_nobody_waited(const rig *r)
{
    assert_int_equal(stats_of(r).stream_waits + stats_of(r).host_waits, 0);
}

static void close_with_stray(rig *r, void *stray)
{
    DEVICE(r, stream_destroy, stray);
    rig_close(r);
}

TEST(a_stream_keeps_its_memory_while_any_work_may_use_it)
{
    static const uint64_t flags[] = {SEPARATE, SEPARATE | BERTH_MANAGER_NO_VIRTUAL_MEMORY};
    for (size_t i = 0; i < BERTH_COUNT(flags); i++) {
        rig r = rig_on("sim", MANAGER(.flags = flags[i]));
        void *stray = open_stray(&r);
        char *block = freed_under_a_stray_read(&r, stray);
        assert_ok(berth_sim_advance(r.device, SECOND));
        assert_ptr_not_equal(written_and_freed(&r, r.b, BYTES), block);
        assert_ptr_not_equal(written_and_freed(&r, r.c, 3 * BYTES), block);
        assert_ptr_equal(alloc_on(&r, BYTES, r.a), block);
        assert_int_equal(stats_of(&r).unmapped_bytes, 0);
        assert_nobody_waited(&r);
        close_with_stray(&r, stray);
    }
}

TEST(memory_passes_on_with_no_wait_once_all_work_is_seen_done)
{
    for (uint64_t bytes = BYTES; bytes <= 2 * BYTES; bytes += BYTES) {
        rig r = rig_on("sim", MANAGER(.flags = SEPARATE));
        void *stray = open_stray(&r);
        char *first = alloc_on(&r, BYTES, r.a);
        alloc_on(&r, 1, r.a);
        assert_ok(berth_free(r.manager, first));
        freed_under_a_stray_read(&r, stray);
        assert_ok(berth_sim_advance(r.device, 2 * HOUR));
        written_and_freed(&r, r.b, bytes);
        assert_true(stats_of(&r).peak_held_bytes <= bytes + 6 * MIB);
        assert_nobody_waited(&r);
        close_with_stray(&r, stray);
    }
}

TEST(a_shortage_or_a_trim_waits_for_the_whole_device)
{
    for (int way = 0; way < 4; way++) {
        uint64_t flags = SEPARATE | (way % 2 != 0 ? BERTH_MANAGER_NO_VIRTUAL_MEMORY : 0);
        rig r = rig_on("sim", MANAGER(.flags = flags, .capacity_bytes = BYTES));
        void *stray = open_stray(&r);
        freed_under_a_stray_read(&r, stray);
        if (way < 2) {
            written_and_freed(&r, r.b, BYTES);
        } else {
            assert_ok(berth_trim(r.manager, 0));
            assert_int_equal(stats_of(&r).held_bytes, 0);
        }
        assert_int_equal(stats_of(&r).host_waits, 1);
        assert_true(sim_stats_of(r.device).host_ns > HOUR);
        close_with_stray(&r, stray);
    }
}

TEST(work_after_the_free_does_not_hold_a_noted_block_back)
{
    rig r = rig_on("sim", MANAGER(.flags = SEPARATE));
    char *block = alloc_on(&r, BYTES, r.a);
    kernel_writes(&r, r.b, block, BYTES, 1);
    assert_ok(berth_free_on(r.manager, block, r.b));
    assert_ok(berth_sim_launch(r.device, berth_stream_native(r.b), HOUR, NULL, 0));
    assert_ptr_not_equal(alloc_on(&r, BYTES, r.a), block);
    assert_ok(berth_sim_advance(r.device, SECOND));
    assert_ptr_not_equal(alloc_on(&r, BYTES, r.b), block);
    assert_ptr_equal(written_and_freed(&r, r.a, BYTES), block);
    assert_nobody_waited(&r);
    rig_close(&r);
}

TEST(a_stream_that_is_held_up_does_not_hide_the_blocks_of_others)
{
    rig r = rig_on("sim", MANAGER(.flags = SEPARATE));
    assert_ok(berth_sim_launch(r.device, berth_stream_native(r.b), HOUR, NULL, 0));
    for (int i = 0; i < 100; i++) {
        assert_ok(berth_free_on(r.manager, alloc_on(&r, KIB, r.a), r.b));
    }
    for (int i = 0; i < 100; i++) {
        char *block = alloc_on(&r, BYTES, r.a);
        kernel_writes(&r, r.c, block, BYTES, 1);
        assert_ok(berth_free_on(r.manager, block, r.c));
        assert_ok(berth_sim_advance(r.device, SECOND));
    }
    assert_true(stats_of(&r).peak_held_bytes < 2 * BYTES);
    assert_nobody_waited(&r);
    rig_close(&r);
}

TEST(a_burst_is_given_back_once_its_work_is_done_and_not_waited_for)
{
    rig r = rig_on("sim", MANAGER(.flags = SEPARATE | BERTH_MANAGER_NO_LEARNING));
    void *stray = open_stray(&r);
    freed_under_a_stray_read(&r, stray);
    for (int step = 0; step < 40; step++) {
        assert_ok(berth_step(r.manager));
    }
    assert_int_equal(stats_of(&r).held_bytes, BYTES);
    assert_ok(berth_sim_advance(r.device, 2 * HOUR));
    assert_ok(berth_step(r.manager));
    assert_int_equal(stats_of(&r).held_bytes, 0);
    assert_nobody_waited(&r);
    close_with_stray(&r, stray);
}

typedef struct lesson {
    rig r;
    stage on;
    script steps;
} lesson;

static lesson *open_lesson(uint64_t flags)
{
    lesson *l = test_calloc(1, sizeof(*l));
    l->r = script_rig(0, MANAGER(.flags = flags));
    l->on.r = &l->r;
    script_training(&l->steps, 1, 0, 30, 3);
    for (size_t i = 0; i < l->steps.count; i++) {
        l->steps.calls[i].is_shared = false;
    }
    return l;
}

static void close_lesson(lesson *l)
{
    stage_clear(&l->on);
    rig_close(&l->r);
    test_free(l);
}

TEST(a_plan_is_entered_when_the_device_is_idle_and_keeps_streams_apart)
{
    lesson *l = open_lesson(SEPARATE);
    assert_ok(berth_sim_launch(l->r.device, berth_stream_native(l->r.a), HOUR, NULL, 0));
    for (int step = 0; step < 10; step++) {
        stage_step(&l->on, &l->steps);
    }
    uint64_t held_bytes = stats_of(&l->r).held_bytes;
    assert_int_equal(learning_of(&l->r).planned_allocs, 0);
    assert_int_equal(learning_of(&l->r).unplanned_because, BERTH_LEARNING_DEVICE_BUSY);
    for (int step = 0; step < 4; step++) {
        for (size_t i = 0; i < l->steps.count; i++) {
            assert_ok(berth_sim_advance(l->r.device, 2 * HOUR));
            stage_call(&l->on, &l->steps.calls[i]);
        }
        assert_ok(berth_sim_advance(l->r.device, HOUR));
        assert_ok(berth_step(l->r.manager));
    }
    assert_ok(berth_sim_launch(l->r.device, berth_stream_native(l->r.a), HOUR, NULL, 0));
    for (int step = 0; step < 10; step++) {
        assert_int_equal(stage_step(&l->on, &l->steps), 0);
    }
    assert_true(stats_of(&l->r).peak_held_bytes <= held_bytes + held_bytes / 16);
    assert_nobody_waited(&l->r);
    close_lesson(l);
}

TEST(a_plan_makes_no_stream_wait_where_growth_is_preferred)
{
    lesson *l = open_lesson(BERTH_MANAGER_GROW_BEFORE_WAITING);
    assert_ok(berth_sim_launch(l->r.device, berth_stream_native(l->r.a), HOUR, NULL, 0));
    for (int step = 0; step < 8; step++) {
        stage_step(&l->on, &l->steps);
    }
    uint64_t waits = stats_of(&l->r).stream_waits;
    stage_step(&l->on, &l->steps);
    assert_int_equal(stats_of(&l->r).stream_waits, waits);
    close_lesson(l);
}

#define STREAMS 3
#define SLOTS 24

typedef struct forgiven {
    rig r;
    berth_stream *streams[STREAMS];
    void *strays[STREAMS];
    script_block blocks[SLOTS];
    uint64_t stamps;
} forgiven;

/* The owner waits for its stray stream only after the allocation, which is as late as it may. */
static void replace_block(forgiven *p, uint64_t *seed)
{
    const rig *r = &p->r;
    script_block *block = &p->blocks[draw(seed, SLOTS)];
    uint64_t use = draw(seed, 4);
    berth_stream *owner = p->streams[block->stream];
    berth_stream *other = p->streams[draw(seed, STREAMS)];
    if (block->address != NULL && use < 2) {
        read_on_stray(r, use == 0 ? p->strays[block->stream] : berth_stream_native(other), owner,
                      block->address, block->bytes, block->stamp, draw(seed, 9000000));
    }
    assert_ok(berth_free_on(r->manager, block->address, use == 1 ? other : NULL));
    *block =
        (script_block){.bytes = 1 + draw(seed, draw(seed, 2) == 0 ? SCRIPT_PAGE : 6 * SCRIPT_PAGE),
                       .stamp = ++p->stamps,
                       .stream = (uint8_t)draw(seed, STREAMS)};
    owner = p->streams[block->stream];
    block->address = alloc_on(r, block->bytes, owner);
    wait_natively(r, berth_stream_native(owner), p->strays[block->stream]);
    kernel_writes(r, owner, block->address, block->bytes, block->stamp);
}

/* Returns the hazards that sim has seen. Even seeds repeat their steps. */
static uint64_t run_forgiven(uint64_t seed, uint64_t flags, berth_stats *stats, uint64_t *planned)
{
    forgiven p = {script_rig(
        0, MANAGER(.flags = flags, .capacity_bytes = seed % 3 == 0 ? 110 * SCRIPT_PAGE : 0))};
    memcpy(p.streams, (berth_stream *[]){p.r.a, p.r.b, p.r.c}, sizeof(p.streams));
    for (size_t i = 0; i < STREAMS; i++) {
        p.strays[i] = open_stray(&p.r);
    }
    uint64_t timing = seed;
    for (uint64_t step = 0; step < 24 && sim_stats_of(p.r.device).hazards == 0; step++) {
        uint64_t calls = seed % 2 == 0 ? seed : seed << 8 | step;
        for (int i = 0; i < 100 && sim_stats_of(p.r.device).hazards == 0; i++) {
            replace_block(&p, &calls);
            assert_ok(
                berth_sim_advance(p.r.device, draw(&timing, 4) < seed / 6 % 3 ? SECOND : 1000));
        }
        assert_ok(berth_step(p.r.manager));
    }
    assert_ok(berth_manager_check(p.r.manager));
    *stats = stats_of(&p.r);
    *planned += learning_of(&p.r).planned_allocs;
    uint64_t hazards = sim_stats_of(p.r.device).hazards;
    berth_manager_destroy(p.r.manager);
    berth_device_destroy(p.r.device);
    return hazards;
}

TEST(random_programs_that_torch_forgives_are_right_and_wait_only_when_short)
{
    const char *wanted = getenv("BERTH_SEEDS");
    uint64_t planned = 0;
    berth_stats totals = {0};
    berth_stats stats;
    for (uint64_t seed = 0; seed < (wanted != NULL ? strtoull(wanted, NULL, 10) : 36); seed++) {
        uint64_t flags =
            SEPARATE | (seed % 5 == 4 && seed % 3 != 0 ? BERTH_MANAGER_NO_VIRTUAL_MEMORY : 0);
        assert_int_equal(run_forgiven(seed, flags, &stats, &planned), 0);
        assert_int_equal(stats.stream_waits + (stats.capacity_bytes == 0 ? stats.host_waits : 0),
                         0);
        totals.host_waits += stats.host_waits;
        totals.remapped_bytes += stats.capacity_bytes == 0 ? stats.remapped_bytes : 0;
    }
    assert_true(planned != 0 && totals.host_waits != 0 && totals.remapped_bytes != 0);
    assert_int_not_equal(run_forgiven(1, 0, &stats, &planned), 0);
}

TEST(swapping_is_refused_with_separate_streams)
{
    berth_manager *manager = NULL;
    assert_fails(berth_manager_create(MANAGER(.flags = SEPARATE | BERTH_MANAGER_SWAP), &manager),
                 BERTH_ERR_ARGUMENT, "not both");
}

TEST(sleep_waits_for_a_stray_read)
{
    rig r = rig_on("sim", MANAGER(.flags = SEPARATE));
    void *stray = open_stray(&r);
    berth_tag tag = 0;
    void *block = NULL;
    assert_ok(berth_tag_get(r.manager, "model", &tag));
    assert_ok(berth_tag_allow_sleep(r.manager, tag));
    assert_ok(berth_alloc_with(r.manager, BYTES, WITH(.stream = r.a, .tag = tag), &block));
    kernel_writes(&r, r.a, block, BYTES, 1);
    read_on_stray(&r, stray, r.a, block, BYTES, 1, HOUR);
    assert_ok(berth_sleep(r.manager, tag, 0));
    assert_true(sim_stats_of(r.device).host_ns >= HOUR);
    assert_ok(berth_wake(r.manager, tag));
    close_with_stray(&r, stray);
}

TEST(a_new_stream_does_not_get_a_destroyed_ones_memory)
{
    rig r = rig_on("sim", MANAGER(.flags = SEPARATE));
    void *stray = open_stray(&r);
    char *block = freed_under_a_stray_read(&r, stray);
    assert_ok(berth_stream_destroy(r.manager, r.a));
    assert_ok(berth_sim_advance(r.device, SECOND));
    for (int i = 0; i < BERTH_MAX_STREAMS + 8; i++) {
        assert_ok(berth_stream_create(r.manager, &r.a));
        char *next = alloc_on(&r, BYTES, r.a);
        assert_true(i != 0 || next != block);
        kernel_writes(&r, r.a, next, BYTES, 2);
        assert_ok(berth_free(r.manager, next));
        assert_ok(berth_stream_destroy(r.manager, r.a));
    }
    close_with_stray(&r, stray);
}

/* A released graph, whose memory a stray stream has an hour's read of queued. */
static char *released_under_a_stray_read(const rig *r, void *stray)
{
    void *block = NULL;
    assert_ok(berth_capture_begin(r->manager, 1, r->a));
    assert_ok(berth_capture_alloc(r->manager, 1, BYTES, WITH(.stream = r->a), &block));
    assert_ok(berth_capture_end(r->manager, 1));
    kernel_writes(r, r->a, block, BYTES, 1);
    read_on_stray(r, stray, r->a, block, BYTES, 1, HOUR);
    assert_ok(berth_capture_release(r->manager, 1));
    assert_ok(berth_free(r->manager, block));
    assert_true(sim_stats_of(r->device).host_ns < HOUR);
    return block;
}

TEST(a_released_graphs_memory_comes_back_once_the_device_has_passed)
{
    rig r = rig_on("sim", MANAGER(.flags = SEPARATE));
    void *stray = open_stray(&r);
    char *block = released_under_a_stray_read(&r, stray);
    assert_ptr_not_equal(alloc_on(&r, BYTES, r.a), block);
    assert_true(sim_stats_of(r.device).host_ns < HOUR);
    assert_ok(berth_sim_advance(r.device, 2 * HOUR));
    kernel_writes(&r, r.b, alloc_on(&r, BYTES, r.b), BYTES, 2);
    assert_int_equal(stats_of(&r).held_bytes, 2 * BYTES);
    close_with_stray(&r, stray);
}

TEST(a_shortage_and_a_trim_wait_for_a_released_graph)
{
    for (int trims = 0; trims < 2; trims++) {
        rig r = rig_on("sim", MANAGER(.flags = SEPARATE, .capacity_bytes = BYTES));
        void *stray = open_stray(&r);
        released_under_a_stray_read(&r, stray);
        if (trims) {
            assert_ok(berth_trim(r.manager, 0));
            assert_int_equal(stats_of(&r).held_bytes, 0);
        }
        kernel_writes(&r, r.a, alloc_on(&r, BYTES, r.a), BYTES, 2);
        close_with_stray(&r, stray);
    }
}

static berth_status (*plain_fence_record)(void *context, void *fence, void *stream);
static const rig *overtaker;
static berth_buffer made_meanwhile;

/* The pool is unlocked during a device's call, so another thread could do this. */
static berth_status make_a_buffer_and_record(void *context, void *fence, void *stream)
{
    const rig *r = overtaker;
    overtaker = NULL;
    if (r != NULL) {
        assert_ok(berth_buffer_create(r->manager, BYTES, WITH(.stream = r->a), &made_meanwhile));
    }
    return plain_fence_record(context, fence, stream);
}

TEST(a_dropped_buffer_is_gone_before_another_thread_can_take_its_room)
{
    rig r = rig_on_sim(SIM(), MANAGER(.flags = SEPARATE));
    berth_access first = {0};
    assert_ok(berth_buffer_create(r.manager, BYTES, NULL, &first.buffer));
    assert_ok(berth_acquire(r.manager, &first, 1, NULL));
    assert_ok(berth_note_use(r.manager, first.address, r.a));
    assert_ok(berth_release(r.manager, &first, 1));
    plain_fence_record = r.device->table.fence_record;
    r.device->table.fence_record = make_a_buffer_and_record;
    overtaker = &r;
    assert_ok(berth_buffer_drop(r.manager, first.buffer));
    assert_ok(berth_manager_check(r.manager));
    berth_access second = {made_meanwhile};
    assert_ok(berth_acquire(r.manager, &second, 1, r.a));
    assert_ptr_equal(second.address, first.address);
    assert_ok(berth_release(r.manager, &second, 1));
    rig_close(&r);
}

static void use_and_free_in_a_scope(const rig *r, berth_stream *user)
{
    const berth_field field = {.id = 2, .bytes = BYTES};
    void *block = NULL;
    assert_ok(
        berth_scope_open(r->manager, 0, 1, &field, 1, SIZED(berth_scope_options, .stream = r->a)));
    assert_ok(berth_field_take(r->manager, 0, field.id, BYTES, user, &block));
    kernel_writes(r, user, block, BYTES, 1);
    assert_ok(berth_scope_end_step(r->manager, 0));
}

static void use_and_free_in_a_graph(const rig *r, berth_stream *user)
{
    void *block = NULL;
    assert_ok(berth_graph_memory_alloc(r->manager, 1, BERTH_MEMORY_DYNAMIC, BYTES,
                                       WITH(.stream = r->a), &block));
    assert_ok(berth_note_use(r->manager, block, user));
    kernel_writes(r, user, block, BYTES, 1);
    assert_ok(berth_graph_memory_release(r->manager, 1, BERTH_MEMORY_DYNAMIC));
}

static const void *vanished;

static berth_status record_unless_vanished(void *context, void *fence, void *stream)
{
    assert_ptr_not_equal(stream, vanished);
    return plain_fence_record(context, fence, stream);
}

TEST(a_stream_that_may_vanish_is_not_called_after_the_free_of_its_last_block)
{
    void (*const owners[])(const rig *, berth_stream *) = {use_and_free_in_a_scope,
                                                           use_and_free_in_a_graph};
    for (size_t i = 0; i < BERTH_COUNT(owners); i++) {
        rig r = rig_on_sim(SIM(), MANAGER(.flags = SEPARATE));
        char *later = alloc_on(&r, BYTES, r.a);
        void *native = open_stray(&r);
        berth_stream *user = NULL;
        assert_ok(berth_stream_wrap(r.manager, native, BERTH_STREAM_MAY_VANISH, &user));
        owners[i](&r, user);
        vanished = native;
        plain_fence_record = r.device->table.fence_record;
        r.device->table.fence_record = record_unless_vanished;
        assert_ok(berth_free_on(r.manager, later, r.b));
        assert_ok(berth_trim(r.manager, 0));
        assert_int_equal(stats_of(&r).held_bytes, 0);
        close_with_stray(&r, native);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stream_keeps_its_memory_while_any_work_may_use_it),
        cmocka_unit_test(memory_passes_on_with_no_wait_once_all_work_is_seen_done),
        cmocka_unit_test(a_shortage_or_a_trim_waits_for_the_whole_device),
        cmocka_unit_test(work_after_the_free_does_not_hold_a_noted_block_back),
        cmocka_unit_test(a_stream_that_is_held_up_does_not_hide_the_blocks_of_others),
        cmocka_unit_test(a_burst_is_given_back_once_its_work_is_done_and_not_waited_for),
        cmocka_unit_test(a_plan_is_entered_when_the_device_is_idle_and_keeps_streams_apart),
        cmocka_unit_test(a_plan_makes_no_stream_wait_where_growth_is_preferred),
        cmocka_unit_test(random_programs_that_torch_forgives_are_right_and_wait_only_when_short),
        cmocka_unit_test(swapping_is_refused_with_separate_streams),
        cmocka_unit_test(sleep_waits_for_a_stray_read),
        cmocka_unit_test(a_new_stream_does_not_get_a_destroyed_ones_memory),
        cmocka_unit_test(a_released_graphs_memory_comes_back_once_the_device_has_passed),
        cmocka_unit_test(a_shortage_and_a_trim_wait_for_a_released_graph),
        cmocka_unit_test(a_dropped_buffer_is_gone_before_another_thread_can_take_its_room),
        cmocka_unit_test(a_stream_that_may_vanish_is_not_called_after_the_free_of_its_last_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
