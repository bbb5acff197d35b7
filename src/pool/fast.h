/* The pool's fast path, and the small steps that it shares with the slow one. */
#ifndef BERTH_POOL_FAST_H
#define BERTH_POOL_FAST_H
#include "pool/pool.h"

/* The pool must have a spare record. */
BERTH_INLINE berth_span *berth_record_take(berth_pool *pool)
{
    berth_span *record = pool->spare_records;
    pool->spare_records = record->next;
    return record;
}

BERTH_INLINE void berth_record_give(berth_pool *pool, void *record)
{
    ((berth_span *)record)->next = pool->spare_records;
    pool->spare_records = record;
}

/* Merges the span on the right, which is on no list, into this one. */
BERTH_INLINE void berth_span_absorb(berth_pool *pool, berth_span *span)
{
    berth_span *right = span->right;
    span->bytes += right->bytes;
    span->right = right->right;
    span->right->left = span;
    berth_record_give(pool, right);
}

BERTH_INLINE berth_span **berth_bucket(const berth_pool *pool, uint64_t address)
{
    return &pool->buckets[berth_hash(address) >> pool->bucket_shift];
}

/* The pointer that leads to the block at this address; it leads to NULL if there is none. */
BERTH_INLINE berth_span **berth_block_link(const berth_pool *pool, uint64_t address)
{
    berth_span **link = berth_bucket(pool, address);
    while (*link != NULL && BERTH_UNLIKELY((*link)->address != address)) {
        link = &(*link)->next;
    }
    return link;
}

BERTH_INLINE void berth_block_enter(berth_pool *pool, berth_span *block, uint64_t requested)
{
    berth_span **bucket = berth_bucket(pool, block->address);
    block->requested = requested;
    block->next = *bucket;
    *bucket = block;
    pool->allocs++;
    pool->live_bytes += block->bytes;
    pool->recent_peak_bytes = berth_max(pool->recent_peak_bytes, pool->live_bytes);
}

BERTH_INLINE void berth_block_leave(berth_pool *pool, berth_span **link)
{
    berth_span *block = *link;
    *link = block->next;
    pool->frees++;
    pool->live_bytes -= block->bytes;
}

/* Merges a span whose kind says "free" with its free neighbours of the same stream, and files it.
 * `epoch_is_latest` spares the fast path a look at theirs. */
BERTH_INLINE void berth_span_file_free(berth_pool *pool, berth_span *span, uint64_t epoch,
                                       bool epoch_is_latest)
{
    berth_bins *bins = &berth_span_stream(pool, span)->bins;
    berth_span *left = span->left;
    berth_span *right = span->right;
    uint32_t kind = span->kind;
    if (right->kind == kind) {
        epoch = epoch_is_latest ? epoch : berth_max(epoch, right->epoch);
        berth_bins_remove(bins, right);
        berth_span_absorb(pool, span);
    }
    if (left->kind == kind) {
        epoch = epoch_is_latest ? epoch : berth_max(epoch, left->epoch);
        berth_bins_remove(bins, left);
        berth_span_absorb(pool, left);
        span = left;
    }
    span->epoch = epoch;
    berth_bins_insert(bins, span);
}

/* A plain block of `bytes` from the stream's own free spans, or NULL. */
BERTH_INLINE berth_span *berth_fast_alloc(berth_pool *pool, berth_stream *stream, uint64_t bytes,
                                          uint64_t requested)
{
    berth_span *span = berth_bins_find(&stream->bins, bytes);
    if (BERTH_UNLIKELY(span == NULL || pool->spare_records == NULL)) {
        return NULL;
    }
    berth_bins_remove(&stream->bins, span);
    if (span->bytes != bytes) {
        berth_span *rest = berth_record_take(pool);
        berth_span_cut(span, bytes, rest);
        rest->kind = span->kind;
        rest->epoch = span->epoch;
        berth_bins_insert(&stream->bins, rest);
    }
    berth_span_become(span, BERTH_SPAN_PLAIN);
    berth_block_enter(pool, span, requested);
    return span;
}

/* Frees the plain block that `link` leads to. */
BERTH_INLINE void berth_fast_free(berth_pool *pool, berth_span **link)
{
    berth_span *span = *link;
    berth_block_leave(pool, link);
    berth_span_become(span, BERTH_SPAN_FREE);
    berth_span_file_free(pool, span, pool->epoch, true);
}

#endif
