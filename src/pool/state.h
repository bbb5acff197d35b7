/* The pool's state: its streams, regions, tags and indexes. pool.h has the calls, and the rules of
 * the locks that cover this. */
#ifndef BERTH_POOL_STATE_H
#define BERTH_POOL_STATE_H
#include "base/condition.h"
#include "base/map.h"
#include "base/names.h"
#include "device/device.h"
#include "pool/bins.h"
#include "pool/gate.h"

#include <berth/inspect.h>

#include <pthread.h>
#include <string.h>

typedef struct berth_pool berth_pool;

#define BERTH_WAITS_REMEMBERED 16

#define BERTH_STREAM_EVENTS 1024

/* A fence that covers a stream's work up to an epoch, and no later work. */
typedef struct berth_stream_event {
    uint64_t epoch;
    void *fence;
    bool has_fence;
} berth_stream_event;

struct berth_stream {
    berth_pool *fast_pool; /* the pool, while the fast path may serve this stream */
    uint32_t id;
    berth_bins bins;

    berth_pool *pool;
    enum { BERTH_STREAM_RETIRED, BERTH_STREAM_OPEN, BERTH_STREAM_CLOSING } phase;
    bool owned, may_vanish;
    void *native, *fence;
    uint64_t blocks;    /* that it owns or uses; counted only if it may vanish */
    unsigned recording; /* threads that use `native` without its owner's knowledge */
    uint64_t opened;    /* the first epoch of the stream that has this id now */
    uint64_t fenced;    /* the fence covers frees up to this epoch */
    uint64_t done;      /* and the host has seen the work up to this one finish */
    struct {
        uint32_t id;
        uint64_t epoch;
    } waited[BERTH_WAITS_REMEMBERED]; /* how far this stream is ordered after others */
    berth_stream_event *events;       /* a ring, or NULL */
    uint64_t first_event, end_event;
};

/* How far all of the device's work is known to have come, where streams are separate. */
typedef struct berth_device_order {
    void *fence;
    bool has_fence;
    uint64_t fenced, done; /* epochs, as a stream's are */
} berth_device_order;

typedef struct berth_region {
    berth_span *first, *last; /* its edges, at its start and at its end */
    void *base;               /* as the device gave it */
    uint64_t taken_bytes;
} berth_region;

/* A range of adjacent spans. `first` holds `start`. */
typedef struct berth_extent {
    berth_span *first;
    uint64_t start, end;
} berth_extent;

typedef BERTH_ARRAY(berth_extent) berth_extents;

typedef struct berth_request {
    berth_stream *stream;
    uint64_t bytes;     /* a multiple of the grain */
    uint64_t alignment; /* at least the grain */
} berth_request;

#define BERTH_MOST_RESERVED_RANGES 64

/* A range that is kept for a plan. */
typedef struct berth_reserved_range {
    uint64_t start, end;
} berth_reserved_range;

/* In order of address. No two touch in one region. */
typedef struct berth_reserved_ranges {
    size_t count;
    berth_reserved_range items[BERTH_MOST_RESERVED_RANGES];
} berth_reserved_ranges;

typedef struct berth_reservation {
    berth_span *latest; /* a reserved span that was made or merged of late, or NULL */
    bool is_made;
    bool is_partial; /* a block lay across the edge of a range, so its bytes will not be reserved */
    berth_reserved_ranges ranges;
} berth_reservation;

typedef struct berth_tag_state {
    struct berth_sleep_tag *sleeper; /* the sleep feature's record; NULL unless the tag may sleep */
    bool is_asleep;
} berth_tag_state;

/* A tag is its index plus 1. */
typedef struct berth_tags {
    berth_names names;
    BERTH_ARRAY(berth_tag_stats) stats;
    BERTH_ARRAY(berth_tag_state) states;
} berth_tags;

#define BERTH_MAX_LISTENERS 8

typedef struct berth_listener {
    berth_event_fn *function;
    void *user;
    bool hears_uses; /* it gets the events of `berth_use_event` too */
} berth_listener;

/* Kinds of events beyond the public ones, for the recorder. */
typedef enum berth_use_event {
    BERTH_USE_READ = 64, /* an operand: stream, and a buffer's storage or else address and bytes */
    BERTH_USE_WRITE,
    BERTH_USE_BEGIN, /* of an announcement, before its operands: stream, and its number as handle */
    BERTH_USE_END    /* of an announcement: handle; or of one operand of an acquire: storage */
} berth_use_event;

typedef struct berth_gap_node berth_gap_node;

/* The index of free spans and holes, which gaps.h describes. */
typedef struct berth_gaps {
    BERTH_ARRAY(uint64_t) stale; /* the starts of indexed spans that are gone; has room for all */
    bool is_built;
    berth_gap_node *root, *spare_nodes;
    berth_gap_node **by_size; /* a list for each bin, of the gaps that have holes */
    size_t nodes;
    uint64_t updates;
    struct berth_gap_slab *slabs;
    BERTH_ARRAY(berth_span *) changed; /* scratch */
} berth_gaps;

#define BERTH_LARGE_ADDRESSES 256

/* Has every listed block above `large_bytes`, and those of that size up to `floor_address`. It may
 * have other addresses too. */
typedef struct berth_largest {
    size_t count;
    uint64_t floor_address;
    uint64_t addresses[BERTH_LARGE_ADDRESSES];
} berth_largest;

/* A stream's size class is 0 if it has no free span, and otherwise rises with its highest bin. */
#define BERTH_UNKNOWN_SIZE_CLASS 127

struct berth_pool {
    /* What the fast path touches. */
    berth_gate gate;
    berth_lock lock;
    uint32_t bucket_shift;
    berth_span **buckets; /* the blocks, by address */
    berth_span *spare_records;
    uint64_t epoch;
    uint64_t live_bytes;
    uint64_t recent_peak_bytes; /* of live bytes, since the manager last took this figure */
    uint64_t allocs, frees;
    uint64_t turnover;    /* the sum of all blocks' sizes and stream ids so far; it may wrap */
    uint64_t large_bytes; /* a new block of this size enters `largest`; UINT64_MAX if none does */
    uint64_t unmoved_hashes; /* while the table grows, hashes below this are in `old_buckets` */
    berth_stream *streams[BERTH_STREAM_SLOTS]; /* by id; the first is the host */
    uint8_t size_classes[BERTH_STREAM_SLOTS];  /* by id; each is an upper bound */

    berth_reservation reservation;
    berth_device *device;
    berth_heap *heap;
    uint64_t grain, page_bytes;
    uint64_t capacity_bytes; /* UINT64_MAX if there is none */
    bool has_pages;          /* or else segments */
    bool is_frugal;          /* the rest of the process needs the same memory */
    bool separates_streams;  /* a stream keeps the memory that it frees: see reuse.c */
    bool is_quiet;      /* a capture is open: all free memory is ready, and none is given back */
    bool has_lost_work; /* on a stream that is gone, and was never known to finish */
    uint32_t stream_count;
    uint64_t stranded_bytes;      /* the free bytes, when last no page was idle */
    uint64_t apart_bytes;         /* live and held, in no region */
    uint64_t past_capacity_bytes; /* the highest earlier one */
    berth_stats totals;           /* the figures that are not above */
    berth_tags tags;
    berth_listener listeners[BERTH_MAX_LISTENERS];
    size_t listener_count;
    bool has_graphs;              /* captured graphs exist, and any stream may be running one */
    atomic_bool has_use_listener; /* some listener `hears_uses`; read without the lock */
    atomic_uintptr_t listening_thread; /* the thread that is inside a listener, or 0 */
    berth_stream *host_work;           /* runs the work of the host stream; made on first use */
    /* Waits for `host_work` that failed, and how many of those a later wait has made up for. */
    uint64_t host_waits_failed, host_waits_made_up;
    uint64_t foreign_blocks;
    berth_span **old_buckets; /* NULL unless the table is growing */
    uint32_t old_bucket_shift;
    berth_gaps gaps;
    berth_largest largest;
    struct berth_slab *slabs;
    size_t records, records_set_aside; /* for an allocation in progress, or by sleeping blocks */
    uint64_t absent;                   /* blocks that are not freed, and have no span for now */
    berth_span *parked, **parked_tail; /* oldest first */

    berth_device_order device_order;
    berth_users users_of_frees; /* the streams that are owed an event */

    berth_condition changed; /* something that a call may be waiting for has ended */
    unsigned waiting_claims; /* calls that have claimed memory, and may be waiting */
    unsigned suspended;      /* threads that have given up the slow lock for a wait */
    uint64_t suspensions;    /* of the slow lock so far */
    uint64_t handovers; /* times that the slow lock has gone to another thread than had it last */
    uintptr_t last_slow_owner;
    uintptr_t slow_owner; /* the thread, or 0 */
    unsigned slow_depth;
    /* If not 0, the slow lock's owner gives up its waits for streams at this time, and fails. */
    uint64_t wait_deadline_ns;
    uintptr_t favoured; /* the thread that others may not overtake, or 0 */

    pthread_mutex_t slow_lock;
    BERTH_ARRAY(berth_region) regions;
    berth_span *holes, holes_end;
    size_t hole_count;
    berth_map pages;                   /* from a mapped page's address to its handle */
    BERTH_ARRAY(uint64_t) spare_pages; /* handles that are held and not mapped */
    BERTH_ARRAY(uint64_t) handles;     /* scratch, as is the next */
    berth_extents runs;
};

#endif
