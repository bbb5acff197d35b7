/* The CUDA device, on the stand-in driver that this program is linked with. */
#include "cuda/stand_in.h"
#include "support/rig.h"

#include <pthread.h>
#include <stdlib.h>

#define PAGE (2 * MIB)
#define ILLEGAL_ADDRESS 700

static void assert_driver_is_clean(void)
{
    assert_int_equal(stand_in_take_violations(), 0);
    assert_int_equal(stand_in_objects(), 0);
    assert_null(stand_in_current_context());
}

static CUcontext make_current(CUdevice card)
{
    CUcontext context = NULL;
    assert_int_equal(cuDevicePrimaryCtxRetain(&context, card), 0);
    assert_int_equal(cuCtxPushCurrent_v2(context), 0);
    return context;
}

static void leave_context(CUdevice card)
{
    CUcontext context = NULL;
    assert_int_equal(cuCtxPopCurrent_v2(&context), 0);
    assert_int_equal(cuDevicePrimaryCtxRelease_v2(card), 0);
}

#define assert_violates(call)                                                                      \
    do {                                                                                           \
        assert_int_not_equal(call, 0);                                                             \
        assert_int_equal(stand_in_take_violations(), 1);                                           \
    } while (0)

TEST(the_stand_in_enforces_the_rules)
{
    CUmemAllocationProp properties = {.type = 1, .location = {1, 0}};
    CUmemAccessDesc access = {{1, 0}, BERTH_CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr start = 0;
    assert_int_equal(cuInit(0), 0);
    assert_violates(cuMemCreate(&handle, PAGE, &properties, 0));
    make_current(0);
    assert_violates(cuMemCreate(&handle, PAGE + 4096, &properties, 0));
    assert_int_equal(cuMemCreate(&handle, 2 * PAGE, &properties, 0), 0);
    assert_int_equal(cuMemAddressReserve(&start, 4 * PAGE, 0, 0, 0), 0);
    assert_violates(cuMemMap(start + 4096, 2 * PAGE, 0, handle, 0));
    assert_int_equal(cuMemMap(start, 2 * PAGE, 0, handle, 0), 0);
    assert_violates(cuMemsetD8Async(start, 1, 1, NULL));
    assert_int_equal(cuMemSetAccess(start, 2 * PAGE, &access, 1), 0);
    assert_violates(cuMemUnmap(start, PAGE));
    assert_int_equal(cuMemsetD8Async(start, 1, 1, NULL), 0);

    /* Waiting for the NULL stream with another card current waits for the wrong one. */
    make_current(1);
    assert_int_equal(cuStreamSynchronize(NULL), 0);
    leave_context(1);
    assert_violates(cuMemUnmap(start, 2 * PAGE));
    assert_int_equal(cuStreamSynchronize(NULL), 0);
    assert_int_equal(cuMemUnmap(start, 2 * PAGE), 0);
    assert_int_equal(cuMemRelease(handle), 0);
    assert_violates(cuMemAddressFree(start, 2 * PAGE));
    assert_int_equal(cuMemAddressFree(start, 4 * PAGE), 0);
    leave_context(0);
    assert_driver_is_clean();
}

TEST(cards_conform_with_and_without_virtual_memory)
{
    for (int with = 0; with < 2; with++) {
        berth_device *device = NULL;
        setenv("STAND_IN_NO_VMM", with ? "0" : "1", 1);
        assert_ok(berth_device_open(with ? "cuda:1" : "cuda", &device));
        const berth_device_table *table = berth_device_get_table(device);
        assert_int_equal((table->capabilities & BERTH_DEVICE_VIRTUAL_MEMORY) != 0, with);
        assert_int_equal(table->total_bytes, STAND_IN_CARD_BYTES);
        assert_ok(berth_device_conform(device, NULL, NULL));
        berth_device_destroy(device);
        assert_driver_is_clean();
    }
}

TEST(a_missing_card_is_a_clear_status)
{
    berth_device *device = NULL;
    assert_fails(berth_device_open("cuda:2", &device), BERTH_ERR_NO_DEVICE, "shows 2 cards");
    const char *const errors[] = {"34", "100", "803"};
    for (size_t i = 0; i < BERTH_COUNT(errors); i++) {
        setenv("STAND_IN_INIT_ERROR", errors[i], 1);
        assert_fails(berth_device_open("cuda", &device), BERTH_ERR_NO_DEVICE, errors[i]);
    }
    unsetenv("STAND_IN_INIT_ERROR");
    assert_driver_is_clean();
}

/* pytorch/pytorch#196258 */
TEST(a_trim_waits_on_the_right_card)
{
    rig r = rig_on("cuda:1", NULL);
    berth_stream *legacy = NULL;
    assert_ok(berth_stream_wrap(r.manager, NULL, 0, &legacy));
    char *block = alloc_on(&r, 32 * MIB, legacy);
    assert_ok(berth_stream_fill(r.manager, legacy, block, 1, 32 * MIB));
    assert_ok(berth_free(r.manager, block));
    CUcontext other = make_current(0);
    assert_ok(berth_trim(r.manager, 0));
    assert_int_equal(stats_of(&r).held_bytes, 0);
    assert_ptr_equal(stand_in_current_context(), other);
    leave_context(0);
    rig_close(&r);
    assert_driver_is_clean();
}

/* ggml-org/llama.cpp#29142 */
TEST(a_refused_reservation_is_no_failure)
{
    const char *const settings[][2] = {{"STAND_IN_MAX_RESERVE", "1073741824"},
                                       {"STAND_IN_NO_VMM", "1"}};
    for (size_t i = 0; i < BERTH_COUNT(settings); i++) {
        setenv(settings[i][0], settings[i][1], 1);
        rig r = rig_on("cuda", NULL);
        for (int k = 0; k < 3; k++) {
            char *last = alloc_on(&r, 512 * MIB, r.a) + 512 * MIB - 1;
            assert_ok(berth_stream_fill(r.manager, r.a, last, 7, 1));
            assert_filled(&r, r.a, last, 1, 7);
        }
        rig_close(&r);
        unsetenv(settings[i][0]);
        assert_driver_is_clean();
    }
}

TEST(a_small_segment_is_aligned)
{
    rig r =
        rig_on("cuda", MANAGER(.flags = BERTH_MANAGER_NO_VIRTUAL_MEMORY, .capacity_bytes = MIB));
    assert_int_equal(berth_address(alloc_on(&r, 1, r.a)) % 512, 0);
    rig_close(&r);
    assert_driver_is_clean();
}

/* Every call that a remap makes fails in turn. */
TEST(a_failing_driver_loses_nothing)
{
    rig r = rig_on("cuda", MANAGER(.capacity_bytes = 7 * PAGE));
    uint64_t skip = 0;
    for (bool reached = true; reached; skip++) {
        assert_ok(berth_trim(r.manager, 0));
        char *idle = alloc_on(&r, 3 * PAGE, r.a);
        char *kept = alloc_on(&r, PAGE, r.a);
        assert_ok(berth_stream_fill(r.manager, r.a, idle, 1, 1));
        assert_ok(berth_stream_fill(r.manager, r.a, kept, 2, PAGE));
        assert_ok(berth_free(r.manager, idle));
        void *block = NULL;
        stand_in_inject(skip, 1, ILLEGAL_ADDRESS);
        berth_status status = berth_alloc(r.manager, 6 * PAGE, r.b, &block);
        reached = stand_in_inject(0, 0, 0) == 0;
        if (reached) {
            assert_fails(status, BERTH_ERR_DEVICE, "CUDA error 700");
            block = alloc_on(&r, 6 * PAGE, r.b);
        }
        assert_ok(berth_stream_fill(r.manager, r.b, block, 3, 6 * PAGE));
        assert_filled(&r, r.a, kept, PAGE, 2);
        assert_ok(berth_free(r.manager, block));
        assert_ok(berth_free(r.manager, kept));
    }
    assert_true(skip > 12);
    rig_close(&r);
    assert_driver_is_clean();
}

static void *free_and_trim(void *user)
{
    rig *r = user;
    void *block = NULL;
    bool fine = berth_alloc(r->manager, 8 * MIB, r->b, &block) == BERTH_OK &&
                berth_free(r->manager, block) == BERTH_OK && berth_trim(r->manager, 0) == BERTH_OK;
    return fine ? r : NULL;
}

TEST(several_cards_serve_threads_that_have_no_context)
{
    rig cards[] = {rig_on("cuda:0", NULL), rig_on("cuda:1", NULL)};
    pthread_t threads[2];
    for (size_t i = 0; i < 2; i++) {
        assert_int_equal(pthread_create(&threads[i], NULL, free_and_trim, &cards[i]), 0);
    }
    for (size_t i = 0; i < 2; i++) {
        void *result = NULL;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    rig_close(&cards[0]);
    rig_close(&cards[1]);
    assert_driver_is_clean();
}

/* Last, since the driver's objects are never given back. */
TEST(frees_succeed_once_the_driver_has_shut_down)
{
    rig r = rig_on("cuda", NULL);
    berth_stream *foreign = NULL;
    assert_ok(berth_stream_wrap(r.manager, NULL, BERTH_STREAM_MAY_VANISH, &foreign));
    char *block = alloc_on(&r, MIB, foreign);
    stand_in_inject(0, UINT64_MAX, BERTH_CU_ERROR_DEINITIALIZED);
    assert_ok(berth_free(r.manager, block));
    assert_ok(berth_trim(r.manager, 0));
    rig_close(&r);
    assert_int_equal(stand_in_take_violations(), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_stand_in_enforces_the_rules),
        cmocka_unit_test(cards_conform_with_and_without_virtual_memory),
        cmocka_unit_test(a_missing_card_is_a_clear_status),
        cmocka_unit_test(a_trim_waits_on_the_right_card),
        cmocka_unit_test(a_refused_reservation_is_no_failure),
        cmocka_unit_test(a_small_segment_is_aligned),
        cmocka_unit_test(a_failing_driver_loses_nothing),
        cmocka_unit_test(several_cards_serve_threads_that_have_no_context),
        cmocka_unit_test(frees_succeed_once_the_driver_has_shut_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
