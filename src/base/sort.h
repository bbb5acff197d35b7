/* A stable sort by 64-bit keys, whose result does not depend on the C library. */
#ifndef BERTH_BASE_SORT_H
#define BERTH_BASE_SORT_H
#include "base/common.h"

typedef struct berth_keyed {
    uint64_t key;
    uint32_t index, extra;
} berth_keyed;

/* Lowest key first. `spare` has room for `count` too. */
void berth_sort(berth_keyed *items, berth_keyed *spare, size_t count);

/* A key that sorts as the signed number does. */
static inline uint64_t berth_signed_key(int64_t value)
{
    return (uint64_t)value ^ UINT64_C(1) << 63;
}

#endif
