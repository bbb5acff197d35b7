/* The host device: each half fills in its own entries of the table. */
#ifndef BERTH_DEVICE_HOST_H
#define BERTH_DEVICE_HOST_H
#include "base/fork.h"
#include "device/device.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct berth_host {
    atomic_uint_fast64_t handles; /* made so far */
    pthread_mutex_t lock;         /* over `queues` and every fence; taken before a queue's lock */
    struct berth_host_queue *queues;
    berth_fork_hook fork_hook;
} berth_host;

void berth_host_add_memory(berth_device_table *table);
void berth_host_add_streams(berth_device_table *table);
void berth_host_on_fork(void *context, berth_fork_phase phase);

#endif
