/* The process's handler of SIGSEGV, which is installed while some range of addresses is served.
 * Other faults go on to the action that the program had. */
#ifndef BERTH_DEVICE_HOST_FAULTS_H
#define BERTH_DEVICE_HOST_FAULTS_H
#include "base/common.h"

#include <signal.h>

typedef enum berth_fault_kind {
    BERTH_FAULT_READ,
    BERTH_FAULT_WRITE,
    BERTH_FAULT_READ_OR_WRITE /* the processor does not say */
} berth_fault_kind;

/* Runs in the handler, with other signals blocked. False if the access is a real fault. */
typedef bool berth_fault_fn(void *user, uint64_t address, berth_fault_kind kind);

berth_status berth_faults_serve(uint64_t start, uint64_t end, berth_fault_fn *serve, void *user);
/* No fault in the range may be in progress. A range that is not served is ignored. */
void berth_faults_stop(uint64_t start);
/* Whether the address is served. The kernel cannot be given such memory for a direct transfer. */
bool berth_faults_cover(uint64_t address);
/* Blocks the signals whose handlers could interrupt a holder of a lock that a fault takes. */
void berth_faults_block_signals(sigset_t *before);

#endif
