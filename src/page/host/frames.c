/* Frames, as mappings. A frame is moved from page to page, which costs a twentieth of a new one. No
 * address is ever left unmapped, since another thread's mmap() could take it. */
#include "page/host/host.h"

#include <errno.h>
#include <sys/mman.h>

#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)
#define WRITABLE (PROT_READ | PROT_WRITE)
#define LEAST_PAGES 1024

static int protect(const berth_pager *pager, uint64_t address, int protection)
{
    return mprotect(berth_pointer(address), pager->page_bytes, protection) == 0 ? 0 : errno;
}

/* A new mapping merges with its blank neighbours, which an emptied one does not. */
static int blank(const berth_pager *pager, uint64_t address)
{
    void *at = berth_pointer(address);
    BERTH_BEGIN_PROTECTED();
    void *mapped = mmap(at, pager->page_bytes, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0);
    BERTH_END_PROTECTED();
    if (mapped == MAP_FAILED) {
        return errno;
    }
    madvise(at, pager->page_bytes, MADV_HUGEPAGE);
    return 0;
}

static void empty(const berth_pager *pager, uint64_t address)
{
    if (blank(pager, address) != 0) {
        madvise(berth_pointer(address), pager->page_bytes, MADV_DONTNEED);
    }
}

static int move(const berth_pager *pager, uint64_t from, uint64_t to)
{
    return mremap(berth_pointer(from), pager->page_bytes, pager->page_bytes,
                  MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, berth_pointer(to)) != MAP_FAILED
               ? 0
               : errno;
}

static void *reserve_addresses(const berth_pager *pager, uint64_t *bytes)
{
    *bytes = (pager->page_count + BERTH_SIDE_PAGES + 1UL) * pager->page_bytes;
    return mmap(NULL, *bytes, PROT_NONE, ANONYMOUS, -1, 0);
}

berth_status berth_frames_open(berth_pager *pager)
{
    berth_host_pages *host = pager->host;
    uint64_t bytes = 0;
    void *mapping = reserve_addresses(pager, &bytes);
    /* Under a limit on addresses, as much again is left to the rest of the process. */
    for (bool has_fitted = mapping != MAP_FAILED; !has_fitted && pager->page_count > LEAST_PAGES;) {
        has_fitted = mapping != MAP_FAILED;
        if (has_fitted) {
            munmap(mapping, bytes);
        }
        pager->page_count /= 2;
        mapping = reserve_addresses(pager, &bytes);
    }
    if (mapping == MAP_FAILED) {
        return berth_fail_errno(BERTH_ERR_NO_MEMORY, errno,
                                "reserving addresses for paged blocks (see ulimit -v)");
    }
    host->mapping = mapping;
    host->mapping_bytes = bytes;
    madvise(mapping, bytes, MADV_HUGEPAGE);
    pager->start = berth_round_up(berth_address(mapping), pager->page_bytes);
    int error = move(pager, pager->start, pager->start + pager->page_bytes);
    error = error != 0 ? error : blank(pager, pager->start + pager->page_bytes);
    return error == 0 ? BERTH_OK
                      : berth_fail_errno(BERTH_ERR_UNSUPPORTED, error,
                                         "paging needs mremap() with MREMAP_DONTUNMAP, which came "
                                         "with Linux 5.7");
}

void berth_frames_close(berth_pager *pager)
{
    if (pager->host->mapping != NULL) {
        munmap(pager->host->mapping, pager->host->mapping_bytes);
    }
}

/* A program's advice stays with a frame, which by now may be under another block. */
void berth_frames_before_fork(const berth_pager *pager)
{
    madvise(pager->host->mapping, pager->host->mapping_bytes, MADV_DOFORK);
    madvise(pager->host->mapping, pager->host->mapping_bytes, MADV_KEEPONFORK);
}

static int protection_of(const berth_page *page)
{
    if (page->state == BERTH_SAVING) {
        return PROT_READ;
    }
    return page->is_watched ? PROT_NONE : page->state == BERTH_CLEAN ? PROT_READ : WRITABLE;
}

static int set_protection(berth_pager *pager, berth_page *page, int protection)
{
    int error = protection != page->protection
                    ? protect(pager, berth_page_start(pager, page), protection)
                    : 0;
    page->protection = error == 0 ? (uint8_t)protection : page->protection;
    return error;
}

int berth_frame_protect(berth_pager *pager, berth_page *page)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    return set_protection(pager, page, protection_of(page));
}

int berth_frame_make(berth_pager *pager, berth_page *receiver, uint64_t to)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    int error = protect(pager, to, WRITABLE);
    if (error == 0) {
        berth_pager_add_frame(pager);
        receiver->frame_forks = pager->host->forks;
        berth_limit_note_sparse(pager, receiver, true);
    }
    return error;
}

/* The page loses its access first: an emptied mapping would read as zeros. It loses its frame even
 * if the move fails, since a part of the frame may have moved. */
int berth_frame_take(berth_pager *pager, berth_page *from, berth_page *receiver, uint64_t to)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    uint64_t start = berth_page_start(pager, from);
    int error = to != 0 ? set_protection(pager, from, PROT_NONE) : blank(pager, start);
    if (error != 0) {
        berth_frame_protect(pager, from);
        return error;
    }
    if (to != 0) {
        error = move(pager, start, to);
        empty(pager, start);
        error = error != 0 ? error : protect(pager, to, WRITABLE);
        receiver->frame_forks = from->frame_forks;
        berth_limit_note_sparse(pager, receiver, from->may_be_sparse);
    } else {
        pager->resident--;
    }
    from->protection = PROT_NONE;
    from->is_watched = false;
    berth_limit_note_sparse(pager, from, false);
    if (from->state == BERTH_IDLE) {
        berth_page_become(pager, from, BERTH_EMPTY);
    } else {
        berth_replacement_note_eviction(pager, from);
    }
    if (error != 0) {
        berth_frame_discard(pager, receiver, to); /* a failed move may have unmapped `to` */
    }
    return error;
}

int berth_frame_move_in(berth_pager *pager, berth_page *page, uint64_t side)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    int protection = protection_of(page);
    int error = protection != WRITABLE ? protect(pager, side, protection) : 0;
    error = error != 0 ? error : move(pager, side, berth_page_start(pager, page));
    if (error == 0) {
        page->protection = (uint8_t)protection;
    }
    /* A failed move may have unmapped its target. */
    blank(pager, error == 0 ? side : berth_page_start(pager, page));
    return error;
}

void berth_frame_discard(berth_pager *pager, berth_page *receiver, uint64_t side)
{
    BERTH_ASSERT_PAGER_LOCKED(pager);
    empty(pager, side);
    berth_limit_note_sparse(pager, receiver, false);
    pager->resident--;
}
