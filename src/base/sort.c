/* A radix sort that skips the bytes in which all keys agree. */
#include "base/sort.h"

#include <string.h>

void berth_sort(berth_keyed *items, berth_keyed *spare, size_t count)
{
    uint64_t differing = 0;
    for (size_t i = 1; i < count; i++) {
        differing |= items[i].key ^ items[0].key;
    }
    berth_keyed *from = items;
    berth_keyed *to = spare;
    for (unsigned shift = 0; shift < 64; shift += 8) {
        if ((uint8_t)(differing >> shift) == 0) {
            continue;
        }
        size_t starts[257] = {0};
        for (size_t i = 0; i < count; i++) {
            starts[(uint8_t)(from[i].key >> shift) + 1]++;
        }
        for (size_t digit = 1; digit < 256; digit++) {
            starts[digit] += starts[digit - 1];
        }
        for (size_t i = 0; i < count; i++) {
            to[starts[(uint8_t)(from[i].key >> shift)]++] = from[i];
        }
        to = from;
        from = from == items ? spare : items;
    }
    if (from != items) {
        memcpy(items, from, count * sizeof(*items));
    }
}
