/* Paging on the host beside its surroundings: users' files, forks, other handlers of SIGSEGV, and a
 * disk that fails. */
#include "support/paging.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define FRAMES 48
#define BYTES (100 * PAGE + 1000)

static char path[] = "/var/tmp/berth-test-XXXXXX";

static void write_file(uint64_t seed)
{
    static uint64_t words[BYTES / 8];
    fill_words(words, BYTES, seed);
    int file = open(path, O_WRONLY | O_CREAT, 0600);
    assert_int_equal(write(file, words, BYTES), BYTES);
    futimens(file, (struct timespec[]){{(time_t)seed}, {(time_t)seed}}); /* the clock is coarse */
    close(file);
}

static char *map_file(const rig *r)
{
    void *block = NULL;
    assert_ok(berth_alloc_from_file(r->manager, path, 0, BYTES, NULL, &block));
    return block;
}

TEST(a_files_pages_are_written_only_once_they_change_and_never_to_the_file)
{
    rig r = rig_paging(FRAMES, NULL);
    write_file(1);
    char *block = map_file(&r);
    assert_true(has_words(block, BYTES, 1) && has_words(block, BYTES, 1));
    assert_int_equal(paging_of(&r).written_bytes + paging_of(&r).disk_bytes, 0);
    fill_words(block, 3 * PAGE, 2);
    assert_ok(berth_paging_evict(r.manager, 0));
    assert_int_equal(paging_of(&r).written_bytes, 3 * PAGE);
    assert_true(has_words(block, 3 * PAGE, 2));
    char *again = map_file(&r);
    unlink(path);
    write_file(3);
    assert_true(has_words(again, BYTES, 1));
    void *other = NULL;
    assert_fails(berth_alloc_from_file(r.manager, path, 4096, BYTES, NULL, &other),
                 BERTH_ERR_ARGUMENT, "has 6554600 bytes");
    assert_fails(berth_alloc_from_file(r.manager, path, 1, 1, NULL, &other), BERTH_ERR_ARGUMENT,
                 "multiple");
    assert_fails(berth_alloc_from_file(r.manager, "/var/tmp", 0, 1, NULL, &other), BERTH_ERR_IO,
                 "no plain file");
    assert_ok(berth_free(r.manager, block));
    rig_close(&r);
}

/* Its frame has been another page's, and a mapped file's users count on zeros there. */
TEST(the_rest_of_a_files_last_page_is_zeros)
{
    rig r = rig_paging(FRAMES, NULL);
    write_file(1);
    const char *block = map_file(&r);
    assert_true(has_words(block, BYTES, 1));
    for (uint64_t at = BYTES; at % PAGE != 0; at++) {
        assert_int_equal(block[at], 0);
    }
    rig_close(&r);
}

static int read_changed_file(void *was_read)
{
    rig r = rig_paging(FRAMES, NULL);
    write_file(1);
    char *block = map_file(&r);
    if (*(bool *)was_read && !has_words(block, BYTES, 1)) {
        return 1;
    }
    write_file(2);
    return has_words(block, BYTES, 1);
}

TEST(a_file_that_is_written_to_gives_an_error_and_not_other_bytes)
{
    for (int was_read = 0; was_read < 2; was_read++) {
        ending end = in_child(read_changed_file, &(bool){was_read});
        assert_int_equal(end.status, STATUS_OF_FAILED_FAULT);
        assert_non_null(strstr(end.output, path));
        assert_non_null(strstr(end.output, "was written to"));
    }
}

TEST(a_child_sees_the_memory_as_at_the_fork_and_pages_by_itself)
{
    rig r = rig_paging(FRAMES, NULL);
    char *block = alloc_filled(&r, BYTES, 1);
    int go[2];
    assert_int_equal(pipe(go), 0);
    pid_t child = fork();
    if (child == 0) {
        bool is_right = read(go[0], &(char){0}, 1) == 1 && has_words(block, BYTES, 1);
        fill_words(block, BYTES, 7);
        _exit(!(is_right && has_words(block, BYTES, 7)));
    }
    for (uint64_t seed = 2; seed < 6; seed++) {
        fill_words(block, BYTES, seed);
    }
    assert_int_equal(write(go[1], "", 1), 1);
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    assert_true(has_words(block, BYTES, 5));
    /* The slots that were kept for the child serve again. */
    uint64_t disk_bytes = paging_of(&r).disk_bytes;
    fill_words(alloc_on(&r, 30 * PAGE, NULL), 30 * PAGE, 6);
    assert_int_equal(paging_of(&r).disk_bytes, disk_bytes);
    close(go[0]);
    close(go[1]);
    rig_close(&r);
}

static int blocks_interrupts(__attribute__((unused)) void *argument)
{
    sigset_t blocked;
    return pthread_sigmask(SIG_BLOCK, NULL, &blocked) != 0 || sigismember(&blocked, SIGINT);
}

TEST(a_fork_leaves_the_signal_mask_as_it_was_with_two_managers)
{
    rig first = rig_paging(FRAMES, NULL);
    rig second = rig_paging(FRAMES, NULL);
    assert_int_equal(in_child(blocks_interrupts, NULL).status, 0);
    assert_false(blocks_interrupts(NULL));
    rig_close(&second);
    rig_close(&first);
}

static char *volatile kept;
static char *volatile read_early, *volatile read_late;

static void read_in_early_handler(void)
{
    if (read_early != NULL && !has_words(read_early, BYTES, 1)) {
        _exit(1);
    }
}

static void read_in_late_handler(void)
{
    if (read_late != NULL && !has_words(read_late, BYTES, 1)) {
        _exit(1);
    }
}

__attribute__((constructor(101))) static void register_before_berth(void)
{
    pthread_atfork(read_in_early_handler, NULL, NULL);
}

static int fork_with_a_handler(void *block)
{
    rig r = rig_paging(FRAMES, NULL);
    *(char *volatile *)block = alloc_filled(&r, BYTES, 1);
    return in_child(blocks_interrupts, NULL).status;
}

TEST(a_handler_of_fork_is_served_or_is_named_if_it_came_before_berth)
{
    assert_int_equal(in_child(fork_with_a_handler, (void *)&read_late).status, 0);
    ending end = in_child(fork_with_a_handler, (void *)&read_early);
    assert_int_equal(end.status, STATUS_OF_FAILED_FAULT);
    assert_non_null(strstr(end.output, "pthread_atfork"));
}

static void exit_if_memory_is_whole(int number)
{
    _exit(has_words(kept, BYTES, 1) ? number : 0);
}

typedef enum handler { NO_HANDLER, SET_BEFORE, CHAINED } handler;

static int touch_unmapped(void *kind)
{
    signal(SIGSEGV, *(handler *)kind == SET_BEFORE ? exit_if_memory_is_whole : SIG_DFL);
    rig r = rig_paging(FRAMES, NULL);
    if (*(handler *)kind == CHAINED) {
        berth_paging_chain(&(struct sigaction){.sa_handler = exit_if_memory_is_whole}, NULL);
    }
    kept = alloc_filled(&r, BYTES, 1);
    return kept[1000 * PAGE];
}

TEST(a_real_fault_reaches_the_programs_handler_or_ends_it)
{
    assert_int_equal(in_child(touch_unmapped, &(handler){NO_HANDLER}).status, 128 + SIGSEGV);
    assert_int_equal(in_child(touch_unmapped, &(handler){SET_BEFORE}).status, SIGSEGV);
    assert_int_equal(in_child(touch_unmapped, &(handler){CHAINED}).status, SIGSEGV);
}

TEST(the_handler_is_there_only_while_a_manager_pages)
{
    struct sigaction actions[3];
    sigaction(SIGSEGV, NULL, &actions[0]);
    rig r = rig_paging(FRAMES, NULL);
    sigaction(SIGSEGV, NULL, &actions[1]);
    rig_close(&r);
    sigaction(SIGSEGV, NULL, &actions[2]);
    assert_true(actions[0].sa_handler != actions[1].sa_handler);
    assert_true(actions[0].sa_handler == actions[2].sa_handler);
}

typedef enum damage { FAILED_READS, FAILED_WRITES, MISPLACED_READS, LOST_WRITES } damage;

static int damage_all(void *user, berth_io_request *request)
{
    damage kind = *(damage *)user;
    if (request->writes != (kind == FAILED_WRITES || kind == LOST_WRITES)) {
        return 0;
    }
    request->offset ^= PAGE;
    return kind == FAILED_READS || kind == FAILED_WRITES ? EIO : 0;
}

static int use_damaged_disk(void *kind)
{
    rig r = rig_paging(FRAMES, NULL);
    tamper_with(&r, damage_all, kind);
    return has_words(alloc_filled(&r, BYTES, 1), BYTES, 1);
}

TEST(a_fault_that_cannot_be_served_goes_to_the_users_function)
{
    static const char *const causes[] = {
        "cannot be read from the swap file in /var/tmp: Input/output error",
        "cannot take another page: Input/output error", "not those that were written",
        "not those that were written"};
    for (damage kind = FAILED_READS; kind <= LOST_WRITES; kind++) {
        ending end = in_child(use_damaged_disk, &kind);
        assert_int_equal(end.status, STATUS_OF_FAILED_FAULT);
        assert_non_null(strstr(end.output, causes[kind]));
    }
}

TEST(a_capacity_whose_pages_cannot_be_saved_is_not_set)
{
    rig r = rig_paging(2 * FRAMES, NULL);
    char *block = alloc_filled(&r, 2 * FRAMES * PAGE, 1);
    tamper_with(&r, damage_all, &(damage){FAILED_WRITES});
    assert_fails(berth_manager_set_capacity(r.manager, FRAMES * PAGE), BERTH_ERR_IO, "cannot take");
    assert_int_equal(paging_of(&r).capacity_bytes, 2 * FRAMES * PAGE);
    assert_true(has_words(block, 2 * FRAMES * PAGE, 1));
    rig_close(&r);
}

static int take_over_descriptors(void *unused)
{
    (void)unused;
    rig r = rig_paging(FRAMES, NULL);
    char *block = alloc_filled(&r, BYTES, 1);
    assert_ok(berth_paging_evict(r.manager, 0));
    int own = open(path, O_RDWR | O_TRUNC);
    for (int number = own + 1; number < 1000; number++) {
        dup2(own, number);
    }
    fill_words(block, BYTES, 2);
    return 0;
}

TEST(a_file_that_takes_the_swap_files_descriptor_is_left_alone)
{
    ending end = in_child(take_over_descriptors, NULL);
    assert_int_equal(end.status, STATUS_OF_FAILED_FAULT);
    assert_non_null(strstr(end.output, "has closed Berth's descriptor"));
    struct stat file;
    assert_true(stat(path, &file) == 0 && file.st_size == 0);
}

static sem_t is_saving;

/* The pause only makes it likely that the trim comes first. */
static int save_slowly(void *user, berth_io_request *request)
{
    (void)user, (void)request;
    sem_post(&is_saving);
    usleep(100000);
    return 0;
}

static void *evict_all(void *manager)
{
    berth_paging_evict(manager, 0);
    return NULL;
}

TEST(a_trim_gives_back_a_page_that_was_freed_while_it_was_saved)
{
    rig r = rig_paging(FRAMES, NULL);
    char *block = alloc_filled(&r, PAGE, 1);
    sem_init(&is_saving, 0, 0);
    tamper_with(&r, save_slowly, NULL);
    pthread_t evictor;
    assert_int_equal(pthread_create(&evictor, NULL, evict_all, r.manager), 0);
    assert_int_equal(sem_wait(&is_saving), 0);
    assert_ok(berth_free(r.manager, block));
    assert_ok(berth_trim(r.manager, 0));
    assert_int_equal(paging_of(&r).resident_bytes, 0);
    assert_int_equal(paging_of(&r).disk_bytes, 0);
    pthread_join(evictor, NULL);
    rig_close(&r);
}

static sem_t is_loading, may_load;

static int hold_up_first_load(void *has_held_up, berth_io_request *request)
{
    if (!request->writes && !atomic_exchange((atomic_bool *)has_held_up, true)) {
        sem_post(&is_loading);
        /* No alarm reaches a thread that waits in a fault. */
        if (sem_timedwait(&may_load, &(struct timespec){time(NULL) + 120}) != 0) {
            _exit(1);
        }
    }
    return 0;
}

static void *read_a_page(void *block)
{
    return has_words(block, PAGE, 1) ? block : NULL;
}

static int fault_beside_a_slow_load(__attribute__((unused)) void *argument)
{
    rig r = rig_paging(2 * FRAMES, NULL);
    char *blocks[] = {alloc_filled(&r, PAGE, 1), alloc_filled(&r, FRAMES * PAGE, 3),
                      alloc_filled(&r, PAGE, 2)};
    berth_announcement pin = 0;
    assert_ok(berth_announce(r.manager, &(berth_operand){blocks[1], FRAMES * PAGE}, 1,
                             SIZED(berth_announce_options, .flags = BERTH_ANNOUNCE_PIN), &pin));
    assert_ok(berth_manager_set_capacity(r.manager, FRAMES * PAGE));
    sem_init(&is_loading, 0, 0);
    sem_init(&may_load, 0, 0);
    static atomic_bool has_held_up;
    tamper_with(&r, hold_up_first_load, &has_held_up);
    pthread_t reader;
    assert_int_equal(pthread_create(&reader, NULL, read_a_page, blocks[0]), 0);
    sem_wait(&is_loading);
    bool is_right = has_words(blocks[2], PAGE, 2);
    sem_post(&may_load);
    void *result = NULL;
    pthread_join(reader, &result);
    return !is_right || result == NULL;
}

TEST(with_every_frame_pinned_a_fault_does_not_wait_for_the_load_of_another)
{
    assert_int_equal(in_child(fault_beside_a_slow_load, NULL).status, 0);
}

static int read_from_the_end(void *block)
{
    uint64_t *words = block;
    uint64_t zeros = 0;
    for (uint64_t i = BYTES / sizeof(*words); i-- > 0;) {
        zeros += words[i] == 0;
    }
    return zeros != 0;
}

TEST(advice_about_forks_does_not_follow_a_frame_into_another_block)
{
    NEEDS_PLAIN_MEMORY();
    const int advice[] = {MADV_WIPEONFORK, MADV_DONTFORK};
    for (size_t i = 0; i < BERTH_COUNT(advice); i++) {
        rig r = rig_paging(FRAMES, NULL);
        char *advised = alloc_filled(&r, FRAMES * PAGE, 1);
        assert_int_equal(madvise(advised, FRAMES * PAGE, advice[i]), 0);
        assert_int_equal(in_child(read_from_the_end, alloc_filled(&r, BYTES, 2)).status, 0);
        rig_close(&r);
    }
}

static size_t bytes_of_locals;

static void crash_in_handler(int number)
{
    static int runs;
    volatile char *locals = __builtin_alloca(bytes_of_locals);
    locals[0] = (char)number;
    if (++runs == 1000) {
        _exit(1);
    }
    *kept = locals[0];
}

static int crash_on_a_signal_stack(__attribute__((unused)) void *argument)
{
    const size_t guard = 64 * KIB;
    const size_t room = 256 * KIB;
    kept = mmap(NULL, guard + room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(kept, guard, PROT_NONE), 0);
    assert_int_equal(sigaltstack(&(stack_t){.ss_sp = kept + guard, .ss_size = room}, NULL), 0);
    rig_paging(FRAMES, NULL);
    berth_paging_chain(&(struct sigaction){.sa_handler = crash_in_handler}, NULL);
    return *(volatile char *)kept;
}

TEST(a_handler_that_faults_itself_ends_the_program)
{
    NEEDS_PLAIN_MEMORY();
    for (bytes_of_locals = KIB; bytes_of_locals < 64 * KIB; bytes_of_locals += 7 * KIB) {
        assert_int_equal(in_child(crash_on_a_signal_stack, NULL).status, 128 + SIGSEGV);
    }
}

int main(void)
{
    close(mkstemp(path));
    pthread_atfork(read_in_late_handler, NULL, NULL); /* before any manager is made */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_files_pages_are_written_only_once_they_change_and_never_to_the_file),
        cmocka_unit_test(the_rest_of_a_files_last_page_is_zeros),
        cmocka_unit_test(a_file_that_is_written_to_gives_an_error_and_not_other_bytes),
        cmocka_unit_test(a_child_sees_the_memory_as_at_the_fork_and_pages_by_itself),
        cmocka_unit_test(a_fork_leaves_the_signal_mask_as_it_was_with_two_managers),
        cmocka_unit_test(a_handler_of_fork_is_served_or_is_named_if_it_came_before_berth),
        cmocka_unit_test(a_capacity_whose_pages_cannot_be_saved_is_not_set),
        cmocka_unit_test(a_real_fault_reaches_the_programs_handler_or_ends_it),
        cmocka_unit_test(the_handler_is_there_only_while_a_manager_pages),
        cmocka_unit_test(a_file_that_takes_the_swap_files_descriptor_is_left_alone),
        cmocka_unit_test(a_fault_that_cannot_be_served_goes_to_the_users_function),
        cmocka_unit_test(a_trim_gives_back_a_page_that_was_freed_while_it_was_saved),
        cmocka_unit_test(with_every_frame_pinned_a_fault_does_not_wait_for_the_load_of_another),
        cmocka_unit_test(advice_about_forks_does_not_follow_a_frame_into_another_block),
        cmocka_unit_test(a_handler_that_faults_itself_ends_the_program),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failed;
}
