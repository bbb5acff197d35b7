/* A seeded random program on sim, checked against a plain list of its live blocks.
 *
 * It allocates in every way, uses blocks on other streams, frees, trims, marks steps, and replaces
 * streams. It writes each block when it gets it and reads it before the free, so sim sees any reuse
 * that is not ordered. Several threads may run one program: they share its blocks and streams. */
#ifndef BERTH_TESTS_PROGRAM_H
#define BERTH_TESTS_PROGRAM_H
#include "support/rig.h"

#include <pthread.h>

#define PROGRAM_PAGE 4096
#define PROGRAM_GRAIN 64
#define PROGRAM_STREAMS 5
#define PROGRAM_BLOCKS 96

typedef struct program_block {
    enum { SLOT_EMPTY, SLOT_BUSY, SLOT_LIVE } state;
    char *address; /* NULL unless the manager counts it live */
    uint64_t bytes, stamp;
    uint64_t start, end; /* with its padding */
    berth_stream *writer;
} program_block;

typedef struct program {
    berth_device *device;
    berth_manager *manager;
    berth_manager_options options;
    bool alone;          /* one thread: streams may be replaced, and each shortage is judged */
    bool expects_faults; /* any call may fail; what it leaves must still match the list */
    berth_stream *streams[PROGRAM_STREAMS];
    berth_stream *probe; /* stands in for the CPU on blocks of the host stream */
    void *vanishing;     /* the native stream behind the last of `streams` */

    pthread_mutex_t lock; /* over the rest */
    program_block blocks[PROGRAM_BLOCKS];
    uint64_t stamps, shortages, faults;
    char failure[BERTH_MESSAGE_BYTES];
} program;

/* `device` has PROGRAM_PAGE and PROGRAM_GRAIN. */
berth_device *program_device(uint64_t sim_flags, uint64_t total_bytes);
void program_open(program *p, berth_device *device, const berth_manager_options *options);
void program_run(program *p, uint64_t seed, unsigned operations);
/* Asserts that nothing went wrong, and that the manager's blocks are those of the list. */
void program_check(program *p);
/* Frees every block, asserts that all memory can then be given back, and destroys the manager. */
void program_close(program *p);

#endif
