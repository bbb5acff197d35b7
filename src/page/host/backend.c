/* The host's side of the pager's calls: disk reservations, mapped files, pins and forks. */
#include "base/thread.h"
#include "page/host/host.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SPARE_SLOTS 2 /* a victim is saved before the page that it makes room for is loaded */

/* For the pages that exceed `frames`, besides what children may read. */
static uint64_t disk_needed(const berth_pager *pager, uint64_t frames, uint64_t new_pages)
{
    const berth_host_pages *host = pager->host;
    uint64_t own = berth_excess(pager->used_pages + new_pages, host->borrowed_pages);
    /* Borrowed pages need some frames too. */
    frames -= host->borrowed_pages != 0 ? BERTH_PAGER_LEAST_FRAMES / 2 : 0;
    return own > frames ? (own - frames + SPARE_SLOTS) * pager->page_bytes : 0;
}

int berth_pager_reserve_disk(berth_pager *pager, uint64_t frames, uint64_t new_pages)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    berth_host_pages *host = pager->host;
    uint64_t bytes = disk_needed(pager, frames, new_pages);
    if (bytes != 0 && bytes + host->swap.shared_bytes > host->swap.bytes) {
        berth_swap_file_reap_children(&host->swap);
    }
    uint64_t more =
        bytes != 0 ? berth_excess(bytes + host->swap.shared_bytes, host->swap.bytes) : 0;
    int error = more != 0 ? berth_swap_file_grow(&host->swap, more, true) : 0;
    pager->stats.disk_bytes = host->swap.bytes;
    return error;
}

static berth_status reserve(berth_pager *pager, uint64_t frames, uint64_t new_pages)
{
    int error = berth_pager_reserve_disk(pager, frames, new_pages);
    if (error == 0) {
        return BERTH_OK;
    }
    bool is_full = error == ENOSPC || error == EDQUOT || error == EFBIG;
    return berth_fail(is_full ? BERTH_ERR_NO_MEMORY : BERTH_ERR_IO,
                      "the disk of %.400s has %s for swapping, and cannot take what exceeds %s: %s",
                      pager->options.swap_dir, BERTH_SIZE(pager->stats.disk_bytes),
                      BERTH_SIZE(frames * pager->page_bytes), berth_file_cause(error));
}

static berth_status host_reserve(berth_pager *pager, uint64_t frames)
{
    return reserve(pager, frames, 0);
}

static berth_status open_mapped_file(berth_pager *pager, const berth_pager_request *request)
{
    berth_host_pages *host = pager->host;
    berth_mapped_file *mapped = berth_lazy_take(&host->mapped_records);
    if (mapped == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    snprintf(mapped->path, sizeof(mapped->path), "%s", request->path);
    int error = berth_file_open(&mapped->file, request->path);
    if (error != 0) {
        berth_lazy_give(&host->mapped_records, mapped);
        return error == ENODEV ? BERTH_FAIL(BERTH_ERR_IO, "%.500s is no plain file", request->path)
                               : berth_fail_errno(BERTH_ERR_IO, error, request->path);
    }
    mapped->references = 1;
    mapped->next = host->mapped_files;
    host->admitted_file = host->mapped_files = mapped;
    uint64_t bytes = mapped->file.bytes;
    if (request->file_bytes > berth_excess(bytes, request->file_offset)) {
        berth_mapped_file_release(pager, mapped);
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          "%.500s has %" PRIu64 " bytes, and not %" PRIu64 " from offset %" PRIu64,
                          request->path, bytes, request->file_bytes, request->file_offset);
    }
    return BERTH_OK;
}

static berth_status host_admit(berth_pager *pager, const berth_pager_request *request,
                               uint64_t start, uint64_t new_pages)
{
    (void)start;
    berth_limit_start(pager);
    if (request->path != NULL || pager->used_pages + new_pages > pager->frames) {
        berth_workers_start(pager);
    }
    BERTH_TRY(berth_limit_check(pager));
    return request->path != NULL ? open_mapped_file(pager, request)
                                 : reserve(pager, pager->frames, new_pages);
}

/* Makes a page of a new block empty, whatever it had. The block has all of the page. Unlocks. */
static int clear(berth_pager *pager, berth_page *page)
{
    while (page->state == BERTH_LOADING || page->state == BERTH_SAVING) {
        pthread_cond_wait(&pager->host->transfer_ended, &pager->lock);
    }
    berth_copy_drop(pager, page);
    page->is_zero = false;
    if (!berth_page_has_frame(page)) {
        berth_page_become(pager, page, BERTH_EMPTY);
        return 0;
    }
    berth_page_become(pager, page, BERTH_IDLE);
    int error = berth_frame_take(pager, page, NULL, 0);
    if (error != 0) {
        berth_page_become(pager, page, BERTH_DIRTY);
    }
    return error;
}

static berth_status back_by_file(berth_pager *pager, const berth_pager_request *request,
                                 uint64_t start)
{
    berth_mapped_file *mapped = pager->host->admitted_file;
    int error = 0;
    for (uint64_t done = 0; done < request->file_bytes && error == 0; done += pager->page_bytes) {
        berth_page *page = berth_page_at(pager, start + done);
        error = clear(pager, page);
        if (error == 0) {
            uint64_t bytes = berth_min(request->file_bytes - done, pager->page_bytes);
            page->copy = (berth_page_copy){&mapped->file, request->file_offset + done, 0,
                                           (uint32_t)bytes, .is_mapped = true};
            mapped->references++;
            pager->host->borrowed_pages++;
            berth_page_become(pager, page, BERTH_AWAY);
        }
    }
    berth_mapped_file_release(pager, mapped);
    return error == 0 ? BERTH_OK : berth_failure_of_store(pager, error);
}

/* While the program fits, its blocks are plain memory, which a system call can take too. */
static berth_status host_populate(berth_pager *pager, const berth_pager_request *request,
                                  uint64_t start)
{
    if (request->path != NULL) {
        return back_by_file(pager, request, start);
    }
    BERTH_EACH_PAGE(page, pager, start, start + request->bytes) {
        berth_page_populate(pager, page);
    }
    return BERTH_OK;
}

static void host_vacate(berth_pager *pager, berth_page *page)
{
    if (page->state == BERTH_LOADING || page->state == BERTH_SAVING) {
        pager->host->freed_in_flight += !page->was_freed;
        page->was_freed = true;
        return;
    }
    berth_copy_drop(pager, page);
    page->is_watched = false;
    berth_page_become(pager, page, berth_page_has_frame(page) ? BERTH_IDLE : BERTH_EMPTY);
    if (page->state == BERTH_IDLE) {
        berth_frame_protect(pager, page);
    }
}

/* Unless the run is pinned, the workers load it, and a thread that gets ahead of them faults. */
static berth_status host_bring(berth_pager *pager, const berth_page_hold *hold,
                               const berth_page_run *run)
{
    if (hold->runs == run) {
        berth_fault_forget_recent(pager, true);
    }
    if (pager->in_state[BERTH_AWAY] != 0) {
        berth_workers_start(pager);
    }
    for (berth_page *page = &pager->pages[run->first]; page < &pager->pages[run->end]; page++) {
        bool is_present = page->state == BERTH_CLEAN || page->state == BERTH_DIRTY;
        page->is_watched = false;
        if (hold->pins) {
            berth_workers_wake(pager);
        }
        int error = is_present || hold->pins ? berth_page_serve(pager, page, run->writes) : 0;
        if (error != 0) {
            return berth_failure_of_store(pager, error);
        }
    }
    return BERTH_OK;
}

static void host_advance(berth_pager *pager)
{
    berth_workers_wake(pager);
}

static berth_status host_shrink(berth_pager *pager, uint64_t frames)
{
    if (pager->resident > frames) {
        berth_fault_forget_recent(pager, false);
        berth_workers_start(pager);
    }
    int error = berth_pages_shrink_to(pager, frames);
    return error == 0 ? BERTH_OK : berth_failure_of_store(pager, error);
}

static void init_conditions(berth_host_pages *host)
{
    pthread_cond_init(&host->transfer_ended, NULL);
    pthread_cond_init(&host->has_work, NULL);
}

/* The copies in the parent's file are borrowed from now on. */
static void start_as_child(berth_pager *pager)
{
    berth_host_pages *host = pager->host;
    host->borrowed_pages += host->swap.taken_bytes / pager->page_bytes;
    berth_swap_file_in_child(&host->swap);
    berth_holds_close_others(pager);
    init_conditions(host);
    host->worker_count = host->idle_workers = host->waiters = 0;
    host->limit.has_thread = false;
    host->has_told_start |= berth_pager_swaps(pager);
    pager->stats.disk_bytes = 0;
}

static void on_fork(void *owner, berth_fork_phase phase)
{
    /* The first pager to enter has seen the thread's own signal mask, and the last one restores it.
     * Forks come one at a time. */
    static berth_pager_guard first_guard;
    static unsigned entered;
    berth_pager *pager = owner;
    berth_host_pages *host = pager->host;
    if (phase == BERTH_FORK_LAST) {
        berth_pager_enter(pager, entered++ == 0 ? &first_guard : &(berth_pager_guard){0});
        host->is_forking = true;
        atomic_store(&host->forking_thread, (uintptr_t)pthread_self());
        while (pager->in_state[BERTH_LOADING] + pager->in_state[BERTH_SAVING] != 0) {
            pthread_cond_wait(&host->transfer_ended, &pager->lock);
        }
        berth_frames_before_fork(pager);
        berth_swap_file_before_fork(&host->swap);
        host->forks++;
    } else if (phase == BERTH_FORK_PARENT || phase == BERTH_FORK_CHILD) {
        host->is_forking = false;
        atomic_store(&host->forking_thread, 0);
        if (phase == BERTH_FORK_CHILD) {
            start_as_child(pager);
        } else {
            berth_swap_file_in_parent(&host->swap);
            berth_pager_reserve_disk(pager, pager->frames,
                                     0); /* or the next allocation says why not */
            pthread_cond_broadcast(&host->transfer_ended);
            berth_workers_wake(pager);
        }
        if (--entered == 0) {
            berth_pager_leave(pager, &first_guard, BERTH_OK);
        } else {
            pthread_mutex_unlock(&pager->lock);
        }
    }
}

static berth_status host_open(berth_pager *pager)
{
    berth_host_pages *host = pager->host = calloc(1, sizeof(*host));
    if (host == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    init_conditions(host);
    host->limit.system.meminfo = BERTH_NO_DESCRIPTOR;
    host->mapped_records.record_bytes = sizeof(berth_mapped_file);
    host->fork_hook = (berth_fork_hook){.run = on_fork, .owner = pager};
    BERTH_TRY(berth_frames_open(pager));
    BERTH_TRY(berth_swap_file_open(&host->swap, pager->options.swap_dir, pager->quota));
    BERTH_TRY(berth_limit_open(pager));
    BERTH_TRY(berth_fork_hook_add(&host->fork_hook));
    return berth_faults_serve(pager->start, pager->start + pager->page_count * pager->page_bytes,
                              berth_fault_serve, pager);
}

static void host_close(berth_pager *pager)
{
    berth_host_pages *host = pager->host;
    if (host == NULL) {
        return;
    }
    berth_fork_hook_remove(&host->fork_hook);
    berth_workers_stop(pager);
    berth_limit_close(pager);
    berth_faults_stop(pager->start);
    berth_frames_close(pager);
    berth_swap_file_close(&host->swap);
    for (const berth_mapped_file *file = host->mapped_files; file != NULL; file = file->next) {
        berth_descriptor_close(file->file.descriptor);
    }
    berth_lazy_close(&host->mapped_records);
    pthread_cond_destroy(&host->transfer_ended);
    pthread_cond_destroy(&host->has_work);
    free(host);
}

const berth_page_backend berth_host_backend = {
    .open = host_open,
    .close = host_close,
    .admit = host_admit,
    .vacate = host_vacate,
    .bring = host_bring,
    .advance = host_advance,
    .shrink = host_shrink,
    .populate = host_populate,
    .reserve = host_reserve,
    .stream = berth_fault_expect_scan,
};

/* Gives back what is free in the file, but for the room that the live pages are promised. */
static void trim_disk(berth_pager *pager)
{
    berth_swap_file *swap = &pager->host->swap;
    berth_swap_file_reap_children(swap);
    uint64_t keep_bytes = berth_excess(disk_needed(pager, pager->frames, 0) + swap->shared_bytes,
                                       swap->taken_bytes + swap->kept_bytes);
    for (uint64_t before = UINT64_MAX; swap->bytes < before;) {
        before = swap->bytes;
        berth_space *surplus = berth_swap_file_take_surplus(swap, keep_bytes);
        if (surplus != NULL) {
            berth_swap_file_retire(swap, surplus, berth_swap_file_punch(swap->file, surplus));
        }
    }
}

void berth_pager_trim(berth_pager *pager, uint64_t keep_bytes)
{
    if (pager->backend != &berth_host_backend) {
        return;
    }
    berth_pager_guard guard;
    berth_pager_enter(pager, &guard);
    /* A page that was freed during its transfer has its frame and its slot until that ends. */
    while (pager->host->freed_in_flight != 0) {
        pthread_cond_wait(&pager->host->transfer_ended, &pager->lock);
    }
    berth_page *idle = NULL;
    while (pager->resident * pager->page_bytes > keep_bytes &&
           (idle = berth_replacement_first(pager, BERTH_QUEUE_IDLE)) != NULL &&
           berth_frame_take(pager, idle, NULL, 0) == 0) {
    }
    pager->peak_used_pages = pager->used_pages;
    trim_disk(pager);
    berth_pager_reserve_disk(pager, pager->frames, 0);
    berth_pager_leave(pager, &guard, BERTH_OK);
}

/* Sets `*start` and `*end` to the whole pages that it has cleared. */
static berth_status clear_whole_pages(berth_pager *pager, uint64_t *start, uint64_t *end)
{
    const berth_section *section = berth_section_in(pager, *start, *start + 1);
    if (section == NULL || *end > section->block_end) {
        return BERTH_FAIL(BERTH_ERR_ADDRESS, "the range at %p is not in one paged block",
                          berth_pointer(*start));
    }
    uint64_t first = berth_min(berth_round_up(*start, pager->page_bytes), *end);
    *end = berth_max(berth_round_down(*end, pager->page_bytes), first);
    *start = first;
    for (uint64_t at = *start; at < *end; at += pager->page_bytes) {
        berth_page *page = berth_page_at(pager, at);
        int error = clear(pager, page);
        if (error != 0) {
            return berth_failure_of_store(pager, error);
        }
        page->is_zero = true;
        if (!berth_pager_swaps(pager)) {
            berth_page_populate(pager, page);
        }
        error = page->holds != 0 ? berth_page_serve(pager, page, true) : 0; /* it may be pinned */
        if (error != 0) {
            return berth_failure_of_store(pager, error);
        }
    }
    berth_pager_reserve_disk(pager, pager->frames, 0);
    return BERTH_OK;
}

berth_status berth_pager_zero(berth_pager *pager, uint64_t address, uint64_t bytes)
{
    if (pager->backend != &berth_host_backend) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED, "only the host's pages can be set to zero");
    }
    uint64_t start = address;
    uint64_t end = berth_add_saturating(address, bytes);
    berth_pager_guard guard;
    berth_pager_enter(pager, &guard);
    BERTH_TRY(berth_pager_leave(pager, &guard, clear_whole_pages(pager, &start, &end)));
    memset(berth_pointer(address), 0, start - address);
    memset(berth_pointer(end), 0, address + bytes - end);
    return BERTH_OK;
}

void berth_pager_tamper(berth_pager *pager, berth_tamper tamper)
{
    berth_pager_guard guard;
    berth_pager_enter(pager, &guard);
    pager->host->tamper = tamper;
    berth_pager_leave(pager, &guard, BERTH_OK);
}
