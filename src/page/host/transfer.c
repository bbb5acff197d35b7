/* Saving pages, loading them, and finding frames for them. */
#include "page/host/host.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define TRIES 3 /* of a transfer */
/* Frames that no block is on are moved, once there are this share more than were ever in use. */
#define IDLE_SHARE 16
#define IDLE_FRAMES 8
#define GROWTH_SHARE 16 /* a file that grows by itself does so by this share, at most */
#define MOST_GROWTH_PAGES 32
#define WATCHES_PER_LOAD 32 /* a watch costs about a hundredth of a load */

static bool is_own(const berth_pager *pager, const berth_page_copy *copy)
{
    return copy->file != NULL && copy->file == pager->host->swap.file;
}

void berth_mapped_file_release(berth_pager *pager, berth_mapped_file *file)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    berth_host_pages *host = pager->host;
    if (--file->references == 0) {
        berth_mapped_file **link = &host->mapped_files;
        while (*link != file) {
            link = &(*link)->next;
        }
        *link = file->next;
        host->failed_file = host->failed_file != file ? host->failed_file : NULL;
        berth_descriptor_close(file->file.descriptor);
        berth_lazy_give(&host->mapped_records, file);
    }
}

static void end_early_save(berth_host_pages *host, berth_page *page)
{
    host->saved_early -= page->is_saved_early;
    page->is_saved_early = false;
}

void berth_copy_drop(berth_pager *pager, berth_page *page)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    berth_page_copy *copy = &page->copy;
    if (is_own(pager, copy)) {
        berth_swap_file_give(&pager->host->swap, copy->extent);
    } else if (copy->file != NULL) {
        pager->host->borrowed_pages--;
    }
    if (copy->is_mapped) {
        berth_mapped_file_release(pager, (berth_mapped_file *)copy->file);
    }
    *copy = (berth_page_copy){0};
    page->has_failed = false;
    end_early_save(pager->host, page);
}

void berth_page_dirty(berth_pager *pager, berth_page *page)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    bool was_borrowed = page->copy.file != NULL && !is_own(pager, &page->copy);
    berth_copy_drop(pager, page);
    page->is_zero = false;
    berth_page_become(pager, page, BERTH_DIRTY);
    if (was_borrowed) {
        berth_pager_reserve_disk(pager, pager->frames,
                                 0); /* if that fails, the next allocation says so */
    }
}

static uint64_t in_flight(const berth_pager *pager)
{
    return pager->in_state[BERTH_LOADING] + pager->in_state[BERTH_SAVING];
}

static void await_transfer(berth_pager *pager)
{
    pthread_cond_wait(&pager->host->transfer_ended, &pager->lock);
}

/* The page may have lost its blocks during the transfer, and may have new ones. */
static void end_transfer(berth_pager *pager, berth_page *page, bool has_copy)
{
    if (page->was_freed || !has_copy) {
        berth_copy_drop(pager, page);
        page->is_zero = false;
    }
    page->is_watched &= !page->was_freed && page->holds == 0 && !page->is_recent;
    berth_page_become(pager, page,
                      page->live_bytes == 0          ? BERTH_IDLE
                      : page->was_freed || !has_copy ? BERTH_DIRTY
                                                     : BERTH_CLEAN);
    pager->host->freed_in_flight -= page->was_freed;
    page->was_freed = false;
    pthread_cond_broadcast(&pager->host->transfer_ended);
}

static int take_extent(berth_pager *pager, berth_space **extent)
{
    berth_swap_file *swap = &pager->host->swap;
    uint64_t page = pager->page_bytes;
    int error = 0;
    if (swap->free.free_bytes == 0) {
        berth_swap_file_reap_children(swap);
    }
    /* Growing waits for the transfers in flight, so it is not done for each page. */
    if (swap->free.free_bytes == 0) {
        berth_swap_file_grow(
            swap, berth_min(swap->bytes / page / GROWTH_SHARE + 1, MOST_GROWTH_PAGES) * page, true);
        error = swap->free.free_bytes == 0 ? berth_swap_file_grow(swap, page, true) : 0;
    }
    pager->stats.disk_bytes = swap->bytes;
    *extent = error == 0 ? berth_swap_file_take(swap, page) : NULL;
    return error == 0 && *extent == NULL ? ENOMEM : error;
}

/* With the disk full, a resident page's copy is the one that can be spared. Only a victim may take
 * it, or two pages could take each other's for ever. */
static int take_slot(berth_pager *pager, bool is_victim, berth_space **slot)
{
    int error = take_extent(pager, slot);
    const berth_queue *clean = &pager->queues[BERTH_QUEUE_CLEAN_LATEST];
    for (uint32_t place = clean->count; error != 0 && is_victim && place > 0; place--) {
        berth_page *page = &pager->pages[clean->entries[place].item];
        if (page->state == BERTH_CLEAN && is_own(pager, &page->copy) &&
            !berth_swap_file_is_shared(&pager->host->swap, page->copy.extent)) {
            berth_page_dirty(pager, page);
            berth_frame_protect(pager, page);
            return take_extent(pager, slot);
        }
    }
    return error;
}

/* From the first to the last sector that a block is on. */
static berth_page_copy live_part(const berth_pager *pager, const berth_page *page)
{
    uint64_t start = berth_page_start(pager, page);
    uint64_t end = start + pager->page_bytes;
    uint64_t first = berth_max(berth_section_in(pager, start, end)->range.start, start);
    uint64_t last = berth_min(berth_ranges_before(&pager->sections, end)->end, end);
    return (berth_page_copy){.start = (uint32_t)berth_round_down(first - start, BERTH_SECTOR),
                             .end = (uint32_t)berth_round_up(last - start, BERTH_SECTOR),
                             .has_checksum = true};
}

static berth_io_request request_for(const berth_page_copy *copy, uint64_t frame, bool writes)
{
    return (berth_io_request){writes, berth_pointer(frame + copy->start), copy->end - copy->start,
                              copy->offset + copy->start};
}

static bool is_all_zeros(const berth_io_request *request)
{
    const uint64_t *words = (const uint64_t *)(const void *)request->memory;
    for (uint64_t i = 0; i < request->bytes / sizeof(*words); i += 4) {
        if ((words[i] | words[i + 1] | words[i + 2] | words[i + 3]) != 0) {
            return false;
        }
    }
    return true;
}

static int write_copy(berth_page_copy *copy, uint64_t frame, berth_tamper tamper, bool *is_zero)
{
    berth_io_request request = request_for(copy, frame, true);
    BERTH_BEGIN_PROTECTED();
    *is_zero = is_all_zeros(&request);
    copy->checksum = *is_zero ? 0 : berth_checksum(request.memory, request.bytes);
    BERTH_END_PROTECTED();
    if (*is_zero) {
        return 0;
    }
    int error = EIO;
    for (int tries = 0; tries < TRIES && error != 0; tries++) {
        error = berth_file_transfer(copy->file, request, tamper);
    }
    return error;
}

int berth_page_save(berth_pager *pager, berth_page *page, bool is_victim)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    berth_host_pages *host = pager->host;
    BERTH_ASSERT(page->state == BERTH_DIRTY && page->holds == 0 && !host->is_forking);
    berth_space *slot = NULL;
    int error = take_slot(pager, is_victim, &slot);
    if (error == 0) {
        berth_page_copy copy = live_part(pager, page);
        copy.file = host->swap.file;
        copy.extent = slot;
        copy.offset = slot->range.start;
        pager->stats.disk_is_ram = copy.file->is_ram;
        berth_page_become(pager, page, BERTH_SAVING);
        error = berth_frame_protect(pager, page);
        berth_tamper tamper = host->tamper;
        bool is_zero = false;
        pthread_mutex_unlock(&pager->lock);
        error =
            error != 0 ? error : write_copy(&copy, berth_page_start(pager, page), tamper, &is_zero);
        pthread_mutex_lock(&pager->lock);
        page->copy = copy;
        if (is_zero) {
            berth_copy_drop(pager, page);
        }
        page->is_zero = is_zero;
        pager->stats.written_bytes += error == 0 && !is_zero ? copy.end - copy.start : 0;
        end_transfer(pager, page, error == 0);
        berth_frame_protect(pager, page); /* if that fails, the next fault tries again */
    }
    host->saves_fail = error != 0;
    host->failed_to_write |= error != 0;
    return error;
}

static int read_copy(berth_page_copy *copy, uint64_t frame, uint64_t page_bytes,
                     berth_tamper tamper)
{
    berth_io_request request = request_for(copy, frame, false);
    int error = berth_file_transfer(copy->file, request, tamper);
    bool has_changed = copy->is_mapped && berth_file_has_changed(copy->file);
    if (error != 0 || (has_changed && !copy->has_checksum)) {
        return has_changed ? BERTH_FILE_CHANGED : error;
    }
    if (copy->is_mapped) {
        memset(request.memory + request.bytes, 0, page_bytes - request.bytes);
    }
    uint64_t checksum = berth_checksum(request.memory, berth_round_up(request.bytes, BERTH_SECTOR));
    if (copy->has_checksum && checksum != copy->checksum) {
        return copy->is_mapped ? BERTH_FILE_CHANGED : BERTH_FILE_CORRUPT;
    }
    copy->checksum = checksum;
    copy->has_checksum = true;
    return 0;
}

/* `donor` is an idle or a clean page, or NULL for a new frame. A frame from before a fork may be
 * shared with the child, and would be copied in small pages. */
static int give_frame(berth_pager *pager, berth_page *donor, berth_page *receiver, uint64_t to)
{
    berth_host_pages *host = pager->host;
    if (donor != NULL) {
        host->saves_owed += donor->is_saved_early;
        end_early_save(host, donor);
        /* Before Linux 6.17, a frame that the program has advised or locked in part cannot move. */
        if (!receiver->is_zero && donor->frame_forks == host->forks &&
            berth_frame_take(pager, donor, receiver, to) == 0) {
            return 0;
        }
    }
    bool has_old_frame = donor != NULL && berth_page_has_frame(donor);
    int error = has_old_frame ? berth_frame_take(pager, donor, NULL, 0) : 0;
    return error != 0 ? error : berth_frame_make(pager, receiver, to);
}

static int load(berth_pager *pager, berth_page *page, berth_page *donor, bool is_needed)
{
    berth_host_pages *host = pager->host;
    uint64_t number = (uint64_t)__builtin_ctzll(~host->sides_in_use);
    uint64_t side = pager->start + (pager->page_count + number) * pager->page_bytes;
    int error = give_frame(pager, donor, page, side);
    if (error != 0) {
        return error;
    }
    host->sides_in_use |= UINT64_C(1) << number;
    host->needed_loads += is_needed;
    host->watches_allowed =
        berth_min(host->watches_allowed + WATCHES_PER_LOAD, WATCHES_PER_LOAD * pager->frames);
    page->is_watched = !is_needed;
    berth_page_become(pager, page, BERTH_LOADING);
    berth_replacement_note_load(pager, page, !is_needed && page->holds == 0);
    berth_page_copy copy = page->copy;
    berth_tamper tamper = host->tamper;
    berth_workers_wake(pager);
    pthread_mutex_unlock(&pager->lock);
    error = EIO;
    for (int tries = 0; tries < TRIES && error != 0; tries++) {
        error = read_copy(&copy, side, pager->page_bytes, tamper);
    }
    pthread_mutex_lock(&pager->lock);
    host->sides_in_use &= ~(UINT64_C(1) << number);
    host->needed_loads -= is_needed;
    pager->stats.read_bytes += error == 0 ? copy.end - copy.start : 0;
    if (error == 0 && !page->was_freed) {
        page->copy = copy;
        end_transfer(pager, page, true);
        error = berth_frame_move_in(pager, page, side);
        if (error == 0) {
            return 0;
        }
    }
    host->failed_file = copy.is_mapped ? (berth_mapped_file *)copy.file : NULL;
    berth_frame_discard(pager, page, side);
    if (page->was_freed) {
        berth_copy_drop(pager, page);
        error = 0;
    }
    berth_page_become(pager, page, page->was_freed ? BERTH_EMPTY : BERTH_AWAY);
    host->freed_in_flight -= page->was_freed;
    page->was_freed = page->is_watched = false;
    pthread_cond_broadcast(&host->transfer_ended);
    return error;
}

/* The frame comes writable, with whatever bytes it had unless the page must read as zeros. */
static int fill(berth_pager *pager, berth_page *page, berth_page *donor)
{
    int error = give_frame(pager, donor, page, berth_page_start(pager, page));
    if (error == 0) {
        page->protection = PROT_READ | PROT_WRITE;
        page->is_zero = page->is_watched = false;
        berth_page_become(pager, page, BERTH_DIRTY);
    }
    return error;
}

static bool may_grow(const berth_pager *pager)
{
    uint64_t usual = pager->peak_used_pages + pager->peak_used_pages / IDLE_SHARE + IDLE_FRAMES;
    return pager->resident < pager->frames &&
           (pager->resident < usual || pager->in_state[BERTH_IDLE] == 0);
}

void berth_page_populate(berth_pager *pager, berth_page *page)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    if (page->state == BERTH_EMPTY && berth_replacement_room(pager) != 0 &&
        berth_limit_allows_untouched_frame(pager)) {
        fill(pager, page,
             may_grow(pager) ? NULL : berth_replacement_first(pager, BERTH_QUEUE_IDLE));
    }
}

/* Does one step towards a page whose frame can be taken at once. Sets `*donor` if there is one, and
 * `*is_stuck` if no page can leave, now or after the transfers that are worth waiting for. Unlocks.
 */
static int find_donor(berth_pager *pager, bool awaits_needed_loads, berth_page **donor,
                      bool *is_stuck)
{
    berth_host_pages *host = pager->host;
    berth_page *victim = berth_replacement_first(pager, BERTH_QUEUE_IDLE);
    victim = victim != NULL ? victim : berth_replacement_victim(pager);
    int error = 0;
    if (victim != NULL && victim->state == BERTH_DIRTY) {
        host->saves_owed = berth_min(host->saves_owed + 2, berth_replacement_window(pager));
        berth_workers_wake(pager);
        error = berth_page_save(pager, victim, true);
        if (error == 0) {
            return 0;
        }
        victim = berth_replacement_farthest(pager, false);
    }
    if (victim != NULL && victim->state != BERTH_SAVING) {
        *donor = victim;
        return 0;
    }
    uint64_t awaited = in_flight(pager) - (awaits_needed_loads ? 0 : host->needed_loads);
    *is_stuck = victim == NULL && (error != 0 || awaited == 0);
    if (!*is_stuck) {
        await_transfer(pager);
    }
    return *is_stuck ? error : 0;
}

int berth_page_fetch(berth_pager *pager, berth_page *page, bool is_needed)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    berth_host_pages *host = pager->host;
    berth_page *donor = NULL;
    bool is_stuck = false;
    int error = 0;
    if (!host->is_forking && !may_grow(pager)) {
        /* A page that another thread needs will not give up its frame once it has come. */
        error = find_donor(pager, !is_needed, &donor, &is_stuck);
        if (donor == NULL && !is_stuck) {
            return 0;
        }
    }
    if (is_stuck && is_needed && berth_holds_drop_longest_run(pager)) {
        return 0;
    }
    /* Pages that are pinned or recent cannot leave, and the frames that they take are lent. Beyond
     * those, a page that cannot be saved is a failure. */
    uint64_t most = pager->frames + pager->held_pages + host->recent_count + BERTH_SIDE_PAGES / 8;
    if (is_stuck && (!is_needed || (error != 0 && pager->resident >= most))) {
        return error;
    }
    if (berth_page_has_frame(page) || page->live_bytes == 0) {
        return 0;
    }
    if (host->is_forking || host->sides_in_use == UINT64_MAX) {
        await_transfer(pager);
        return 0;
    }
    host->failed_to_write = false;
    return page->state == BERTH_AWAY ? load(pager, page, donor, is_needed)
                                     : fill(pager, page, donor);
}

static bool is_ready(const berth_page *page, bool writes)
{
    return page->live_bytes == 0 || page->state == BERTH_CLEAN || page->state == BERTH_DIRTY ||
           (page->state == BERTH_SAVING && !writes);
}

int berth_page_serve(berth_pager *pager, berth_page *page, bool writes)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    int error = 0;
    if (!is_ready(page, writes)) {
        berth_wait_begin(pager);
        while (error == 0 && !is_ready(page, writes)) {
            if (berth_page_has_frame(page)) {
                await_transfer(pager);
            } else {
                error = berth_page_fetch(pager, page, true);
            }
        }
        berth_wait_end(pager);
    }
    if (error != 0 || page->live_bytes == 0) {
        return error;
    }
    if (writes && page->state == BERTH_CLEAN) {
        berth_page_dirty(pager, page);
    }
    page->is_watched = false;
    return berth_frame_protect(pager, page);
}

int berth_pages_shrink_to(berth_pager *pager, uint64_t frames)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    bool is_stuck = false;
    int error = 0;
    /* Other threads' faults could bring pages back for ever. */
    uint64_t owed = berth_excess(pager->resident, frames);
    while (owed != 0 && pager->resident > frames && !is_stuck && error == 0 &&
           !pager->host->is_closing) {
        berth_page *donor = NULL;
        if (pager->host->is_forking) {
            await_transfer(pager);
        } else {
            error = find_donor(pager, true, &donor, &is_stuck);
        }
        if (donor != NULL) {
            pager->host->saves_owed += donor->is_saved_early;
            end_early_save(pager->host, donor);
            error = berth_frame_take(pager, donor, NULL, 0);
            owed--;
        }
    }
    return error;
}
