/* Paging on the host. An absent page has no access, and a clean one is read-only, so that a fault
 * shows each use that the pager must know of. A page is read at a side address and then moved in,
 * so no thread sees half of it.
 *
 * Whichever thread needs a page does the transfers for it. Workers only do them sooner, so a fault
 * is served where there are none, as in a child that has just been forked. Functions that return an
 * int return 0 or a failure of the store. */
#ifndef BERTH_PAGE_HOST_HOST_H
#define BERTH_PAGE_HOST_HOST_H
#include "base/process.h"
#include "base/system.h"
#include "base/thread.h"
#include "device/host/faults.h"
#include "page/state.h"
#include "store/swap_file.h"

#define BERTH_PAGE_WORKERS 8
#define BERTH_SIDE_PAGES 64 /* the most loads in flight */
#define BERTH_RECENT_FAULTS 512

/* Around the pager's own access to a page whose protection keeps the program out. ThreadSanitizer
 * cannot see that order, and takes a new mapping for a write. */
#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#define BERTH_BEGIN_PROTECTED() AnnotateIgnoreReadsBegin(__FILE__, __LINE__)
#define BERTH_END_PROTECTED() AnnotateIgnoreReadsEnd(__FILE__, __LINE__)
#else
#define BERTH_BEGIN_PROTECTED() ((void)0)
#define BERTH_END_PROTECTED() ((void)0)
#endif

/* A user's file, which lasts while some page's copy is in it. */
typedef struct berth_mapped_file {
    berth_file file;
    uint64_t references;
    struct berth_mapped_file *next;
    char path[512];
} berth_mapped_file;

typedef struct berth_recent_fault {
    uintptr_t thread;
    berth_page *page;
} berth_recent_fault;

/* What the process may have. */
typedef struct berth_process_limit {
    berth_system system;
    berth_process_file statm;
    pthread_t thread;
    bool has_thread, has_told_excess;
    pthread_cond_t wake;
    uint64_t other_bytes;    /* resident and not paged, as last measured */
    uint64_t expected_bytes; /* and what that is about to become, until `expected_until_ns` */
    uint64_t expected_until_ns;
    uint64_t system_bytes; /* what the system leaves the process, as last measured */
    uint64_t file_bytes,
        least_file_bytes;             /* of mapped files: as last measured, and since a page-out */
    uint64_t reads_mappings_until_ns; /* the program is taken to go on reading such files */
    /* What the latest exact count of the sparse frames found, and its time and conditions. */
    uint64_t unsupplied_bytes, count_ns, counted_frames, counted_process_bytes;
    berth_queue sparse; /* the pages whose frames may be sparse */
} berth_process_limit;

typedef struct berth_host_pages {
    void *mapping;
    uint64_t mapping_bytes;
    uint64_t sides_in_use; /* a bit for each side page; they follow the last page */
    uint64_t needed_loads; /* that are in flight, for a fault or a pin */
    berth_fork_hook fork_hook;
    atomic_uintptr_t forking_thread; /* which has the lock; 0 if there is none */
    bool is_forking, is_closing;
    uint32_t forks;

    berth_swap_file swap;
    berth_tamper tamper;
    berth_lazy_slab mapped_records;
    berth_mapped_file *mapped_files, *admitted_file;
    uint64_t borrowed_pages; /* whose copies are in a user's file or an ancestor's */
    pthread_cond_t transfer_ended;
    uint64_t freed_in_flight; /* pages with `was_freed` */
    bool saves_fail;          /* so none is started that nobody waits for */

    pthread_t workers[BERTH_PAGE_WORKERS];
    size_t worker_count, idle_workers;
    pthread_cond_t has_work;
    uint64_t saves_owed, saved_early; /* by the watermark */

    berth_recent_fault recent[BERTH_RECENT_FAULTS]; /* oldest first */
    size_t recent_count;
    uintptr_t favoured_thread; /* whose recent pages no other thread displaces */
    uint64_t favour_left;
    uint64_t watches_allowed;

    unsigned waiters;
    uint64_t wait_start_ns, period_start_ns, waited_before_period_ns;
    bool has_told_start, has_told_waits;
    const berth_mapped_file *failed_file; /* of the latest failure; NULL for the swap file */
    bool failed_to_write;

    berth_process_limit limit;
} berth_host_pages;

/* frames.c: the mappings. */

berth_status berth_frames_open(berth_pager *pager);
void berth_frames_close(berth_pager *pager);
void berth_frames_before_fork(const berth_pager *pager);
/* Gives a resident page the access that its state and its watch call for. */
int berth_frame_protect(berth_pager *pager, berth_page *page);
/* Takes the frame of an idle or a clean page, and maps it, writable, at the address `to`. An
 * address of 0 gives it back to the system. After a failure, the page may have lost its frame. */
int berth_frame_take(berth_pager *pager, berth_page *from, berth_page *receiver, uint64_t to);
/* Maps a new frame of zeros at `to`, for `receiver`. */
int berth_frame_make(berth_pager *pager, berth_page *receiver, uint64_t to);
/* Moves the frame at a side address to the page, whose state says what access it gets. */
int berth_frame_move_in(berth_pager *pager, berth_page *page, uint64_t side);
/* Drops the frame at a side address. */
void berth_frame_discard(berth_pager *pager, berth_page *receiver, uint64_t side);

/* transfer.c: saves and loads. */

void berth_copy_drop(berth_pager *pager, berth_page *page);
/* Takes a reference to the file off, and closes it with the last. */
void berth_mapped_file_release(berth_pager *pager, berth_mapped_file *file);
/* Makes a clean page dirty. */
void berth_page_dirty(berth_pager *pager, berth_page *page);
/* Writes a dirty page out: because its frame is wanted now, or ahead of that. Unlocks. */
int berth_page_save(berth_pager *pager, berth_page *page, bool is_victim);
/* Gives an empty page a frame, if one can be had with no transfer and no eviction. */
void berth_page_populate(berth_pager *pager, berth_page *page);
/* Does one step towards giving an absent page its frame: a save, a wait, or the load. The page may
 * be in any state afterwards. Unlocks. */
int berth_page_fetch(berth_pager *pager, berth_page *page, bool is_needed);
/* Makes the page usable, for writing too if asked. Unlocks. */
int berth_page_serve(berth_pager *pager, berth_page *page, bool writes);
/* Unlocks. */
int berth_pages_shrink_to(berth_pager *pager, uint64_t frames);

/* notices.c */

/* These two count the time between them as waiting for the disk. */
void berth_wait_begin(berth_pager *pager);
void berth_wait_end(berth_pager *pager);
/* Unlocks. */
void berth_notice_send(berth_pager *pager, berth_paging_notice notice, const char *text);
/* Gives the user the notices that are due. Unlocks. */
void berth_notices_send(berth_pager *pager);
/* Puts the latest failure into words. */
void berth_failure_describe(const berth_pager *pager, int error, char *text, size_t room);
/* The same as the thread's message, with a status. */
berth_status berth_failure_of_store(const berth_pager *pager, int error);

/* workers.c */

/* Starts the workers that are missing. Not for a signal handler. */
void berth_workers_start(berth_pager *pager);
/* Wakes one if there is work. */
void berth_workers_wake(berth_pager *pager);
/* Needs no lock. */
void berth_workers_stop(berth_pager *pager);

/* fault.c */

berth_fault_fn berth_fault_serve;
/* The backend's `stream`. */
void berth_fault_expect_scan(berth_pager *pager, uint32_t first, uint32_t end);
/* Lets the pages of the latest faults be evicted. */
void berth_fault_forget_recent(berth_pager *pager, bool watches);

/* limit.c */

berth_status berth_limit_open(berth_pager *pager);
/* Starts the thread that follows the limits, if it is missing. Not for a signal handler. */
void berth_limit_start(berth_pager *pager);
/* Fails if the process's limit leaves too few frames to work with. */
berth_status berth_limit_check(berth_pager *pager);
/* Whether a page may get its frame before it is touched. Other processes cannot see such frames,
 * and would count on the same memory. */
bool berth_limit_allows_untouched_frame(const berth_pager *pager);
/* Notes whether the kernel may not have supplied all of the page's frame. */
void berth_limit_note_sparse(berth_pager *pager, berth_page *page, bool may_be);
/* Needs no lock. */
void berth_limit_close(berth_pager *pager);

/* mappings.c. Asks the kernel to take the pages of mapped files. Needs no lock. */

void berth_mappings_page_out(void);

/* backend.c */

/* Whether this thread is in a handler of fork() that runs between Berth's own. Needs no lock. */
static inline bool berth_pager_is_inside_fork(const berth_pager *pager)
{
    return atomic_load(&pager->host->forking_thread) == (uintptr_t)pthread_self();
}

/* Reserves the disk that `frames` call for, with `new_pages` more in use. */
int berth_pager_reserve_disk(berth_pager *pager, uint64_t frames, uint64_t new_pages);

#endif
