/* What the tests of paging share. */
#ifndef BERTH_TESTS_PAGING_H
#define BERTH_TESTS_PAGING_H
#include "store/file.h"
#include "support/rig.h"

#define PAGE (64 * KIB)
#define PAGING(...) SIZED(berth_paging_options, .page_bytes = PAGE, __VA_ARGS__)
#define STATUS_OF_FAILED_FAULT 42

/* A manager on the host whose pages have so many frames, while the pool holds nothing. A fault that
 * cannot be served writes its message to standard output, and exits with the status above. */
rig rig_paging(uint64_t frames, const berth_paging_options *options);
berth_paging_stats paging_of(const rig *r);
void tamper_with(const rig *r, berth_io_tamper_fn *function, void *user);

/* A pattern that differs from word to word, and from seed to seed. */
void fill_words(void *memory, uint64_t bytes, uint64_t seed);
bool has_words(const void *memory, uint64_t bytes, uint64_t seed);
char *alloc_filled(const rig *r, uint64_t bytes, uint64_t seed);

typedef struct ending {
    int status; /* as a shell has it: 128 and the number, for a signal */
    char output[1024];
} ending;

/* Runs the function in a forked child, whose exit status it returns. The child has the default
 * action for SIGSEGV unless some manager pages. */
ending in_child(int (*function)(void *), void *argument);

#endif
