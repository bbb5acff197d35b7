/* Structs that start with their size, as they cross the API. */
#include "base/common.h"

#include <string.h>

/* No version of any struct is this large: a larger figure was never initialised. */
#define MAX_STRUCT_BYTES 4096

static berth_status size_of(const void *theirs, const char *type, size_t *size)
{
    memcpy(size, theirs, sizeof(*size));
    if (*size <= sizeof(size_t) || *size > MAX_STRUCT_BYTES || *size % sizeof(size_t) != 0) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "struct_size is %zu: set it to sizeof(%s)", *size,
                          type);
    }
    return BERTH_OK;
}

berth_status berth_struct_read(void *ours, size_t size, const void *theirs, const char *type)
{
    memset(ours, 0, size);
    if (theirs != NULL) {
        size_t their_size = 0;
        BERTH_TRY(size_of(theirs, type, &their_size));
        for (size_t at = size; at < their_size; at++) {
            if (((const char *)theirs)[at] != 0) {
                return BERTH_FAIL(BERTH_ERR_UNSUPPORTED,
                                  "%s sets a field that Berth " BERTH_VERSION " lacks", type);
            }
        }
        memcpy(ours, theirs, berth_min(size, their_size));
    }
    memcpy(ours, &size, sizeof(size));
    return BERTH_OK;
}

berth_status berth_flags_check(uint64_t flags, uint64_t known, const char *where)
{
    if ((flags & ~known) != 0) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED,
                          "%s has flags 0x%" PRIx64 " that Berth " BERTH_VERSION " lacks", where,
                          flags & ~known);
    }
    return BERTH_OK;
}

berth_status berth_struct_write(void *theirs, const void *ours, size_t size, const char *type)
{
    size_t their_size = 0;
    BERTH_TRY(size_of(theirs, type, &their_size));
    memcpy(theirs, ours, berth_min(size, their_size));
    if (their_size > size) {
        memset((char *)theirs + size, 0, their_size - size);
    }
    memcpy(theirs, &their_size, sizeof(their_size));
    return BERTH_OK;
}
