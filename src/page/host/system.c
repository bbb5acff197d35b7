/* The memory that the container and the machine have, from the files of control groups of either
 * version, and /proc/meminfo. The latter is the machine's even inside a container. */
#include "page/host/host.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TEXT_BYTES 8192

/* `text` starts with a newline, so that every line follows one. It is empty if there is no file. */
static void read_text(const char *folder, const char *name, char *text)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof(path), "%s%s", folder, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = file >= 0 ? read(file, text + 1, TEXT_BYTES - 2) : 0;
    if (file >= 0) {
        close(file);
    }
    text[0] = '\n';
    text[length > 0 ? length + 1 : 0] = '\0';
}

/* The number after `key`; `otherwise` if there is none, as for the limit "max". */
static uint64_t number_after(const char *text, const char *key, uint64_t otherwise)
{
    const char *found = strstr(text, key);
    char *end = NULL;
    uint64_t number = found != NULL ? strtoull(found + strlen(key), &end, 10) : 0;
    return found != NULL && end != found + strlen(key) ? number : otherwise;
}

static uint64_t read_number(const char *folder, const char *name, uint64_t otherwise)
{
    char text[TEXT_BYTES];
    read_text(folder, name, text);
    return number_after(text, "\n", otherwise);
}

static uint64_t limit_of(const berth_system *system, const char *folder)
{
    return system->is_version_1 ? read_number(folder, "/memory.limit_in_bytes", UINT64_MAX)
                                : berth_min(read_number(folder, "/memory.max", UINT64_MAX),
                                            read_number(folder, "/memory.high", UINT64_MAX));
}

/* Inside a container, the group's own folder is often mounted where the root would be. So each
 * folder from the group's up to the mount is tried. */
void berth_system_open(berth_system *system, const char *root)
{
    char text[TEXT_BYTES];
    snprintf(system->meminfo, sizeof(system->meminfo), "%s/proc/meminfo", root);
    read_text(root, "/proc/self/cgroup", text);
    const char *line = strstr(text, ":memory:");
    system->is_version_1 = line != NULL;
    line = line != NULL ? line : strstr(text, "\n0::");
    const char *group = line != NULL ? line + strcspn(line, "/") : "";
    for (int length = (int)strcspn(group, "\n"); length >= 0; length--) {
        if (system->count == BERTH_SYSTEM_LEVELS ||
            (group[length] != '/' && group[length] != '\n' && group[length] != '\0')) {
            continue;
        }
        char *folder = system->folders[system->count];
        snprintf(folder, PATH_MAX, "%s/sys/fs/cgroup%s%.*s", root,
                 system->is_version_1 ? "/memory" : "", length, group);
        system->count += limit_of(system, folder) < BERTH_MAX_BYTES;
    }
}

void berth_system_measure(const berth_system *system, uint64_t *total_bytes, uint64_t *free_bytes)
{
    char text[TEXT_BYTES];
    read_text(system->meminfo, "", text);
    *total_bytes = number_after(text, "\nMemTotal:", BERTH_MAX_BYTES / BERTH_KIB) * BERTH_KIB;
    *free_bytes = number_after(text, "\nMemAvailable:", *total_bytes / BERTH_KIB) * BERTH_KIB;
    bool is_old = system->is_version_1;
    for (size_t i = 0; i < system->count; i++) {
        const char *folder = system->folders[i];
        uint64_t limit = limit_of(system, folder);
        uint64_t used =
            read_number(folder, is_old ? "/memory.usage_in_bytes" : "/memory.current", 0);
        /* The page cache counts as used. The kernel can drop it, unless it is dirty or mapped. */
        read_text(folder, "/memory.stat", text);
        uint64_t cache =
            number_after(text, is_old ? "\ntotal_inactive_file " : "\ninactive_file ", 0) +
            number_after(text, is_old ? "\ntotal_active_file " : "\nactive_file ", 0);
        uint64_t kept = number_after(text, is_old ? "\ntotal_dirty " : "\nfile_dirty ", 0) +
                        number_after(text, is_old ? "\ntotal_mapped_file " : "\nfile_mapped ", 0);
        used = berth_excess(used, berth_excess(cache, kept));
        *total_bytes = berth_min(*total_bytes, limit);
        *free_bytes = berth_min(*free_bytes, berth_excess(limit, used));
    }
}
