/* A file that replaces its path only once it is complete. */
#ifndef BERTH_FORMATS_OUTPUT_H
#define BERTH_FORMATS_OUTPUT_H
#include "base/common.h"

#include <limits.h>
#include <stdio.h>

typedef struct berth_output {
    FILE *file;
    const char *name;
    char target[PATH_MAX];
    char draft[PATH_MAX + 48]; /* "" when writing straight to a pipe, a device or standard output */
} berth_output;

/* "-" is standard output. */
berth_status berth_output_open(berth_output *output, const char *path);
/* Puts the file in place, or leaves the path as it was if any write has failed. */
berth_status berth_output_close(berth_output *output);

/* Writes a CSV cell or a word of a graph, in quotes if it needs them. */
void berth_output_cell(berth_output *output, const char *text);

#endif
