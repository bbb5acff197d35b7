/* One stream produces a block, another consumes it, and neither the host nor the free waits. */
#include <berth/berth.h>

#include <stdio.h>
#include <stdlib.h>

static void check(berth_status status)
{
    if (status != BERTH_OK) {
        fprintf(stderr, "%s\n", berth_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(int argc, char **argv)
{
    berth_manager_options options = {
        .struct_size = sizeof(options),
        .device_name = argc > 1 ? argv[1] : "host",
        .capacity_bytes = 64 << 20,
    };
    berth_manager *manager = NULL;
    berth_stream *producer = NULL;
    berth_stream *consumer = NULL;
    check(berth_manager_create(&options, &manager));
    check(berth_stream_create(manager, &producer));
    check(berth_stream_create(manager, &consumer));

    /* Eight blocks of 48 MiB pass through 64 MiB: each reuse is ordered after the last reader. */
    enum { ROUNDS = 8, BYTES = 48 << 20 };
    unsigned char results[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        void *block = NULL;
        check(berth_alloc(manager, BYTES, producer, &block));
        check(berth_stream_fill(manager, producer, block, (uint8_t)round, BYTES));
        check(berth_stream_wait(manager, consumer, producer));
        check(berth_stream_copy(manager, consumer, BERTH_COPY_TO_HOST, &results[round], block, 1));
        check(berth_free_on(manager, block, consumer));
    }
    check(berth_stream_sync(manager, consumer));

    berth_stats stats = {.struct_size = sizeof(stats)};
    check(berth_manager_get_stats(manager, &stats));
    for (int round = 0; round < ROUNDS; round++) {
        printf("%d ", results[round]);
    }
    printf("in %s\n", berth_size_format(stats.peak_held_bytes).text);
    berth_manager_destroy(manager);
    return 0;
}
