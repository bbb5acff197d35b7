/* Paging where the system refuses something: it works all the same, or says why not. Each case is a
 * child, whose seccomp filter or limit ends with it. */
#include "core/core.h"
#include "support/paging.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#define FRAMES 48
#define BYTES (200 * PAGE)
#define NOBODY 65534
#define STATUS_OF_SKIP 77
#define MOST_MAPPINGS_TO_FILL 1100000

static void leave(int status, const char *text)
{
    dprintf(STDOUT_FILENO, "%s", text);
    _exit(status);
}

static void require(bool holds, const char *what)
{
    if (!holds) {
        leave(1, what);
    }
}

/* A system call fails if the low half of that argument has all these bits. */
static void refuse(uint32_t call, size_t argument, uint32_t bits, uint32_t error)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS,
                 (uint32_t)(offsetof(struct seccomp_data, args) + argument * sizeof(uint64_t))),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, bits),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, bits, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    struct sock_fprog filter = {BERTH_COUNT(steps), steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0) {
        leave(STATUS_OF_SKIP, "this system has no seccomp filters");
    }
}

/* Also stores a token, since that is the part of the store that uses io_uring. */
static berth_swap_stats page_and_store(void)
{
    rig r = rig_paging(FRAMES, NULL);
    char *block = alloc_filled(&r, BYTES, 1);
    require(has_words(block, BYTES, 1), "the block has other bytes");
    require(paging_of(&r).read_bytes >= BYTES - FRAMES * PAGE, "too little was read");
    require(paging_of(&r).peak_resident_bytes <= FRAMES * PAGE, "the capacity was passed");
    static uint64_t words[1024];
    berth_token token = 0;
    berth_swap_stats stats = {.struct_size = sizeof(stats)};
    assert_ok(berth_store(r.manager, words, sizeof(words),
                          BERTH_TRANSFER_HOST_MEMORY | BERTH_TRANSFER_TO_DISK, NULL, &token));
    assert_ok(berth_token_wait(r.manager, token, NULL));
    assert_ok(berth_manager_get_swap_stats(r.manager, &stats));
    rig_close(&r);
    return stats;
}

static ending run_case(int (*function)(void *), void *argument)
{
    ending end = in_child(function, argument);
    if (end.status == STATUS_OF_SKIP) {
        print_message("%s\n", end.output);
        skip();
    }
    return end;
}

static void assert_passes(int (*function)(void *), void *argument)
{
    ending end = run_case(function, argument);
    if (end.status != 0) {
        fail_msg("the child ended with %d: %s", end.status, end.output);
    }
}

static void give_up_root(void)
{
    if (geteuid() == 0 && (setgroups(0, NULL) != 0 || setgid(NOBODY) != 0 || setuid(NOBODY) != 0)) {
        leave(STATUS_OF_SKIP, "this container has no other user than root");
    }
}

static int page_as_nobody(__attribute__((unused)) void *argument)
{
    give_up_root();
    page_and_store();
    return 0;
}

TEST(an_ordinary_user_pages)
{
    assert_passes(page_as_nobody, NULL);
}

static int page_without_io_uring(__attribute__((unused)) void *argument)
{
    refuse(SYS_io_uring_setup, 0, 0, EPERM);
    return page_and_store().disk_uses_io_uring;
}

TEST(paging_needs_no_io_uring)
{
    assert_passes(page_without_io_uring, NULL);
}

static int page_without_entering_a_ring(__attribute__((unused)) void *argument)
{
    refuse(SYS_io_uring_enter, 0, 0, EPERM);
    page_and_store();
    return 0;
}

TEST(a_ring_that_cannot_be_entered_is_done_without)
{
    assert_passes(page_without_entering_a_ring, NULL);
}

static _Alignas(BERTH_SECTOR) uint64_t stored[3 * MIB];

static void store_and_restore(const rig *r, uint64_t seed)
{
    uint32_t flags = BERTH_TRANSFER_HOST_MEMORY;
    berth_token token = 0;
    fill_words(stored, sizeof(stored), seed);
    assert_ok(berth_store(r->manager, stored, sizeof(stored), flags | BERTH_TRANSFER_TO_DISK, NULL,
                          &token));
    assert_ok(berth_token_wait(r->manager, token, NULL));
    memset(stored, 0, sizeof(stored));
    assert_ok(berth_restore(r->manager, token, stored, flags, NULL));
    assert_ok(berth_token_wait(r->manager, token, NULL));
    require(has_words(stored, sizeof(stored), seed), "the token has other bytes");
}

static int store_after_closing_low_numbers(__attribute__((unused)) void *argument)
{
    enum { LOW_NUMBERS = 100 };
    rig r = rig_on("host", MANAGER());
    store_and_restore(&r, 1);
    for (int number = STDERR_FILENO + 1; number < LOW_NUMBERS; number++) {
        dup2(STDERR_FILENO, number);
    }
    store_and_restore(&r, 2);
    rig_close(&r);
    for (int number = STDERR_FILENO + 1; number < LOW_NUMBERS; number++) {
        require(fcntl(number, F_GETFD) >= 0, "a descriptor of the program's has been closed");
    }
    return 0;
}

TEST(the_program_may_take_over_the_descriptor_of_a_ring)
{
    assert_passes(store_after_closing_low_numbers, NULL);
}

static int reserve_without_fallocate(__attribute__((unused)) void *argument)
{
    refuse(SYS_fallocate, 0, 0, EOPNOTSUPP);
    berth_file file = {0};
    struct statfs disk;
    require(berth_file_create(&file, "/var/tmp") == 0 && statfs("/var/tmp", &disk) == 0, "no file");
    uint64_t third = disk.f_bavail * (uint64_t)disk.f_bsize / 3;
    require(berth_file_reserve(file.descriptor.number, third, third) == 0, "what fits is refused");
    return berth_file_reserve(file.descriptor.number, 3 * third, third) != ENOSPC;
}

TEST(a_disk_that_reserves_nothing_is_promised_no_more_than_it_has)
{
    assert_passes(reserve_without_fallocate, NULL);
}

static int write_a_sector(berth_file *file, berth_tamper tamper)
{
    static _Alignas(BERTH_SECTOR) uint8_t sector[BERTH_SECTOR];
    return berth_file_transfer(file, (berth_io_request){true, sector, sizeof(sector)}, tamper);
}

static void *fail_a_write_back(void *file)
{
    refuse(SYS_sync_file_range, 0, 0, EIO);
    require(write_a_sector(file, (berth_tamper){0}) == EIO, "the write-back has not failed");
    return NULL;
}

static int let_another_thread_fail(void *file, __attribute__((unused)) berth_io_request *request)
{
    pthread_t thread;
    int error = pthread_create(&thread, NULL, fail_a_write_back, file);
    return error != 0 ? error : pthread_join(thread, NULL);
}

static int write_beside_a_failure(__attribute__((unused)) void *argument)
{
    refuse(SYS_fcntl, 2, O_DIRECT, EINVAL);
    berth_file file = {0};
    require(berth_file_create(&file, "/var/tmp") == 0, "no file");
    require(write_a_sector(&file, (berth_tamper){let_another_thread_fail, &file}) == EIO,
            "the failure could have been this write's");
    return write_a_sector(&file, (berth_tamper){0});
}

TEST(a_failed_write_back_fails_every_write_that_was_under_way)
{
    assert_passes(write_beside_a_failure, NULL);
}

/* As a kernel does that runs short in the middle of a move. */
static int unmap_and_refuse_moves(void *page, __attribute__((unused)) berth_io_request *request)
{
    refuse(SYS_mremap, 0, 0, ENOMEM);
    return munmap(page, PAGE);
}

static int fail_to_move_a_page_in(__attribute__((unused)) void *argument)
{
    rig r = rig_paging(FRAMES, NULL);
    char *block = alloc_filled(&r, PAGE, 1);
    assert_ok(berth_paging_evict(r.manager, 0));
    tamper_with(&r, unmap_and_refuse_moves, block);
    berth_announcement made = 0;
    require(berth_announce(r.manager, &(berth_operand){block, PAGE}, 1,
                           SIZED(berth_announce_options, .flags = BERTH_ANNOUNCE_PIN),
                           &made) == BERTH_ERR_NO_MEMORY,
            "the page has come");
    return msync(block, PAGE, MS_ASYNC);
}

TEST(a_failed_move_leaves_no_gap_for_another_mapping)
{
    NEEDS_PLAIN_MEMORY();
    assert_passes(fail_to_move_a_page_in, NULL);
}

static int page_without_direct_io(__attribute__((unused)) void *argument)
{
    refuse(SYS_fcntl, 2, O_DIRECT, EINVAL);
    return page_and_store().disk_is_direct;
}

TEST(paging_needs_no_direct_io)
{
    assert_passes(page_without_direct_io, NULL);
}

static int page_without_advice(__attribute__((unused)) void *argument)
{
    refuse(SYS_madvise, 2, MADV_HUGEPAGE, EINVAL); /* and MADV_NOHUGEPAGE, which has its bits */
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    page_and_store();
    return 0;
}

TEST(paging_needs_no_huge_pages)
{
    assert_passes(page_without_advice, NULL);
}

static int enable_on_an_old_kernel(__attribute__((unused)) void *argument)
{
    refuse(SYS_mremap, 3, MREMAP_DONTUNMAP, EINVAL);
    rig r = rig_on("host", MANAGER(.capacity_bytes = 2 * BYTES));
    require(berth_paging_enable(r.manager, PAGING()) == BERTH_ERR_UNSUPPORTED &&
                strstr(berth_last_error(), "MREMAP_DONTUNMAP, which came with Linux 5.7") != NULL,
            berth_last_error());
    require(has_words(alloc_filled(&r, BYTES, 1), BYTES, 1), "a plain block has other bytes");
    rig_close(&r);
    return 0;
}

TEST(without_mremap_dontunmap_paging_says_why_not_and_the_manager_goes_on)
{
    assert_passes(enable_on_an_old_kernel, NULL);
}

/* Makes mappings until the system refuses one, and gives `spare` of them back. */
static void leave_mappings(uint64_t spare)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *area = mmap(NULL, MOST_MAPPINGS_TO_FILL * page, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(area != MAP_FAILED, "there are no addresses");
    uint64_t made = 1;
    for (; mprotect(area + made * page, page, PROT_READ) == 0; made += 2) {
        if (made + 2 >= MOST_MAPPINGS_TO_FILL) {
            leave(STATUS_OF_SKIP, "this system allows too many mappings to reach its limit");
        }
    }
    require(munmap(area, spare * page) == 0, "the spare mappings stay");
}

/* Every other page is written, so no two neighbours have one mapping. */
static int page_with_few_mappings(void *spare)
{
    rig r = rig_paging(FRAMES, NULL);
    char *block = alloc_filled(&r, BYTES, 1);
    leave_mappings(*(const uint64_t *)spare);
    for (uint64_t at = 0; at < BYTES; at += 2 * PAGE) {
        block[at] ^= 1;
    }
    for (uint64_t at = 0; at < BYTES; at += 2 * PAGE) {
        block[at] ^= 1;
    }
    return !has_words(block, BYTES, 1);
}

TEST(near_the_limit_on_mappings_paging_works_or_names_the_limit)
{
    NEEDS_PLAIN_MEMORY();
    for (uint64_t spare = 2; spare < 2 * FRAMES; spare *= 2) {
        ending end = run_case(page_with_few_mappings, &spare);
        if (end.status != 0) {
            assert_int_equal(end.status, STATUS_OF_FAILED_FAULT);
            assert_non_null(strstr(end.output, "vm.max_map_count"));
        }
    }
    assert_passes(page_with_few_mappings, &(uint64_t){3 * FRAMES});
}

/* In RAM, the kernel hands each request to a thread of the ring's. */
static int store_with_no_more_threads(__attribute__((unused)) void *argument)
{
    give_up_root();
    rig r = rig_on("host", MANAGER(.swap_dir = "/dev/shm"));
    berth_token first = 0; /* which starts Berth's own threads, and reads nothing */
    assert_ok(berth_store(r.manager, stored, BERTH_SECTOR,
                          BERTH_TRANSFER_HOST_MEMORY | BERTH_TRANSFER_TO_DISK, NULL, &first));
    assert_ok(berth_token_wait(r.manager, first, NULL));
    setrlimit(RLIMIT_NPROC, &(struct rlimit){1, 1});
    store_and_restore(&r, 1);
    return 0;
}

TEST(a_ring_that_can_start_no_thread_is_done_without)
{
    assert_passes(store_with_no_more_threads, NULL);
}

static int refuse_straight_reads(__attribute__((unused)) void *user, berth_io_request *request)
{
    uint64_t offset = berth_address(request->memory) - berth_address(stored);
    return !request->writes && offset < sizeof(stored) ? EIO : 0;
}

static int restore_on_an_old_kernel(__attribute__((unused)) void *argument)
{
    if (IS_EMULATED || personality(UNAME26) < 0) {
        leave(STATUS_OF_SKIP, "this system cannot pass for Linux 2.6");
    }
    rig r = rig_on("host", MANAGER());
    r.manager->tiers.queue.tamper.function = refuse_straight_reads;
    store_and_restore(&r, 1);
    return 0;
}

TEST(an_old_kernel_reads_nothing_straight_into_memory_that_a_fork_copies)
{
    assert_passes(restore_on_an_old_kernel, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_ordinary_user_pages),
        cmocka_unit_test(paging_needs_no_io_uring),
        cmocka_unit_test(a_ring_that_cannot_be_entered_is_done_without),
        cmocka_unit_test(the_program_may_take_over_the_descriptor_of_a_ring),
        cmocka_unit_test(a_disk_that_reserves_nothing_is_promised_no_more_than_it_has),
        cmocka_unit_test(a_failed_write_back_fails_every_write_that_was_under_way),
        cmocka_unit_test(a_failed_move_leaves_no_gap_for_another_mapping),
        cmocka_unit_test(paging_needs_no_direct_io),
        cmocka_unit_test(paging_needs_no_huge_pages),
        cmocka_unit_test(without_mremap_dontunmap_paging_says_why_not_and_the_manager_goes_on),
        cmocka_unit_test(near_the_limit_on_mappings_paging_works_or_names_the_limit),
        cmocka_unit_test(a_ring_that_can_start_no_thread_is_done_without),
        cmocka_unit_test(an_old_kernel_reads_nothing_straight_into_memory_that_a_fork_copies)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
