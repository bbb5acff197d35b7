/* Eight independent lanes, so that it runs at the speed of memory. One core reads memory fastest in
 * several places at once, so it takes a cache line from each of eight parts in turn. Each step is
 * one-to-one in its lane and in its word, so a change to any one word always shows. It is no
 * defence against malice. */
#include "store/file.h"

#include <string.h>

#define LANES 8
#define PARTS 8
#define PREFETCH_BYTES 1024

static uint64_t stir(uint64_t lane, uint64_t word)
{
    lane = berth_hash(lane ^ word);
    return lane << 29 | lane >> 35;
}

uint64_t berth_checksum(const uint8_t *memory, uint64_t bytes)
{
    uint64_t lanes[LANES] = {1, 2, 3, 4, 5, 6, 7, 8};
    uint64_t part_bytes = bytes / PARTS;
    for (uint64_t offset = 0; offset < part_bytes; offset += sizeof(lanes)) {
        for (uint64_t at = offset; at < bytes; at += part_bytes) {
            __builtin_prefetch(berth_pointer(berth_address(memory) + at + PREFETCH_BYTES), 0, 2);
#pragma GCC unroll 8
            for (size_t i = 0; i < LANES; i++) {
                uint64_t word = 0;
                memcpy(&word, memory + at + i * sizeof(word), sizeof(word));
                lanes[i] = stir(lanes[i], word);
            }
        }
    }
    for (size_t i = 0; i < LANES; i++) {
        bytes = stir(bytes, lanes[i]);
    }
    return bytes;
}
