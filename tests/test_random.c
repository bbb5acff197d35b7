/* Seeded random programs against a model. BERTH_SEEDS=N runs more of them. */
#include "support/program.h"

#include <stdlib.h>

#define THREADS 4

static unsigned seed_count(void)
{
    const char *text = getenv("BERTH_SEEDS");
    return text != NULL ? (unsigned)strtoul(text, NULL, 10) : 48;
}

/* Each seed also picks the device and the options, so that every pairing of them comes up. */
static void open_for_seed(program *p, uint64_t seed)
{
    static const uint64_t capacities[] = {0, 40 * PROGRAM_PAGE, 80 * PROGRAM_PAGE,
                                          1000 * PROGRAM_PAGE};
    uint64_t capacity = capacities[seed % BERTH_COUNT(capacities)];
    bool segments = seed / 4 % 3 == 0;
    bool device_runs_out = capacity == 0 && draw(&seed, 2) == 0;
    berth_device *device = program_device(segments ? BERTH_SIM_NO_VIRTUAL_MEMORY : 0,
                                          device_runs_out ? 50 * PROGRAM_PAGE : 0);
    program_open(p, device,
                 MANAGER(.capacity_bytes = capacity, .tail_bytes = draw(&seed, 2) * 32,
                         .segment_bytes = draw(&seed, 2) * 8 * PROGRAM_PAGE,
                         .flags = draw(&seed, 4) == 0 ? BERTH_MANAGER_GROW_BEFORE_WAITING : 0));
}

typedef struct coverage {
    uint64_t shortages, remapped_bytes, stream_waits;
} coverage;

static void close_and_count(program *p, uint64_t seed, coverage *seen)
{
    if (p->failure[0] != '\0' || berth_sim_check(p->device) != BERTH_OK) {
        print_error("seed %" PRIu64 "\n", seed);
    }
    program_check(p);
    berth_stats stats = stats_of(&(rig){.manager = p->manager});
    seen->shortages += p->shortages;
    seen->remapped_bytes += stats.remapped_bytes;
    seen->stream_waits += stats.stream_waits;
    program_close(p);
    berth_device_destroy(p->device);
}

static void assert_hard_paths_ran(const coverage *seen)
{
    assert_true(seen->shortages > 100);
    assert_true(seen->remapped_bytes > 1000 * PROGRAM_PAGE);
    assert_true(seen->stream_waits > 1000);
}

TEST(one_thread)
{
    coverage seen = {0};
    for (uint64_t seed = 0; seed < seed_count(); seed++) {
        program p;
        open_for_seed(&p, seed);
        /* Under a roomy capacity, long enough to get past the careful first allocations. */
        program_run(&p, seed, seed % 16 == 7 ? 50000 : 5000);
        close_and_count(&p, seed, &seen);
    }
    assert_hard_paths_ran(&seen);
}

typedef struct worker {
    program *p;
    uint64_t seed;
    pthread_t thread;
} worker;

static void *work(void *argument)
{
    worker *self = argument;
    program_run(self->p, self->seed, 4000);
    return NULL;
}

TEST(several_threads)
{
    coverage seen = {0};
    for (uint64_t seed = 0; seed < seed_count() / 2; seed++) {
        program p;
        open_for_seed(&p, seed);
        p.alone = false;
        worker workers[THREADS];
        for (size_t i = 0; i < THREADS; i++) {
            workers[i] = (worker){&p, seed * THREADS + i};
            assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
        }
        for (size_t i = 0; i < THREADS; i++) {
            pthread_join(workers[i].thread, NULL);
        }
        close_and_count(&p, seed, &seen);
    }
    assert_hard_paths_ran(&seen);
}

static void add_address(void *user, const berth_event *event)
{
    *(uint64_t *)user += berth_address(event->address);
}

TEST(a_listener_never_changes_where_blocks_go)
{
    for (uint64_t seed = 0; seed < 8; seed++) {
        program runs[2];
        uint64_t heard = 0;
        for (size_t i = 0; i < 2; i++) {
            open_for_seed(&runs[i], seed);
            if (i == 1) {
                assert_ok(berth_manager_listen(runs[i].manager, add_address, &heard));
            }
            program_run(&runs[i], seed, seed == 7 ? 50000 : 3000);
        }
        assert_int_not_equal(heard, 0);
        for (size_t i = 0; i < PROGRAM_BLOCKS; i++) {
            assert_int_equal(runs[0].blocks[i].start, runs[1].blocks[i].start);
        }
        for (size_t i = 0; i < 2; i++) {
            close_and_count(&runs[i], seed, &(coverage){0});
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_thread),
        cmocka_unit_test(several_threads),
        cmocka_unit_test(a_listener_never_changes_where_blocks_go),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
