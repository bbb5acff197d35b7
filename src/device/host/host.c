#include "device/host/host.h"

#include <stdlib.h>
#include <sys/sysinfo.h>

static void host_close(void *context)
{
    berth_host *host = context;
    berth_fork_hook_remove(&host->fork_hook);
    pthread_mutex_destroy(&host->lock);
    free(host);
}

bool berth_device_is_host(const berth_device *device)
{
    return device->table.close == host_close;
}

static uint64_t memory_and_swap_bytes(void)
{
    struct sysinfo info;
    return sysinfo(&info) == 0 ? ((uint64_t)info.totalram + info.totalswap) * info.mem_unit : 0;
}

berth_status berth_host_open(berth_device **out)
{
    berth_host *host = calloc(1, sizeof(*host));
    if (host == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    pthread_mutex_init(&host->lock, NULL);
    host->fork_hook = (berth_fork_hook){.run = berth_host_on_fork, .owner = host};

    berth_device_table table = {
        .struct_size = sizeof(table),
        .name = "host",
        .capabilities = BERTH_DEVICE_HOST_ACCESS,
        .total_bytes = memory_and_swap_bytes(),
        .close = host_close,
    };
    berth_host_add_memory(&table);
    berth_host_add_streams(&table);
    berth_status status = berth_fork_hook_add(&host->fork_hook);
    if (status == BERTH_OK) {
        status = berth_device_create(&table, host, out);
    }
    if (status != BERTH_OK) {
        host_close(host);
    }
    return status;
}
