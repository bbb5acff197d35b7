/* The log of a replay: the trace's rows, each after what the manager did for it. */
#include "replay.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void log_event(void *user, const berth_event *event)
{
    if (event->kind == BERTH_EVENT_MAP || event->kind == BERTH_EVENT_UNMAP) {
        fprintf(user, "%s,%" PRIu64 ",%" PRIuPTR ",%" PRIu64 "\n",
                event->kind == BERTH_EVENT_MAP ? "map" : "unmap", event->handle,
                (uintptr_t)event->address, event->bytes);
    }
}

static bool would_overwrite_trace(const replay_options *options)
{
    struct stat log;
    struct stat trace;
    int found = strcmp(options->trace, "-") == 0 ? fstat(STDIN_FILENO, &trace)
                                                 : stat(options->trace, &trace);
    return found == 0 && S_ISREG(trace.st_mode) && stat(options->log, &log) == 0 &&
           log.st_dev == trace.st_dev && log.st_ino == trace.st_ino;
}

berth_status log_open(replay *run)
{
    if (run->options.log == NULL) {
        return BERTH_OK;
    }
    if (strcmp(run->options.log, "-") == 0) {
        return berth_fail(BERTH_ERR_ARGUMENT,
                          "--log needs a file, since the result goes to standard output");
    }
    if (would_overwrite_trace(&run->options)) {
        return berth_fail(BERTH_ERR_ARGUMENT, "--log %s would overwrite the trace",
                          run->options.log);
    }
    run->log = fopen(run->options.log, "we");
    if (run->log == NULL) {
        return cli_fail_errno(BERTH_ERR_IO, run->options.log);
    }
    fputs("op,id,address,size\n", run->log);
    return berth_manager_listen(run->manager, log_event, run->log);
}

static void put_id(FILE *log, const char *id)
{
    if (id[strcspn(id, ",\" \t\n")] == '\0') {
        fputs(id, log);
        return;
    }
    putc('"', log);
    for (; *id != '\0'; id++) {
        if (*id == '"') {
            putc('"', log);
        }
        putc(*id, log);
    }
    putc('"', log);
}

berth_status log_row(replay *run, const char *op, void *address)
{
    if (run->log == NULL) {
        return BERTH_OK;
    }
    fprintf(run->log, "%s,", op);
    put_id(run->log, run->row.id);
    if (address != NULL) {
        berth_block block = {.struct_size = sizeof(block)};
        TRY(berth_manager_get_block(run->manager, address, &block));
        fprintf(run->log, ",%" PRIuPTR ",%" PRIu64 "\n", (uintptr_t)address, block.bytes);
    } else {
        fputs(",,\n", run->log);
    }
    return ferror(run->log) ? cli_fail_errno(BERTH_ERR_IO, run->options.log) : BERTH_OK;
}

berth_status log_close(replay *run)
{
    FILE *log = run->log;
    if (log == NULL) {
        return BERTH_OK;
    }
    TRY(berth_manager_unlisten(run->manager, log_event, log));
    run->log = NULL;
    return fclose(log) == 0 ? BERTH_OK : cli_fail_errno(BERTH_ERR_IO, run->options.log);
}
