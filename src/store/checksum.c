/* Eight independent lanes, so that it runs at the speed of memory. Each step is one-to-one in its
 * lane and in its word, so a change to any one word always shows. It is no defence against malice.
 */
#include "store/file.h"

#include <string.h>

#define LANES 8

static uint64_t stir(uint64_t lane, uint64_t word)
{
    lane = berth_hash(lane ^ word);
    return lane << 29 | lane >> 35;
}

uint64_t berth_checksum(const uint8_t *memory, uint64_t bytes)
{
    uint64_t lanes[LANES] = {1, 2, 3, 4, 5, 6, 7, 8};
    for (const uint8_t *end = memory + bytes; memory < end; memory += sizeof(lanes)) {
#pragma GCC unroll 8
        for (size_t i = 0; i < LANES; i++) {
            uint64_t word = 0;
            memcpy(&word, memory + i * sizeof(word), sizeof(word));
            lanes[i] = stir(lanes[i], word);
        }
    }
    for (size_t i = 0; i < LANES; i++) {
        bytes = stir(bytes, lanes[i]);
    }
    return bytes;
}
