#include "formats/output.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DRAFT_NAMES 100
#define MOST_LINKS 40

static int folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash != NULL ? (int)(slash + 1 - path) : 0;
}

/* A link stays a link: what it points to is replaced, or made. */
static bool find_target(berth_output *output, const char *path)
{
    char *target = output->target;
    char link[PATH_MAX];
    bool fits = snprintf(target, PATH_MAX, "%s", path) < PATH_MAX;
    for (int links = 0; fits && links < MOST_LINKS; links++) {
        ssize_t length = readlink(target, link, sizeof(link) - 1);
        if (length < 0) {
            return true;
        }
        link[length] = '\0';
        int kept = link[0] == '/' ? 0 : folder_length(target);
        fits = snprintf(target + kept, (size_t)(PATH_MAX - kept), "%s", link) < PATH_MAX - kept;
    }
    errno = fits ? ELOOP : ENAMETOOLONG;
    return false;
}

/* Such a file may be a log that the shell appends to, and is not ours to replace. */
static bool names_a_descriptor(const char *path)
{
    static const char *const prefixes[] = {"/dev/stderr", "/dev/fd/", "/proc/"};
    bool found = false;
    for (size_t i = 0; i < BERTH_COUNT(prefixes); i++) {
        found |= strncmp(path, prefixes[i], strlen(prefixes[i])) == 0;
    }
    return found;
}

static void open_draft(berth_output *output, const char *path, const struct stat *existing)
{
    if (!find_target(output, path)) {
        return;
    }
    if (existing != NULL && access(output->target, W_OK) != 0) {
        return;
    }
    errno = EEXIST;
    for (int n = 0; n < DRAFT_NAMES && output->file == NULL && errno == EEXIST; n++) {
        snprintf(output->draft, sizeof(output->draft), "%.*s.berth-%d-%d.part",
                 folder_length(output->target), output->target, getpid(), n);
        output->file = fopen(output->draft, "wxe");
    }
    if (output->file != NULL && existing != NULL) {
        fchmod(fileno(output->file), existing->st_mode & 0777);
    }
}

berth_status berth_output_open(berth_output *output, const char *path)
{
    bool standard = strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0;
    struct stat existing;
    bool exists = !standard && stat(path, &existing) == 0;
    output->name = standard ? "standard output" : path;
    output->file = NULL;
    output->draft[0] = '\0';
    if (standard) {
        output->file = stdout;
    } else if (names_a_descriptor(path) || (exists && !S_ISREG(existing.st_mode))) {
        output->file = fopen(path, "ae");
    } else {
        open_draft(output, path, exists ? &existing : NULL);
    }
    return output->file != NULL ? BERTH_OK : berth_fail_errno(BERTH_ERR_IO, errno, path);
}

berth_status berth_output_close(berth_output *output)
{
    bool is_draft = output->draft[0] != '\0';
    bool whole = fflush(output->file) == 0 && !ferror(output->file) &&
                 (!is_draft || fsync(fileno(output->file)) == 0);
    int error = whole ? 0 : errno != 0 ? errno : EIO;
    if (output->file != stdout && fclose(output->file) != 0 && error == 0) {
        error = errno;
    }
    if (is_draft && error == 0 && rename(output->draft, output->target) != 0) {
        error = errno;
    }
    if (is_draft && error != 0) {
        unlink(output->draft);
    }
    return error == 0 ? BERTH_OK : berth_fail_errno(BERTH_ERR_IO, error, output->name);
}

void berth_output_cell(berth_output *output, const char *text)
{
    if (text[strcspn(text, ",\"=# \t\n\r\xC2")] == '\0') {
        fputs(text, output->file);
        return;
    }
    putc('"', output->file);
    for (; *text != '\0'; text++) {
        if (*text == '"') {
            putc('"', output->file);
        }
        putc(*text, output->file);
    }
    putc('"', output->file);
}
