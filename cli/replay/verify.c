/* --verify with real bytes. Each piece of a block is a window of one random pattern, chosen by the
 * block and the piece, so a byte from another block, or from elsewhere in this one, is wrong. All
 * of it is queued on the block's streams: the host runs ahead, as it does in a real program. */
#include "replay.h"

#include <stdlib.h>
#include <string.h>

#define PIECE_BYTES (UINT64_C(4) << 20)
#define PATTERN_BYTES (2 * PIECE_BYTES)

typedef struct comparison {
    replay *run;
    const uint8_t *found, *expected;
    uint64_t bytes, offset, alloc_line, line;
} comparison;

static uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 31) * UINT64_C(0x9E3779B97F4A7C15);
    value = (value ^ value >> 29) * UINT64_C(0xBF58476D1CE4E5B9);
    return value ^ value >> 32;
}

static const uint8_t *window(const replay *run, const replay_block *block, uint64_t offset)
{
    return run->pattern + mix(mix(block->line) + offset) % PIECE_BYTES / 8 * 8;
}

static uint64_t piece_bytes(const replay_block *block, uint64_t offset)
{
    return block->bytes - offset < PIECE_BYTES ? block->bytes - offset : PIECE_BYTES;
}

static berth_status pinned_alloc(replay *run, uint64_t bytes, uint8_t **out)
{
    void *memory = NULL;
    if (berth_device_get_table(run->device)
            ->pinned_alloc(berth_device_get_context(run->device), bytes, &memory) != BERTH_OK) {
        return berth_fail(BERTH_ERR_NO_HOST_MEMORY, "--verify: %s", berth_last_error());
    }
    *out = memory;
    return BERTH_OK;
}

static void pinned_free(replay *run, uint8_t *memory, uint64_t bytes)
{
    if (memory != NULL) {
        berth_device_get_table(run->device)
            ->pinned_free(berth_device_get_context(run->device), memory, bytes);
    }
}

berth_status verify_open(replay *run)
{
    if (!run->options.verify || run->simulated) {
        return BERTH_OK;
    }
    TRY(pinned_alloc(run, PATTERN_BYTES, &run->pattern));
    for (uint64_t at = 0; at < PATTERN_BYTES; at += sizeof(uint64_t)) {
        uint64_t word = mix(at + 1);
        memcpy(run->pattern + at, &word, sizeof(word));
    }
    return BERTH_OK;
}

void verify_close(replay *run)
{
    for (size_t i = 0; i < run->stream_count; i++) {
        pinned_free(run, run->streams[i].staging, PIECE_BYTES);
    }
    pinned_free(run, run->pattern, PATTERN_BYTES);
}

berth_status verify_write(replay *run, const replay_block *block, replay_stream *stream)
{
    for (uint64_t offset = 0; offset < block->bytes; offset += PIECE_BYTES) {
        TRY(berth_stream_copy(run->manager, stream->stream, BERTH_COPY_TO_DEVICE,
                              (uint8_t *)block->address + offset, window(run, block, offset),
                              piece_bytes(block, offset)));
    }
    return BERTH_OK;
}

static void compare(void *user)
{
    comparison *task = user;
    replay *run = task->run;
    if (memcmp(task->found, task->expected, task->bytes) != 0 &&
        !atomic_exchange(&run->mismatch_taken, true)) {
        uint64_t at = 0;
        while (at + 1 < task->bytes && task->found[at] == task->expected[at]) {
            at++;
        }
        run->mismatch.alloc_line = task->alloc_line;
        run->mismatch.line = task->line;
        run->mismatch.offset = task->offset + at;
        atomic_store(&run->mismatch_ready, true);
    }
    free(task);
}

berth_status verify_read(replay *run, const replay_block *block, replay_stream *stream)
{
    bool direct =
        (berth_device_get_table(run->device)->capabilities & BERTH_DEVICE_HOST_ACCESS) != 0;
    if (!direct && stream->staging == NULL) {
        TRY(pinned_alloc(run, PIECE_BYTES, &stream->staging));
    }
    for (uint64_t offset = 0; offset < block->bytes; offset += PIECE_BYTES) {
        const uint8_t *piece = (uint8_t *)block->address + offset;
        uint64_t bytes = piece_bytes(block, offset);
        if (!direct) {
            TRY(berth_stream_copy(run->manager, stream->stream, BERTH_COPY_TO_HOST, stream->staging,
                                  piece, bytes));
        }
        comparison *task = malloc(sizeof(*task));
        if (task == NULL) {
            return cli_fail_errno(BERTH_ERR_NO_HOST_MEMORY, "malloc");
        }
        *task = (comparison){
            .run = run,
            .found = direct ? piece : stream->staging,
            .expected = window(run, block, offset),
            .bytes = bytes,
            .offset = offset,
            .alloc_line = block->line,
            .line = run->row.line,
        };
        berth_status status = berth_stream_call(run->manager, stream->stream, compare, task);
        if (status != BERTH_OK) {
            free(task);
            return status;
        }
    }
    return BERTH_OK;
}

berth_status verify_outcome(replay *run)
{
    if (!atomic_load(&run->mismatch_ready)) {
        return BERTH_OK;
    }
    return berth_fail(BERTH_ERR_HAZARD,
                      "--verify: byte %" PRIu64 " of the block allocated on line %" PRIu64
                      " had changed by line %" PRIu64,
                      run->mismatch.offset, run->mismatch.alloc_line, run->mismatch.line);
}
