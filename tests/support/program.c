#include "support/program.h"

#include <stdio.h>
#include <stdlib.h>

#define MOST_PARTS 4

static void complain(program *p, const char *what)
{
    pthread_mutex_lock(&p->lock);
    if (p->failure[0] == '\0') {
        snprintf(p->failure, sizeof(p->failure), "%s; last error: %.900s", what,
                 berth_last_error());
    }
    pthread_mutex_unlock(&p->lock);
}

static bool succeeds(program *p, berth_status status)
{
    if (status != BERTH_OK && p->expects_faults) {
        p->faults++;
    } else if (status != BERTH_OK) {
        complain(p, "a call failed");
    }
    return status == BERTH_OK;
}

static void touch(program *p, berth_stream *stream, const program_block *block, bool writes,
                  uint64_t *seed)
{
    berth_sim_access access = {block->address, block->bytes, writes ? 0 : block->stamp,
                               writes ? block->stamp : 0};
    if (berth_sim_launch(p->device, berth_stream_native(stream), draw(seed, 200000), &access, 1)) {
        complain(p, "a launch failed");
    }
}

/* A block in this state, now busy, or NULL. */
static program_block *take(program *p, unsigned state, uint64_t *seed)
{
    program_block *found = NULL;
    size_t first = draw(seed, PROGRAM_BLOCKS);
    pthread_mutex_lock(&p->lock);
    for (size_t i = 0; i < PROGRAM_BLOCKS && found == NULL; i++) {
        program_block *block = &p->blocks[(first + i) % PROGRAM_BLOCKS];
        if (block->state == state) {
            block->state = SLOT_BUSY;
            found = block;
        }
    }
    pthread_mutex_unlock(&p->lock);
    return found;
}

static void put_back(program *p, program_block *block)
{
    pthread_mutex_lock(&p->lock);
    block->state = block->address != NULL ? SLOT_LIVE : SLOT_EMPTY;
    pthread_mutex_unlock(&p->lock);
}

static void enter(program *p, program_block *block, char *address, uint64_t bytes, uint64_t front)
{
    berth_block seen = {.struct_size = sizeof(seen)};
    if (berth_manager_get_block(p->manager, address, &seen) != BERTH_OK ||
        seen.requested_bytes != bytes || seen.bytes < front + bytes) {
        complain(p, "the manager describes a block wrongly");
    }
    uint64_t start = berth_address(address) - front;
    bool overlaps = false;
    pthread_mutex_lock(&p->lock);
    for (const program_block *other = p->blocks; other < p->blocks + PROGRAM_BLOCKS; other++) {
        overlaps |=
            other->address != NULL && other->start < start + seen.bytes && start < other->end;
    }
    *block = (program_block){SLOT_BUSY, address, bytes, ++p->stamps, start, start + seen.bytes};
    pthread_mutex_unlock(&p->lock);
    if (overlaps) {
        complain(p, "two live blocks overlap");
    }
}

static int by_start(const void *a, const void *b)
{
    return berth_compare(((const program_block *)a)->start, ((const program_block *)b)->start);
}

static uint64_t bytes_in_touched_pages(const program *p)
{
    program_block sorted[PROGRAM_BLOCKS];
    memcpy(sorted, p->blocks, sizeof(sorted));
    qsort(sorted, PROGRAM_BLOCKS, sizeof(*sorted), by_start);
    uint64_t bytes = 0;
    uint64_t covered = 0;
    for (size_t i = 0; i < PROGRAM_BLOCKS; i++) {
        if (sorted[i].address != NULL) {
            uint64_t end = berth_round_up(sorted[i].end, PROGRAM_PAGE);
            bytes += end - berth_max(covered, berth_round_down(sorted[i].start, PROGRAM_PAGE));
            covered = end;
        }
    }
    return bytes;
}

/* With pages, a request must fit unless too few are untouched; with segments, unless no gap does.
 */
static void judge_shortage(program *p, uint64_t alignment)
{
    const berth_device_table *table = berth_device_get_table(p->device);
    berth_shortage shortage = {.struct_size = sizeof(shortage)};
    berth_manager_get_shortage(p->manager, &shortage);
    uint64_t limit =
        p->options.capacity_bytes != 0 ? p->options.capacity_bytes : table->total_bytes;
    bool would_fit = (table->capabilities & BERTH_DEVICE_VIRTUAL_MEMORY) != 0
                         ? bytes_in_touched_pages(p) +
                                   berth_round_up(shortage.requested_bytes, PROGRAM_PAGE) +
                                   PROGRAM_PAGE <=
                               limit
                         : shortage.requested_bytes + alignment <= shortage.largest_gap_bytes;
    if (would_fit) {
        complain(p, "a request that fits was refused");
    }
}

static uint64_t draw_bytes(uint64_t *seed)
{
    static const uint64_t limits[] = {100, 1000, PROGRAM_PAGE, 3 * PROGRAM_PAGE, 12 * PROGRAM_PAGE};
    return draw(seed, limits[draw(seed, BERTH_COUNT(limits))]);
}

static berth_alloc_options draw_options(program *p, uint64_t *seed)
{
    berth_alloc_options options = {.struct_size = sizeof(options)};
    options.stream = draw(seed, 8) == 0 ? NULL : p->streams[draw(seed, PROGRAM_STREAMS)];
    if (draw(seed, 3) == 0) {
        options.alignment = draw(seed, 2) == 0 ? UINT64_C(1) << draw(seed, 15) : 0;
        options.flags = (uint32_t)(draw(seed, 2) * draw(seed, 4));
        char name[] = {(char)('a' + draw(seed, 3)), '\0'};
        succeeds(p, berth_tag_get(p->manager, draw(seed, 2) == 0 ? name : "", &options.tag));
    }
    return options;
}

static void first_write(program *p, program_block *block, berth_stream *stream, uint64_t *seed)
{
    if (stream == NULL && !succeeds(p, berth_note_use(p->manager, block->address, p->probe))) {
        block->stamp = 0;
        return;
    }
    block->writer = stream != NULL ? stream : p->probe;
    touch(p, block->writer, block, true, seed);
}

static void allocate(program *p, uint64_t *seed)
{
    program_block *blocks[MOST_PARTS];
    uint64_t sizes[MOST_PARTS];
    void *addresses[MOST_PARTS];
    size_t wanted = draw(seed, 6) == 0 ? 1 + draw(seed, MOST_PARTS) : 1;
    size_t count = 0;
    while (count < wanted && (blocks[count] = take(p, SLOT_EMPTY, seed)) != NULL) {
        sizes[count++] = draw_bytes(seed);
    }
    berth_alloc_options options = draw_options(p, seed);
    berth_status status =
        count == 1 ? berth_alloc_with(p->manager, sizes[0], &options, addresses)
                   : berth_alloc_contiguous(p->manager, sizes, count, &options, addresses);
    if (status == BERTH_ERR_NO_MEMORY && !p->expects_faults) {
        __atomic_fetch_add(&p->shortages, 1, __ATOMIC_RELAXED);
        if (p->alone) {
            judge_shortage(p, options.alignment);
        }
    }
    bool got = (status != BERTH_ERR_NO_MEMORY || p->expects_faults) && succeeds(p, status);
    uint64_t alignment = options.alignment != 0 ? options.alignment : PROGRAM_GRAIN;
    bool guarded = (options.flags & BERTH_ALLOC_COMMUNICATION) != 0;
    for (size_t i = 0; i < count; i++) {
        if (got) {
            if (berth_address(addresses[i]) % alignment != 0) {
                complain(p, "a block is not aligned");
            }
            enter(p, blocks[i], addresses[i], sizes[i],
                  i == 0 && guarded ? berth_max(alignment, PROGRAM_GRAIN) : 0);
            first_write(p, blocks[i], options.stream, seed);
        }
        put_back(p, blocks[i]);
    }
}

/* Reads the block on another stream, and says which, or NULL if that could not be set up. */
static berth_stream *read_elsewhere(program *p, const program_block *block, uint64_t *seed)
{
    berth_stream *reader = p->streams[draw(seed, PROGRAM_STREAMS)];
    if (block->stamp == 0 || !succeeds(p, berth_stream_wait(p->manager, reader, block->writer)) ||
        !succeeds(p, berth_note_use(p->manager, block->address, reader))) {
        return NULL;
    }
    touch(p, reader, block, false, seed);
    return reader;
}

static void release(program *p, program_block *block, uint64_t *seed)
{
    berth_stream *last = draw(seed, 6) == 0 ? read_elsewhere(p, block, seed) : NULL;
    if (block->writer != NULL) {
        touch(p, block->writer, block, false, seed);
    }
    /* Off the list first: another thread may get these bytes before the free returns. */
    char *address = block->address;
    pthread_mutex_lock(&p->lock);
    block->address = NULL;
    pthread_mutex_unlock(&p->lock);
    if (!succeeds(p, berth_free_on(p->manager, address, last))) {
        pthread_mutex_lock(&p->lock);
        block->address = address;
        pthread_mutex_unlock(&p->lock);
    }
}

/* The old stream's blocks stay live, and its work on them stays queued. */
static void replace_stream(program *p, uint64_t *seed)
{
    berth_stream **stream = &p->streams[draw(seed, PROGRAM_STREAMS - 1)];
    berth_stream *fresh = NULL;
    if (!succeeds(p, berth_stream_create(p->manager, &fresh))) {
        return;
    }
    if (!succeeds(p, berth_stream_destroy(p->manager, *stream))) {
        return;
    }
    for (program_block *block = p->blocks; block < p->blocks + PROGRAM_BLOCKS; block++) {
        if (block->writer == *stream) {
            block->writer = NULL;
            block->stamp = 0;
        }
    }
    *stream = fresh;
}

static void do_something_rare(program *p, uint64_t *seed)
{
    berth_stream *stream = p->streams[draw(seed, PROGRAM_STREAMS)];
    switch (draw(seed, 6)) {
    case 0:
        succeeds(p, berth_trim(p->manager, draw(seed, 64) * PROGRAM_PAGE));
        break;
    case 1:
        succeeds(p, berth_stream_sync(p->manager, stream));
        break;
    case 2:
        if (p->alone) {
            replace_stream(p, seed);
        }
        break;
    case 3:
        if (berth_manager_check(p->manager) != BERTH_OK) {
            complain(p, "an invariant is broken");
        }
        break;
    default:
        succeeds(p, berth_step(p->manager));
    }
}

void program_run(program *p, uint64_t seed, unsigned operations)
{
    uint64_t allocs_in_100 = 50;
    for (unsigned i = 0; i < operations; i++) {
        /* Phases that fill memory and phases that empty it. */
        allocs_in_100 = i % 256 == 255 ? 15 + draw(&seed, 50) : allocs_in_100;
        uint64_t choice = draw(&seed, 100);
        program_block *block = NULL;
        if (choice < allocs_in_100) {
            allocate(p, &seed);
        } else if (choice >= 95) {
            do_something_rare(p, &seed);
        } else if ((block = take(p, SLOT_LIVE, &seed)) != NULL) {
            if (choice >= 88) {
                read_elsewhere(p, block, &seed);
            } else {
                release(p, block, &seed);
            }
            put_back(p, block);
        }
    }
}

berth_device *program_device(uint64_t sim_flags, uint64_t total_bytes)
{
    berth_device *device = NULL;
    assert_ok(berth_sim_create(SIM(.flags = sim_flags, .granularity = PROGRAM_PAGE,
                                   .alignment = PROGRAM_GRAIN, .total_bytes = total_bytes,
                                   .max_reserve_bytes = 256 * PROGRAM_PAGE),
                               &device));
    return device;
}

void program_open(program *p, berth_device *device, const berth_manager_options *options)
{
    *p = (program){.device = device, .options = *options, .alone = true};
    p->options.device = device;
    pthread_mutex_init(&p->lock, NULL);
    assert_ok(berth_manager_create(&p->options, &p->manager));
    for (size_t i = 0; i < PROGRAM_STREAMS - 1; i++) {
        assert_ok(berth_stream_create(p->manager, &p->streams[i]));
    }
    assert_ok(berth_device_get_table(device)->stream_create(berth_device_get_context(device),
                                                            &p->vanishing));
    assert_ok(berth_stream_wrap(p->manager, p->vanishing, BERTH_STREAM_MAY_VANISH,
                                &p->streams[PROGRAM_STREAMS - 1]));
    assert_ok(berth_stream_wrap(p->manager, NULL, 0, &p->probe));
}

void program_check(program *p)
{
    assert_string_equal(p->failure, "");
    assert_ok(berth_sim_check(p->device));
    assert_ok(berth_manager_check(p->manager));
    uint64_t blocks = 0;
    uint64_t bytes = 0;
    for (const program_block *block = p->blocks; block < p->blocks + PROGRAM_BLOCKS; block++) {
        blocks += block->address != NULL;
        bytes += block->address != NULL ? block->end - block->start : 0;
    }
    berth_stats stats = stats_of(&(rig){.manager = p->manager});
    berth_sim_stats sim = sim_stats_of(p->device);
    assert_int_equal(stats.live_blocks, blocks);
    assert_int_equal(stats.live_bytes, bytes);
    assert_int_equal(stats.held_bytes, sim.held_bytes);
    assert_true(stats.capacity_bytes == 0 || sim.peak_held_bytes <= stats.capacity_bytes);
}

void program_close(program *p)
{
    uint64_t seed = 0;
    p->expects_faults = false;
    for (program_block *block = p->blocks; block < p->blocks + PROGRAM_BLOCKS; block++) {
        if (block->address != NULL) {
            release(p, block, &seed);
        }
    }
    assert_ok(berth_device_get_table(p->device)->stream_destroy(berth_device_get_context(p->device),
                                                                p->vanishing));
    assert_ok(berth_trim(p->manager, 0));
    program_check(p);
    assert_int_equal(sim_stats_of(p->device).held_bytes, 0);
    berth_manager_destroy(p->manager);
    assert_ok(berth_sim_check(p->device));
    assert_int_equal(sim_stats_of(p->device).objects, 0);
    pthread_mutex_destroy(&p->lock);
}
