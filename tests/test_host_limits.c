/* The host device under limits of the process: windows, and pages that the kernel will not move.
 * Each case runs in a child, which prints the line of a check that fails. */
#include "base/process.h"
#include "support/paging.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HUGE_PAGE (2 * MIB)
#define BLOCK_BYTES (4 * HUGE_PAGE)
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            dprintf(STDOUT_FILENO, "line %d: %s", __LINE__, berth_last_error());                   \
            return 1;                                                                              \
        }                                                                                          \
    } while (0)

static uint64_t used_bytes(int resource)
{
    berth_process_file statm = {0};
    berth_process_usage usage = berth_process_measure(&statm);
    berth_process_file_close(&statm);
    return resource == RLIMIT_AS ? usage.address_bytes : usage.data_bytes;
}

static void leave_room(int resource, int64_t bytes)
{
    struct rlimit limit;
    getrlimit(resource, &limit);
    limit.rlim_cur = used_bytes(resource) + (uint64_t)bytes;
    setrlimit(resource, &limit);
}

static bool refuses_moves;
static bool moves_half;  /* and then fails, as Linux may from 6.17 on */
static bool shows_zeros; /* a page that has lost half of its frame has been opened */
static unsigned moves;
static unsigned moves_until_full; /* after so many, the process has no room left; 0 for never */
static int full_resource;

#if !IS_SANITIZED
static const volatile char *half_moved;

/* The library is linked statically, so it calls this. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
void *mremap(void *from, size_t bytes, size_t new_bytes, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    void *to = (flags & MREMAP_FIXED) != 0 ? va_arg(arguments, void *) : NULL;
    va_end(arguments);
    moves += to != NULL;
    if (to != NULL && refuses_moves) {
        munmap(to, new_bytes); /* as the kernel may have, by the time that it fails */
        errno = ENOMEM;
        return MAP_FAILED;
    }
    if (to != NULL && moves_half) {
        syscall(SYS_mremap, from, bytes / 2, bytes / 2, flags, to);
        half_moved = from;
        errno = ENOMEM;
        return MAP_FAILED;
    }
    long moved = syscall(SYS_mremap, from, bytes, new_bytes, flags, to);
    if (to != NULL && moves_until_full != 0 && --moves_until_full == 0) {
        leave_room(full_resource, -2 * (int64_t)HUGE_PAGE);
    }
    return berth_pointer((uint64_t)moved);
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int mprotect(void *start, size_t bytes, int protection)
{
    int result = (int)syscall(SYS_mprotect, start, bytes, protection);
    shows_zeros |=
        result == 0 && start == half_moved && protection != PROT_NONE && *half_moved == 0;
    return result;
}
#endif

typedef struct setting {
    int resource;
    bool has_windows;
    int64_t room_bytes;
} setting;

/* A block of whole pages at the start of a reservation, which has as much room again behind it. */
typedef struct mapped_run {
    const berth_device_table *table;
    void *context;
    char *from, *to;
    uint64_t handles[BLOCK_BYTES / HUGE_PAGE];
    berth_handle_run run;
} mapped_run;

static bool map_run(mapped_run *m, bool has_windows)
{
    berth_device *device = NULL;
    void *base = NULL;
    if (has_windows) {
        leave_room(RLIMIT_AS, 256 * MIB);
    }
    if (berth_device_open("host", &device) != BERTH_OK) {
        return false;
    }
    *m = (mapped_run){berth_device_get_table(device), berth_device_get_context(device)};
    m->run = (berth_handle_run){m->handles, BERTH_COUNT(m->handles), HUGE_PAGE};
    if (m->table->reserve(m->context, 64 * GIB, &base) != BERTH_OK ||
        m->table->map(m->context, base, &m->run) != BERTH_OK) {
        return false;
    }
    m->from = base;
    m->to = m->from + 2 * BLOCK_BYTES;
    fill_words(m->from, BLOCK_BYTES, 1);
    return true;
}

static berth_status move_run(const mapped_run *m)
{
    return m->table->remap(m->context, m->from, m->to, &m->run);
}

/* The bytes are all at one address, and can be written. */
static int check_outcome(const mapped_run *m, berth_status status)
{
    char *block = status == BERTH_OK ? m->to : m->from;
    CHECK(has_words(block, BLOCK_BYTES, 1));
    fill_words(block, BLOCK_BYTES, 2);
    CHECK(m->table->unmap(m->context, block, &m->run) == BERTH_OK);
    return 0;
}

static void run_case(int (*function)(void *), setting is)
{
    NEEDS_PLAIN_MEMORY();
    ending end = in_child(function, &is);
    if (end.status != 0) {
        fail_msg("resource %d, windows %d, room %" PRId64 ": status %d, %s", is.resource,
                 is.has_windows, is.room_bytes, end.status, end.output);
    }
}

static void run_under_each_limit(int (*function)(void *), int64_t room_bytes)
{
    for (int has_windows = 0; has_windows < 2; has_windows++) {
        run_case(function, (setting){RLIMIT_AS, has_windows, room_bytes});
        run_case(function, (setting){RLIMIT_DATA, has_windows, room_bytes});
    }
}

static int move_split_pages(void *argument)
{
    const setting *is = argument;
    mapped_run m;
    CHECK(map_run(&m, is->has_windows));
    CHECK(madvise(m.from + 256 * KIB, 128 * KIB, MADV_DONTDUMP) == 0);
    leave_room(is->resource, is->room_bytes);
    berth_status status = move_run(&m);
    CHECK(status == BERTH_OK ||
          (status == BERTH_ERR_NO_MEMORY && is->room_bytes < 4 * (int64_t)MIB));
    return check_outcome(&m, status);
}

TEST(a_split_page_keeps_its_bytes_however_little_room_is_left)
{
    for (int64_t kib = -1024; kib <= 4096; kib += 512) {
        run_under_each_limit(move_split_pages, kib * 1024);
    }
}

static int move_by_copying(void *argument)
{
    const setting *is = argument;
    mapped_run m;
    CHECK(map_run(&m, is->has_windows));
    leave_room(is->resource, is->room_bytes);
    refuses_moves = true;
    CHECK(move_run(&m) == BERTH_OK);
    return check_outcome(&m, BERTH_OK);
}

TEST(pages_that_the_kernel_will_not_move_are_copied)
{
    run_under_each_limit(move_by_copying, 4 * MIB);
}

static int move_one_mapping(void *argument)
{
    const setting *is = argument;
    mapped_run m;
    CHECK(map_run(&m, is->has_windows));
    leave_room(is->resource, is->room_bytes);
    CHECK(move_run(&m) == BERTH_OK && moves == 1);
    return check_outcome(&m, BERTH_OK);
}

TEST(pages_of_one_mapping_move_in_one_call)
{
    run_under_each_limit(move_one_mapping, 2 * BLOCK_BYTES);
}

static int lose_the_room_half_way(void *argument)
{
    const setting *is = argument;
    mapped_run m;
    CHECK(map_run(&m, is->has_windows));
    /* The first two pages become a mapping each, so that they move one at a time. */
    CHECK(madvise(m.from + HUGE_PAGE, HUGE_PAGE, MADV_DONTDUMP) == 0);
    full_resource = is->resource;
    moves_until_full = 2;
    CHECK(move_run(&m) == BERTH_ERR_NO_MEMORY);
    return check_outcome(&m, BERTH_ERR_NO_MEMORY);
}

TEST(a_move_is_undone_even_if_others_have_taken_all_room_meanwhile)
{
    run_under_each_limit(lose_the_room_half_way, 0);
}

static int move_onto_a_foreign_mapping(void *argument)
{
    (void)argument;
    mapped_run m;
    CHECK(map_run(&m, true));
    char *foreign = m.to + 2 * HUGE_PAGE + 64 * KIB;
    CHECK(mmap(foreign, 64 * KIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) ==
          foreign);
    fill_words(foreign, 64 * KIB, 9);
    CHECK(m.table->map(m.context, m.to, &m.run) == BERTH_ERR_DEVICE);
    CHECK(move_run(&m) == BERTH_ERR_DEVICE);
    CHECK(has_words(foreign, 64 * KIB, 9));
    return check_outcome(&m, BERTH_ERR_DEVICE);
}

TEST(nothing_is_mapped_over_anothers_mapping_in_a_window)
{
    run_case(move_onto_a_foreign_mapping, (setting){RLIMIT_AS, true});
}

static int reuse_idle_pages(void *argument)
{
    const setting *is = argument;
    if (is->has_windows) {
        leave_room(RLIMIT_AS, 256 * MIB);
    }
    berth_manager *manager = NULL;
    void *blocks[4];
    CHECK(berth_manager_create(MANAGER(.capacity_bytes = 4 * BLOCK_BYTES), &manager) == BERTH_OK);
    for (size_t i = 0; i < 4; i++) {
        CHECK(berth_alloc(manager, BLOCK_BYTES, NULL, &blocks[i]) == BERTH_OK);
        fill_words(blocks[i], BLOCK_BYTES, i);
    }
    CHECK(berth_free(manager, blocks[0]) == BERTH_OK && berth_free(manager, blocks[2]) == BERTH_OK);
    leave_room(is->resource, is->room_bytes);
    CHECK(berth_alloc(manager, 2 * BLOCK_BYTES, NULL, &blocks[0]) == BERTH_OK);
    fill_words(blocks[0], 2 * BLOCK_BYTES, 0);
    CHECK(has_words(blocks[1], BLOCK_BYTES, 1) && has_words(blocks[3], BLOCK_BYTES, 3));
    CHECK(berth_manager_check(manager) == BERTH_OK);
    return 0;
}

TEST(idle_pages_serve_a_request_with_no_room_for_a_move)
{
    run_under_each_limit(reuse_idle_pages, 512 * KIB);
}

/* There are more registered blocks than windows. */
static int register_and_sleep(void *argument)
{
    const setting *is = argument;
    leave_room(is->resource, is->room_bytes);
    berth_manager *manager = NULL;
    void *registered[40];
    void *sleeper = NULL;
    berth_tag tag = 0;
    CHECK(berth_manager_create(MANAGER(.flags = BERTH_MANAGER_RELEASE_IDLE), &manager) == BERTH_OK);
    for (size_t i = 0; i < BERTH_COUNT(registered); i++) {
        CHECK(berth_alloc_registered(manager, MIB, &registered[i]) == BERTH_OK);
        fill_words(registered[i], 4 * KIB, i);
    }
    CHECK(berth_tag_get(manager, "weights", &tag) == BERTH_OK &&
          berth_tag_allow_sleep(manager, tag) == BERTH_OK);
    for (size_t i = 0; i < 2; i++) {
        CHECK(berth_alloc_with(manager, BLOCK_BYTES, WITH(.tag = tag), &sleeper) == BERTH_OK);
        fill_words(sleeper, BLOCK_BYTES, 7);
        CHECK(berth_sleep(manager, tag, 0) == BERTH_OK && berth_trim(manager, 0) == BERTH_OK);
        CHECK(berth_wake(manager, tag) == BERTH_OK && has_words(sleeper, BLOCK_BYTES, 7));
        CHECK(berth_free(manager, sleeper) == BERTH_OK);
        for (size_t r = i; r < BERTH_COUNT(registered); r += 2) {
            CHECK(has_words(registered[r], 4 * KIB, r) &&
                  berth_free(manager, registered[r]) == BERTH_OK);
        }
        CHECK(berth_trim(manager, 0) == BERTH_OK);
    }
    CHECK(berth_manager_check(manager) == BERTH_OK);
    return 0;
}

TEST(registered_and_sleeping_blocks_keep_their_bytes_under_a_limit)
{
    run_case(register_and_sleep, (setting){RLIMIT_AS, true, 600 * MIB});
    run_case(register_and_sleep, (setting){RLIMIT_DATA, false, 600 * MIB});
}

static int page_a_block(void *argument)
{
    const setting *is = argument;
    leave_room(is->resource, is->room_bytes);
    berth_manager *manager = NULL;
    void *block = NULL;
    CHECK(berth_manager_create(MANAGER(.capacity_bytes = 2 * MIB + 64 * PAGE), &manager) ==
          BERTH_OK);
    CHECK(berth_paging_enable(manager, PAGING()) == BERTH_OK);
    CHECK(berth_alloc(manager, BLOCK_BYTES, NULL, &block) == BERTH_OK);
    fill_words(block, BLOCK_BYTES, 5);
    CHECK(has_words(block, BLOCK_BYTES, 5));
    berth_manager_destroy(manager);
    return 0;
}

TEST(the_pagers_records_fit_under_a_limit)
{
    run_case(page_a_block, (setting){RLIMIT_DATA, false, 200 * MIB});
    run_case(page_a_block, (setting){RLIMIT_AS, true, 600 * MIB});
}

static int move_half_of_a_frame(__attribute__((unused)) void *argument)
{
    rig r = rig_paging(48, NULL);
    char *first = alloc_on(&r, 48 * PAGE, NULL);
    memset(first, 7, 48 * PAGE);
    moves_half = true;
    unsigned moves_before = moves;
    char *second = alloc_filled(&r, 16 * PAGE, 2);
    moves_half = false;
    CHECK(moves > moves_before && !shows_zeros);
    CHECK(has_words(second, 16 * PAGE, 2));
    CHECK(first[0] == 7 && memcmp(first, first + 1, 48 * PAGE - 1) == 0);
    return 0;
}

TEST(a_page_whose_frame_has_moved_in_part_is_not_opened_again)
{
    run_case(move_half_of_a_frame, (setting){0});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_split_page_keeps_its_bytes_however_little_room_is_left),
        cmocka_unit_test(pages_that_the_kernel_will_not_move_are_copied),
        cmocka_unit_test(pages_of_one_mapping_move_in_one_call),
        cmocka_unit_test(a_move_is_undone_even_if_others_have_taken_all_room_meanwhile),
        cmocka_unit_test(nothing_is_mapped_over_anothers_mapping_in_a_window),
        cmocka_unit_test(idle_pages_serve_a_request_with_no_room_for_a_move),
        cmocka_unit_test(registered_and_sleeping_blocks_keep_their_bytes_under_a_limit),
        cmocka_unit_test(the_pagers_records_fit_under_a_limit),
        cmocka_unit_test(a_page_whose_frame_has_moved_in_part_is_not_opened_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
