#include "store/slots.h"
#include "base/lazy.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#define NO_SLOT UINT32_MAX
#define MOST_FILES 1024 /* the depth of forks, each of which swaps */
#define MOST_CHILDREN 65536
#define GROWTH_SHARE 16 /* a file that grows by itself does so by this share, at most */
#define MOST_GROWTH 32

berth_status berth_slots_open(berth_slots *slots, const char *folder, uint64_t slot_bytes,
                              uint64_t most_slots)
{
    *slots = (berth_slots){folder, slot_bytes, berth_min(most_slots, NO_SLOT),
                           .first_free = NO_SLOT, .first_kept = NO_SLOT};
    slots->files = BERTH_LAZY_ARRAY(berth_file, MOST_FILES);
    slots->records = BERTH_LAZY_ARRAY(berth_slot_record, slots->most_slots + 1);
    slots->children = BERTH_LAZY_ARRAY(berth_child, MOST_CHILDREN);
    return slots->files != NULL && slots->records != NULL && slots->children != NULL
               ? BERTH_OK
               : BERTH_OUT_OF_HOST_MEMORY();
}

static void forget_children(berth_slots *slots)
{
    while (slots->child_count != 0) {
        berth_descriptor_close(slots->children[--slots->child_count].pipe);
    }
}

void berth_slots_close(berth_slots *slots)
{
    forget_children(slots);
    for (size_t i = 0; i < slots->file_count; i++) {
        berth_descriptor_close(slots->files[i].descriptor);
    }
    BERTH_LAZY_FREE(slots->files, MOST_FILES);
    BERTH_LAZY_FREE(slots->records, slots->most_slots + 1);
    BERTH_LAZY_FREE(slots->children, MOST_CHILDREN);
}

static void push(berth_slots *slots, uint32_t *list, uint32_t slot)
{
    slots->records[slot].next = *list;
    *list = slot;
}

bool berth_slots_is_shared(const berth_slots *slots, uint32_t slot)
{
    return slots->child_count != 0 &&
           slots->children[slots->child_count - 1].number > slots->records[slot].taken_at;
}

static bool is_kept_for_a_child(const berth_slots *slots, const berth_slot_record *record)
{
    for (size_t i = 0; i < slots->child_count; i++) {
        if (slots->children[i].number > record->taken_at) {
            return slots->children[i].number <= record->freed_at;
        }
    }
    return false;
}

static void count_shared(berth_slots *slots)
{
    uint32_t kept = slots->first_kept;
    slots->first_kept = NO_SLOT;
    slots->shared = 0;
    while (kept != NO_SLOT) {
        uint32_t next = slots->records[kept].next;
        bool stays = is_kept_for_a_child(slots, &slots->records[kept]);
        push(slots, stays ? &slots->first_kept : &slots->first_free, kept);
        slots->shared += stays;
        kept = next;
    }
    for (uint32_t slot = 0; slot < slots->count; slot++) {
        slots->shared += slots->records[slot].is_taken && berth_slots_is_shared(slots, slot);
    }
}

static void reap_children(berth_slots *slots)
{
    size_t alive = 0;
    for (size_t i = 0; i < slots->child_count; i++) {
        berth_descriptor pipe = slots->children[i].pipe;
        struct pollfd end = {.fd = pipe.number};
        if (poll(&end, 1, 0) == 1 && (end.revents & POLLHUP) != 0 &&
            berth_descriptor_is_intact(pipe)) {
            close(end.fd);
        } else {
            slots->children[alive++] = slots->children[i];
        }
    }
    if (alive != slots->child_count) {
        slots->child_count = alive;
        count_shared(slots);
    }
}

static int grow(berth_slots *slots, uint64_t more)
{
    if (slots->count + more > slots->most_slots) {
        return EDQUOT;
    }
    if (slots->file == NULL) {
        berth_file *file = &slots->files[slots->file_count];
        int error =
            slots->file_count < MOST_FILES ? berth_file_create(file, slots->folder) : EMFILE;
        if (error != 0) {
            return error;
        }
        slots->file = file;
        slots->file_count++;
    }
    if (!berth_descriptor_is_intact(slots->file->descriptor)) {
        return EBADF;
    }
    uint64_t end = slots->count * slots->slot_bytes;
    int error = berth_file_reserve(slots->file->descriptor.number, end, more * slots->slot_bytes);
    if (error != 0) {
        return ftruncate(slots->file->descriptor.number, (off_t)end) == 0 ? error : errno;
    }
    for (uint32_t slot = slots->count + (uint32_t)more; slot > slots->count;) {
        slots->records[--slot].is_taken = false;
        push(slots, &slots->first_free, slot);
    }
    slots->count += (uint32_t)more;
    return 0;
}

int berth_slots_reserve(berth_slots *slots, uint64_t count)
{
    if (count + slots->shared > slots->count) {
        reap_children(slots);
    }
    uint64_t more = berth_excess(count + slots->shared, slots->count);
    return count != 0 && more != 0 ? grow(slots, more) : 0;
}

int berth_slots_take(berth_slots *slots, uint32_t *slot)
{
    if (slots->first_free == NO_SLOT) {
        reap_children(slots);
    }
    /* Growing waits for the transfers in flight, so it is not done for each slot. */
    if (slots->first_free == NO_SLOT &&
        grow(slots, berth_min(slots->count / GROWTH_SHARE + 1, MOST_GROWTH)) != 0) {
        int error = grow(slots, 1);
        if (error != 0) {
            return error;
        }
    }
    *slot = slots->first_free;
    slots->first_free = slots->records[*slot].next;
    slots->records[*slot] = (berth_slot_record){.taken_at = slots->forks, .is_taken = true};
    slots->taken++;
    return 0;
}

void berth_slots_give(berth_slots *slots, uint32_t slot)
{
    BERTH_ASSERT(slots->records[slot].is_taken);
    slots->records[slot].is_taken = false;
    slots->records[slot].freed_at = slots->forks;
    slots->taken--;
    push(slots, berth_slots_is_shared(slots, slot) ? &slots->first_kept : &slots->first_free, slot);
}

void berth_slots_trim(berth_slots *slots)
{
    reap_children(slots);
    if (slots->file != NULL && slots->taken + slots->shared == 0 &&
        berth_descriptor_is_intact(slots->file->descriptor) &&
        ftruncate(slots->file->descriptor.number, 0) == 0) {
        slots->count = 0;
        slots->first_free = NO_SLOT;
    }
}

void berth_slots_before_fork(berth_slots *slots)
{
    reap_children(slots);
    int ends[2];
    bool has_pipe = slots->taken != 0 && pipe2(ends, O_CLOEXEC) == 0;
    for (size_t i = 0; i < 2; i++) {
        slots->new_pipe[i] = berth_descriptor_adopt(has_pipe ? ends[i] : -1);
    }
    if (slots->new_pipe[1].number < 0) {
        berth_descriptor_close(slots->new_pipe[0]);
        slots->new_pipe[0] = BERTH_NO_DESCRIPTOR;
    }
}

void berth_slots_in_parent(berth_slots *slots)
{
    berth_descriptor_close(slots->new_pipe[1]);
    if (slots->taken == 0) {
        return;
    }
    slots->children[slots->child_count++] = (berth_child){++slots->forks, slots->new_pipe[0]};
    /* With no room for more children, the slots that those so far may read are given up. */
    if (slots->child_count == MOST_CHILDREN) {
        forget_children(slots);
        slots->children[slots->child_count++] = (berth_child){slots->forks, BERTH_NO_DESCRIPTOR};
        slots->first_kept = NO_SLOT;
    }
    count_shared(slots);
}

void berth_slots_in_child(berth_slots *slots)
{
    berth_descriptor_close(slots->new_pipe[0]);
    forget_children(slots);
    if (slots->file != NULL && slots->taken == 0) {
        berth_descriptor_close(slots->files[--slots->file_count].descriptor);
    }
    slots->file = NULL;
    slots->count = slots->taken = slots->shared = 0;
    slots->first_free = slots->first_kept = NO_SLOT;
}
