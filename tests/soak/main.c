/* Runs worlds, seed after seed, or sweeps faults through them.
 *
 *   soak [--seed FIRST] [--seeds N] [--seconds N] [--steps N | --sweep] */
#include "page/pager.h"
#include "soak/world.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define LEAST_STEPS_TO_BE_FLAT 400
#define STEPS_PER_GAUGING 5
#define SWEPT_ACTS 50
#define SWEPT_STEPS 3

typedef struct options {
    uint64_t seed, seeds, steps, seconds, sweeps;
} options;

/* Each gauge's peak in the last quarter of the steps is compared with that of the first half. Plans
 * and children come and go, and can double it. */
static void check_flat(world *w, const uint64_t *early, const uint64_t *late)
{
    printf("%s%s, %zu threads; early and late", w->is.is_sim ? "sim" : "host",
           w->is.is_paging ? " with paging" : "", w->is.actors);
    for (size_t i = 0; i < GAUGES; i++) {
        printf("%s %" PRIu64 " and %" PRIu64 " %s", i == 0 ? ":" : ",", early[i], late[i],
               gauges[i].name);
        if (late[i] > 2 * early[i] + gauges[i].slack) {
            complain(w, "there are ever more %s", gauges[i].name);
        }
    }
    putchar('\n');
}

static bool soak(uint64_t seed, uint64_t steps, tally *sum)
{
    world *w = world_open(setting_of(seed));
    steps = w->is.page == SMALL_PAGE ? steps : 1 + steps / 64;
    uint64_t early[GAUGES] = {0};
    uint64_t late[GAUGES] = {0};
    if (steps >= LEAST_STEPS_TO_BE_FLAT) {
        printf("seed %" PRIu64 ": ", seed);
        fflush(stdout);
    }
    while (w->steps < steps && w->failure[0] == '\0') {
        alarm(HANG_SECONDS);
        world_step(w);
        uint64_t *peaks = w->steps <= steps / 2 ? early : w->steps > steps / 4 * 3 ? late : NULL;
        if (peaks != NULL && w->steps % STEPS_PER_GAUGING == 0) {
            raise_peaks(w, peaks);
        }
    }
    if (steps >= LEAST_STEPS_TO_BE_FLAT) {
        check_flat(w, early, late);
    }
    return world_close(w, sum);
}

/* The faults come in a program's first steps, or in those in which it learns and strays. */
static bool run_with_fault(setting is, uint64_t nth, uint64_t count, bool *is_reached, tally *sum)
{
    world *w = world_open(is);
    alarm(HANG_SECONDS);
    w->steps = is.repeats ? 6 : 0;
    if (is.is_paging) {
        fill_paged(w->actors);
    }
    world_arm(w, nth, count);
    for (int i = 0; i < (is.repeats ? 5 : SWEPT_STEPS); i++) {
        world_step(w);
    }
    *is_reached = world_disarm(w);
    uint64_t blocks = w->actors->done.blocks;
    world_step(w);
    if (w->actors->done.blocks == blocks) {
        complain(w, "the manager gives no more blocks");
    }
    return world_close(w, sum);
}

static bool is_of_disk(fault_kind kind)
{
    return kind == FILE_FAULT || kind == OPEN_FAULT;
}

static bool sweep(uint64_t seed, tally *sum)
{
    static const char *const names[] = {[HOST_FAULT] = "host allocation",
                                        [DEVICE_FAULT] = "device call",
                                        [DEVICE_FULL] = "device call, as out of memory,",
                                        [FILE_FAULT] = "transfer of a file",
                                        [OPEN_FAULT] = "opening or growing of a file",
                                        [MAPPING_FAULT] = "change of mappings"};
    setting is = setting_of(seed);
    is.is_sim |= !is.is_paging;
    is.only_swaps = false;
    is.page = SMALL_PAGE;
    is.actors = 1;
    is.acts = SWEPT_ACTS;
    is.uses_host_stream = false; /* its work still runs when the wait for it fails */
    is.capacity_bytes = 20 * SMALL_PAGE;
    is.host_limit_bytes = 14 * SMALL_PAGE;
    if (is.is_paging && !is.is_sim) {
        /* No block is paged but those that are pinned: the pool holds too little for that. */
        is.least_paged_bytes = LEAST_PAGED_BYTES;
        is.capacity_bytes = PAGER_PAGE - SMALL_PAGE;
    }
    is.capacity_bytes += is.is_paging ? BERTH_PAGER_LEAST_FRAMES * PAGER_PAGE : 0;
    is.flags &= ~(uint64_t)BERTH_MANAGER_SEPARATE_STREAMS; /* which excludes swapping */
    is.flags = (is.flags | BERTH_MANAGER_SWAP | BERTH_MANAGER_WAIT_FOR_PLANS) &
               ~(uint64_t)BERTH_MANAGER_NO_DISK;
    for (is.fault = HOST_FAULT; is.fault < FAULT_KINDS; is.fault++) {
        bool is_of_device = is.fault == DEVICE_FAULT || is.fault == DEVICE_FULL;
        if (is.is_sim ? is.fault == MAPPING_FAULT : is_of_device) {
            continue;
        }
        uint64_t nth = 0;
        for (bool is_reached = true; is_reached;) {
            nth++;
            for (int lasts = 0; lasts < 2; lasts++) {
                if (!run_with_fault(is, nth, lasts ? UINT64_MAX : 1, &is_reached, sum)) {
                    fprintf(stderr, "%s %" PRIu64 " was failed%s\n", names[is.fault], nth,
                            lasts ? ", and all later ones" : "");
                    return false;
                }
            }
        }
        printf("seed %" PRIu64 ": each %s failed, of %" PRIu64 "\n", seed, names[is.fault],
               nth - 1);
        if (nth == 1 && !is_of_disk(is.fault)) {
            fputs("that kind of call was never made\n", stderr);
            return false;
        }
        sum->faults[is.fault] += nth - 1;
    }
    return true;
}

static bool report(const tally *sum, bool wants_all)
{
    bool has_all = true;
    printf("%" PRIu64 " operations, of %" PRIu64 " calls; %s compared\n", sum->acts, sum->calls,
           berth_size_format(sum->checked_bytes).text);
#define SHOW(name)                                                                                 \
    printf("%14" PRIu64 " %s\n", sum->name, #name);                                                \
    has_all &= sum->name != 0
    FEATS(SHOW);
#if CHILD_MAY_START_THREADS
    PROCESS_FEATS(SHOW);
#endif
    if (wants_all && !has_all) {
        fputs("some of the API was never reached\n", stderr);
    }
    return has_all || !wants_all;
}

int main(int count, char **words)
{
    options o = {.seeds = UINT64_MAX, .steps = 2000, .seconds = UINT64_MAX};
    uint64_t *const targets[] = {&o.seed, &o.seeds, &o.steps, &o.seconds, &o.sweeps};
    const struct option known[] = {{"seed", 1},    {"seeds", 1}, {"steps", 1},
                                   {"seconds", 1}, {"sweep", 0}, {NULL}};
    int index = 0;
    for (int found; (found = getopt_long(count, words, "", known, &index)) != -1;) {
        if (found != 0) {
            return 2;
        }
        *targets[index] = optarg != NULL ? strtoull(optarg, NULL, 10) : 1;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    tally sum = {0};
    time_t start = time(NULL);
    uint64_t done = 0;
    for (; done < o.seeds && (uint64_t)(time(NULL) - start) < o.seconds; done++) {
        if (!(o.sweeps ? sweep(o.seed + done, &sum) : soak(o.seed + done, o.steps, &sum))) {
            return 1;
        }
    }
    bool has_swept_disk = sum.faults[FILE_FAULT] != 0 && sum.faults[OPEN_FAULT] != 0;
    if (o.sweeps && !has_swept_disk && sum.paged_in_pages == 0) {
        fputs("no transfer of a file was reached\n", stderr);
        return 1;
    }
    return report(&sum, done >= 16 && !o.sweeps) ? 0 : 1;
}
