/* The files that the program has mapped itself, such as a data set. Their pages count as resident
 * once they are touched, and no limit on the process could hold if they stayed. */
#include "page/host/host.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_PAGEOUT
#define MADV_PAGEOUT 21
#endif

#define LEAST_BYTES BERTH_MIB

static bool is_library(const char *path)
{
    const char *ending = strstr(strrchr(path, '/'), ".so");
    return ending != NULL && (ending[3] == '\0' || ending[3] == '.');
}

/* A line is "START-END rwxp OFFSET DEVICE INODE PATH". Code and libraries are left alone. */
static void page_out(const char *line)
{
    char *rest = NULL;
    uint64_t start = strtoull(line, &rest, 16);
    uint64_t end = strtoull(rest + 1, &rest, 16);
    const char *path = strchr(rest, '/');
    if (path != NULL && end - start >= LEAST_BYTES && rest[3] != 'x' && !is_library(path)) {
        /* This advice loses no byte, even if other memory has taken these addresses meanwhile. */
        madvise(berth_pointer(start), end - start, MADV_PAGEOUT);
    }
}

/* It uses no stream of stdio's, whose locks a faulting thread may hold. A line that is longer than
 * the buffer ends the walk. */
void berth_mappings_page_out(void)
{
    berth_descriptor maps = berth_descriptor_adopt(open("/proc/self/maps", O_RDONLY | O_CLOEXEC));
    char text[2 * PATH_MAX];
    size_t kept = 0;
    ssize_t length = 0;
    while ((length = read(maps.number, text + kept, sizeof(text) - kept)) > 0) {
        char *line = text;
        char *end = text + kept + length;
        for (char *next = NULL; (next = memchr(line, '\n', (size_t)(end - line))) != NULL;
             line = next + 1) {
            *next = '\0';
            page_out(line);
        }
        kept = (size_t)(end - line);
        memmove(text, line, kept);
    }
    berth_descriptor_close(maps);
}
