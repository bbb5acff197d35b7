/* The files that the program has mapped itself, such as a data set. Their pages count as resident
 * once they are touched, and no limit on the process could hold if they stayed. */
#include "page/host/host.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef MADV_PAGEOUT
#define MADV_PAGEOUT 21
#endif

#define LEAST_BYTES BERTH_MIB

/* A line is "START-END rwxp OFFSET DEVICE INODE PATH". Code and libraries are left alone. */
static void page_out(const char *line)
{
    char *rest = NULL;
    uint64_t start = strtoull(line, &rest, 16);
    uint64_t end = strtoull(rest + 1, &rest, 16);
    const char *path = strchr(rest, '/');
    if (path != NULL && end - start >= LEAST_BYTES && rest[3] != 'x' &&
        strstr(path, ".so\n") == NULL && strstr(path, ".so.") == NULL) {
        /* This advice loses no byte, even if other memory has taken these addresses meanwhile. */
        madvise(berth_pointer(start), end - start, MADV_PAGEOUT);
    }
}

void berth_mappings_page_out(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (maps == NULL) {
        return;
    }
    char *line = NULL;
    size_t room = 0;
    while (getline(&line, &room, maps) > 0) {
        page_out(line);
    }
    free(line);
    fclose(maps);
}
