/* The least that a device needs: segments. This one takes them from the C library. */
#include <berth/berth.h>

#include <stdio.h>
#include <stdlib.h>

enum { ALIGNMENT = 256 };

static berth_status segment_alloc(void *context, uint64_t bytes, void **address)
{
    (void)context;
    void *segment = bytes <= UINT32_MAX ? aligned_alloc(ALIGNMENT, bytes) : NULL;
    if (segment == NULL) {
        return berth_fail(BERTH_ERR_NO_MEMORY, "no segment of %s", berth_size_format(bytes).text);
    }
    *address = segment;
    return BERTH_OK;
}

static berth_status segment_free(void *context, void *address, uint64_t bytes)
{
    (void)context, (void)bytes;
    free(address);
    return BERTH_OK;
}

static void print_verdict(void *user, const char *check, berth_verdict verdict, const char *detail)
{
    static const char *const words[] = {"passed", "failed: ", "skipped: "};
    (void)user;
    printf("%-15s %s%s\n", check, words[verdict], detail);
}

int main(void)
{
    const berth_device_table table = {
        .struct_size = sizeof(table),
        .name = "example",
        .capabilities = BERTH_DEVICE_HOST_ACCESS,
        .granularity = 1 << 20,
        .alignment = ALIGNMENT,
        .segment_alloc = segment_alloc,
        .segment_free = segment_free,
    };
    berth_manager_options options = {.struct_size = sizeof(options)};
    berth_manager *manager = NULL;
    void *block = NULL;
    bool works = berth_device_create(&table, NULL, &options.device) == BERTH_OK &&
                 berth_device_conform(options.device, print_verdict, NULL) == BERTH_OK &&
                 berth_manager_create(&options, &manager) == BERTH_OK &&
                 berth_alloc(manager, 1000, NULL, &block) == BERTH_OK &&
                 berth_free(manager, block) == BERTH_OK;
    puts(works ? "The device works." : berth_last_error());
    berth_manager_destroy(manager);
    berth_device_destroy(options.device);
    return works ? 0 : 1;
}
