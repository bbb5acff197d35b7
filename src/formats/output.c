#include "formats/output.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DRAFT_NAMES 100

static void open_draft(berth_output *output, const char *path, const struct stat *existing)
{
    /* A link stays a link: what it points to is replaced. */
    if (realpath(path, output->target) == NULL) {
        snprintf(output->target, sizeof(output->target), "%s", path);
    }
    if (existing != NULL && access(output->target, W_OK) != 0) {
        return;
    }
    errno = EEXIST;
    for (int n = 0; n < DRAFT_NAMES && output->file == NULL && errno == EEXIST; n++) {
        snprintf(output->draft, sizeof(output->draft), "%s.%d-%d.part", output->target, getpid(),
                 n);
        output->file = fopen(output->draft, "wxe");
    }
    if (output->file != NULL && existing != NULL) {
        fchmod(fileno(output->file), existing->st_mode & 0777);
    }
}

berth_status berth_output_open(berth_output *output, const char *path)
{
    bool standard = strcmp(path, "-") == 0;
    struct stat existing;
    bool exists = !standard && stat(path, &existing) == 0;
    output->name = standard ? "standard output" : path;
    output->file = NULL;
    output->draft[0] = '\0';
    if (standard) {
        output->file = stdout;
    } else if (exists && !S_ISREG(existing.st_mode)) {
        output->file = fopen(path, "we");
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
