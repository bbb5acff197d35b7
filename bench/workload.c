#include "workload.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void must(berth_status status)
{
    if (status != BERTH_OK) {
        fprintf(stderr, "%s\n", berth_last_error());
        exit(EXIT_FAILURE);
    }
}

void *must_allocate(size_t count, size_t bytes)
{
    void *memory = calloc(count + 1, bytes);
    if (memory == NULL) {
        perror("calloc");
        exit(EXIT_FAILURE);
    }
    return memory;
}

/* Counts the calls, and stores them too once there is room. */
static void read_calls(const char *path, workload *load)
{
    berth_trace *trace = NULL;
    berth_trace_row row = {.struct_size = sizeof(row)};
    uint64_t live_bytes = 0;
    must(berth_trace_open(path, &trace));
    load->count = 0;
    for (must(berth_trace_next(trace, &row)); row.op != BERTH_TRACE_END;
         must(berth_trace_next(trace, &row))) {
        bool allocates = row.op == BERTH_TRACE_ALLOC;
        if (allocates || row.op == BERTH_TRACE_FREE) {
            if (load->calls != NULL) {
                load->calls[load->count] = (call){allocates ? row.bytes + !row.bytes : 0, row.slot};
            }
            load->count++;
            load->slots = row.slot >= load->slots ? row.slot + 1 : load->slots;
            live_bytes = allocates ? live_bytes + row.bytes : live_bytes - row.bytes;
            load->peak_bytes = live_bytes > load->peak_bytes ? live_bytes : load->peak_bytes;
        } else if (row.op == BERTH_TRACE_STEP && load->calls != NULL && load->count != 0) {
            load->calls[load->count - 1].ends_step = 1;
        }
    }
    berth_trace_close(trace);
}

workload workload_load(const char *path)
{
    workload load = {.count = 0};
    const char *name = strrchr(path, '/') != NULL ? strrchr(path, '/') + 1 : path;
    snprintf(load.name, sizeof(load.name), "%.*s", (int)strcspn(name, "."), name);
    read_calls(path, &load);
    load.calls = must_allocate(load.count + load.slots, sizeof(call));
    read_calls(path, &load);

    bool *live = must_allocate(load.slots, sizeof(bool));
    for (size_t i = 0; i < load.count; i++) {
        live[load.calls[i].slot] = load.calls[i].bytes != 0;
    }
    for (uint32_t slot = 0; slot < load.slots; slot++) {
        if (live[slot]) {
            load.calls[load.count++] = (call){.slot = slot};
        }
    }
    free(live);
    return load;
}

uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static int ascending(const void *a, const void *b)
{
    double x = *(const double *)a;
    double y = *(const double *)b;
    return (x > y) - (x < y);
}

double quantile(double *values, size_t count, double share)
{
    qsort(values, count, sizeof(double), ascending);
    return values[(size_t)(share * (double)(count - 1))];
}
