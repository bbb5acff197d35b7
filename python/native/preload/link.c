#include "preload.h"

#include <dlfcn.h>
#include <string.h>

berth_libc_functions berth_libc_found;
bool berth_libc_is_found;
berth_preload_link berth_link;

static pid_t attached_process;

static void find(const char *name, void *field)
{
    void *function = dlsym(RTLD_NEXT, name);
    memcpy(field, &function, sizeof(function));
}

/* All are found at once, since a signal handler may be the first to call one. */
__attribute__((constructor)) void berth_libc_find(void)
{
    if (!berth_libc_is_found) {
        berth_libc_is_found = true;
#define FIND(name) find(#name, &berth_libc_found.name);
        BERTH_LIBC_FUNCTIONS(FIND)
    }
}

static void note_process(void)
{
    attached_process = getpid();
}

bool berth_is_attached_process(void)
{
    return attached_process == getpid();
}

void berth_preload_attach(const berth_preload_link *link)
{
    berth_preload_link without_addresses = *link;
    without_addresses.bytes = 0;
    berth_link = without_addresses;
    __atomic_store_n(&berth_link.bytes, link->bytes, __ATOMIC_RELEASE);
    note_process();
    pthread_atfork(NULL, NULL, note_process);
    berth_unblock_faults();
}
