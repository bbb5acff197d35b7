/* A device: its table, and the context that the entries take. */
#ifndef BERTH_DEVICE_DEVICE_H
#define BERTH_DEVICE_DEVICE_H
#include "base/common.h"

#include <berth/device.h>

struct berth_device {
    berth_device_table table;
    void *context;
    char name[128];
};

berth_status berth_host_open(berth_device **out);
berth_status berth_cuda_open(int ordinal, berth_device **out);

static inline bool berth_device_can(const berth_device *device, uint64_t capability)
{
    return (device->table.capabilities & capability) != 0;
}

static inline uint64_t berth_run_bytes(const berth_handle_run *run)
{
    return run->count * run->handle_bytes;
}

#endif
