/* A text file as a stream of UTF-8 bytes, in which every line ends in '\n'. */
#ifndef BERTH_FORMATS_TEXT_H
#define BERTH_FORMATS_TEXT_H
#include "base/common.h"

#include <iconv.h>

#define BERTH_TEXT_END (-1)
#define BERTH_TEXT_FAILED (-2)
#define BERTH_TEXT_BUFFER_BYTES 32768

typedef struct berth_text {
    const char *name; /* for messages */
    int descriptor;
    bool owns_descriptor;
    uint64_t offset, file_bytes;
    berth_status status; /* of the read that failed */
    bool after_return;
    const char *next, *end;

    bool converts; /* from UTF-16 */
    iconv_t converter;
    size_t raw_bytes; /* read, and not yet handed on */
    char raw[BERTH_TEXT_BUFFER_BYTES];
    char converted[2 * BERTH_TEXT_BUFFER_BYTES];
} berth_text;

/* `text` is zeroed, and `path` outlives it. "-" is standard input. Close follows even a failure. */
berth_status berth_text_open(berth_text *text, const char *path);
void berth_text_close(berth_text *text);

/* Returns 0 once there are bytes, or else BERTH_TEXT_END or BERTH_TEXT_FAILED. */
int berth_text_refill(berth_text *text);

/* The next byte, BERTH_TEXT_END or BERTH_TEXT_FAILED. */
static inline int berth_text_get(berth_text *text)
{
    for (;;) {
        int outcome = text->next == text->end ? berth_text_refill(text) : 0;
        if (outcome != 0) {
            return outcome;
        }
        int byte = (unsigned char)*text->next++;
        bool ends_pair = text->after_return && byte == '\n';
        text->after_return = byte == '\r';
        if (!ends_pair) {
            return byte == '\r' ? '\n' : byte;
        }
    }
}

#endif
