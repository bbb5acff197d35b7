/* The states of a page on the host, as a model for spin. `make model-check` tries every order of its
 * steps. Each inline is named after the C function that it follows.
 *
 * Two threads each allocate, read, write and free a block, and one of them also gives hints and
 * pins. With -DSHARES_PAGE=1 the blocks are on one page, and with 0 they are on two pages that have
 * one frame between them. Both at once have too many states. A worker loads ahead, writes behind,
 * evicts and watches, and a fourth thread forks. Any transfer may fail. The predictor and the queues
 * only choose among pages, so here every choice is allowed.
 *
 * Bytes are not modelled, but where they are current. A frame, a side address and a slot of the
 * swap file each have a mask of the blocks whose latest bytes they hold.
 *
 * A thread runs alone until it pauses. It pauses wherever it gives up the lock, and wherever the
 * program, which takes no lock, could see a change of mappings half done.
 *
 * It checks that
 * - a read finds the latest write, and so would a child at the moment of its fork;
 * - no slot is written while a child may read it;
 * - the kernel can reach a pinned page, and a page that it is saving;
 * - a thread that waits has another that will wake it, and no frame or slot is lost.
 *
 * It leaves out pages of zeros, users' files, and calls of mmap() and mprotect() that fail.
 * -DFAULT=N plants fault N of those below, which the check must find. */
#define SAVE_STAYS_WRITABLE (FAULT == 1)
#define FRAME_MOVES_WHILE_OPEN (FAULT == 2)
#define FREE_IGNORES_TRANSFER (FAULT == 3)
#define FORK_IGNORES_TRANSFERS (FAULT == 4)
#define CHILDS_SLOT_IS_REUSED (FAULT == 5)
#define FAILED_LOAD_WAKES_NOBODY (FAULT == 6)
#define LOAD_IS_IN_PLACE (FAULT == 7)
#define WRITE_KEEPS_PAGE_CLEAN (FAULT == 8)
#define PINNED_PAGE_IS_WATCHED (FAULT == 9)
#define FORK_WAKES_NOBODY (FAULT == 10)

#define FRAMES 1
#define SLOTS 2
#define NOTHING 7 /* as a page or a slot */

#define EMPTY 0
#define AWAY 1
#define LOADING 2
#define SAVING 3
#define CLEAN 4
#define DIRTY 5
#define IDLE 6

#define NO_ACCESS 0
#define READ 1
#define WRITE 2

#define FREE 0
#define TAKEN 1
#define KEPT 2 /* given back, while a child may read it */

typedef page_record {
    byte state, access;
    byte frame, side; /* masks of blocks */
    byte slot = NOTHING;
    byte pins; /* a mask of threads */
    bool is_hinted, was_freed, is_watched;
    bool has_needed_load /* in flight, for a fault or a pin */
}

typedef slot_record {
    byte state;
    byte bytes;         /* a mask of blocks */
    bool is_shared;     /* as the parent believes */
    bool child_reads_it /* in truth */
}

page_record pages[2];
slot_record slots[SLOTS];
byte live, written; /* masks of blocks: 1 and 2 are on page 0, and 4 is on page 1 */
byte resident;
byte waiters; /* a mask of threads */
bool is_locked, is_forking, has_child;
chan pauses = [0] of { bit }; /* a rendezvous ends the sender's atomic run */

#define SELF (1 << _pid)
#define FORKER (1 << 3)
#define BLOCKS_ON(p) (3 + (p))
#define IS_LIVE(p) ((live & BLOCKS_ON(p)) != 0)
#define HAS_FRAME(p) (pages[p].state >= LOADING)
#define IN_FLIGHT(p) (pages[p].state == LOADING || pages[p].state == SAVING)
#define ANY_IN_FLIGHT (IN_FLIGHT(0) || IN_FLIGHT(1))
#define IS_AWAITED(p, awaits_needed_loads) \
    (IN_FLIGHT(p) && ((awaits_needed_loads) || !pages[p].has_needed_load))
#define IS_UNHELD(p) (!pages[p].is_hinted && pages[p].pins == 0)
#define MAY_GO(p, s) (pages[p].state == (s) && IS_UNHELD(p))
#define IS_CLEAN_VICTIM(p) (MAY_GO(p, CLEAN) || MAY_GO(p, SAVING))
#define IS_VICTIM(p) (pages[p].state == IDLE || IS_CLEAN_VICTIM(p) || MAY_GO(p, DIRTY))
#define IS_READY(p, writes) (!IS_LIVE(p) || pages[p].state == CLEAN || pages[p].state == DIRTY || \
                             (pages[p].state == SAVING && !(writes)))
#define ACCESS_OF(p) (pages[p].state == SAVING -> (SAVE_STAYS_WRITABLE -> WRITE : READ) : \
                      (pages[p].is_watched -> NO_ACCESS : (pages[p].state == CLEAN -> READ : WRITE)))
#define KEPT_BYTES(p) (pages[p].state == AWAY -> slots[pages[p].slot].bytes : pages[p].frame)
#define IS_WHOLE(p) (!IN_FLIGHT(p) && (written & BLOCKS_ON(p) & ~KEPT_BYTES(p)) == 0)
#define NEEDS_SLOT(p) (pages[p].state >= AWAY && pages[p].state <= CLEAN -> 1 : 0)
#define IS_TAKEN(s) (slots[s].state == TAKEN -> 1 : 0)

/* The locals of a thread that pages. Each is reset after use, so that equal states are seen to be. */
#define LOCALS byte page, donor = NOTHING, slot = NOTHING; bool has_failed, is_stuck

inline pause_until(condition) { pauses ! 0; (condition) }
inline lock() { pause_until(!is_locked); is_locked = true }
inline unlock() { is_locked = false }

inline await_transfer()
{
    waiters = waiters | SELF;
    unlock();
    pause_until((waiters & SELF) == 0 && !is_locked);
    is_locked = true
}

inline copy_drop(p)
{
    if
    :: pages[p].slot == NOTHING
    :: else ->
        slots[pages[p].slot].state =
            (slots[pages[p].slot].is_shared && !CHILDS_SLOT_IS_REUSED -> KEPT : FREE);
        slots[pages[p].slot].bytes = 0;
        pages[p].slot = NOTHING
    fi
}

inline reap_children(s)
{
    slots[s].is_shared = slots[s].is_shared && has_child;
    slots[s].state = (slots[s].state == KEPT && !has_child -> FREE : slots[s].state)
}

/* With the disk full, a victim may take the slot of a clean page. */
inline take_slot(p, is_victim)
{
    reap_children(0);
    reap_children(1);
    if
    :: slots[0].state != FREE && slots[1].state != FREE && is_victim && MAY_GO(1 - p, CLEAN) &&
       !slots[pages[1 - p].slot].is_shared ->
        copy_drop(1 - p);
        pages[1 - p].state = DIRTY;
        pages[1 - p].access = ACCESS_OF(1 - p)
    :: else
    fi;
    slot = (slots[p].state == FREE -> p : (slots[1 - p].state == FREE -> 1 - p : NOTHING));
    has_failed = slot == NOTHING
}

inline end_transfer(p, has_copy)
{
    if
    :: pages[p].was_freed || !(has_copy) -> copy_drop(p)
    :: else
    fi;
    pages[p].is_watched = pages[p].is_watched && !pages[p].was_freed && IS_UNHELD(p);
    pages[p].state = (!IS_LIVE(p) -> IDLE : (pages[p].was_freed || !(has_copy) -> DIRTY : CLEAN));
    pages[p].was_freed = false;
    waiters = 0
}

inline page_save(p, is_victim)
{
    take_slot(p, is_victim);
    if
    :: has_failed
    :: else ->
        assert(pages[p].state == DIRTY && pages[p].slot == NOTHING && !is_forking);
        slots[slot].state = TAKEN;
        pages[p].state = SAVING;
        pages[p].access = ACCESS_OF(p);
        unlock();
        pause_until(true);
        assert(pages[p].access != NO_ACCESS && !slots[slot].child_reads_it);
        if
        :: slots[slot].bytes = pages[p].frame
        :: has_failed = true
        fi;
        lock();
        pages[p].slot = slot;
        slot = NOTHING;
        end_transfer(p, !has_failed);
        pages[p].access = ACCESS_OF(p)
    fi
}

/* The program runs between the two system calls. */
inline frame_take(p)
{
    assert(pages[p].state == IDLE || pages[p].state == CLEAN);
    if
    :: FRAME_MOVES_WHILE_OPEN -> pages[p].frame = 0
    :: else -> pages[p].access = NO_ACCESS
    fi;
    pause_until(true);
    pages[p].frame = 0;
    pages[p].access = NO_ACCESS;
    pages[p].is_watched = false;
    pages[p].state = (pages[p].state == IDLE -> EMPTY : AWAY);
    resident--
}

inline load(p, is_needed)
{
    pages[p].is_watched = !is_needed;
    pages[p].has_needed_load = is_needed;
    pages[p].state = LOADING;
    pages[p].access = (LOAD_IS_IN_PLACE -> WRITE : NO_ACCESS);
    slot = pages[p].slot;
    unlock();
    pause_until(true);
    if
    :: pages[p].side = slots[slot].bytes
    :: has_failed = true
    fi;
    slot = NOTHING;
    lock();
    pages[p].has_needed_load = false;
    if
    :: !has_failed && !pages[p].was_freed ->
        end_transfer(p, true);
        pages[p].frame = pages[p].side;
        pages[p].access = ACCESS_OF(p)
    :: else ->
        resident--;
        if
        :: pages[p].was_freed -> copy_drop(p); has_failed = false; pages[p].state = EMPTY
        :: else -> pages[p].state = AWAY
        fi;
        pages[p].was_freed = false;
        pages[p].is_watched = false;
        waiters = (FAILED_LOAD_WAKES_NOBODY -> waiters : 0)
    fi;
    pages[p].side = 0
}

inline fill(p)
{
    pages[p].access = WRITE;
    pages[p].is_watched = false;
    pages[p].state = DIRTY
}

/* Leaves `donor` at NOTHING, and `is_stuck` false, if it has only done a step towards one. */
inline find_donor(awaits_needed_loads)
{
    if
    :: IS_VICTIM(0) -> donor = 0
    :: IS_VICTIM(1) -> donor = 1
    :: else
    fi;
    if
    :: donor != NOTHING && pages[donor].state == DIRTY ->
        page_save(donor, true);
        if
        :: has_failed && IS_CLEAN_VICTIM(0) -> donor = 0
        :: has_failed && IS_CLEAN_VICTIM(1) -> donor = 1
        :: else -> donor = NOTHING; is_stuck = has_failed
        fi
    :: else ->
        is_stuck = donor == NOTHING && !IS_AWAITED(0, awaits_needed_loads) &&
                   !IS_AWAITED(1, awaits_needed_loads);
        if
        :: donor == NOTHING && !is_stuck -> await_transfer()
        :: else
        fi
    fi;
    if
    :: donor != NOTHING && pages[donor].state == SAVING -> donor = NOTHING; await_transfer()
    :: else
    fi;
    has_failed = has_failed && is_stuck
}

inline page_fetch(p, is_needed)
{
    do
    ::  if
        :: !is_forking && resident >= FRAMES ->
            find_donor(!is_needed);
            if
            :: donor == NOTHING && !is_stuck -> break
            :: else
            fi
        :: else
        fi;
        if
        :: is_stuck && !is_needed -> break
        :: is_stuck && is_needed && pages[1 - p].is_hinted ->
            pages[1 - p].is_hinted = false;
            has_failed = false;
            break
        :: is_stuck && is_needed && has_failed && !pages[1 - p].is_hinted ->
            if
            :: break
            :: has_failed = false /* a frame is lent */
            fi
        :: else
        fi;
        if
        :: HAS_FRAME(p) || !IS_LIVE(p) -> break
        :: else
        fi;
        if
        :: is_forking -> await_transfer(); break
        :: else
        fi;
        if
        :: donor != NOTHING -> frame_take(donor)
        :: else
        fi;
        resident++; donor = NOTHING; is_stuck = false;
        if
        :: pages[p].state == AWAY -> load(p, is_needed)
        :: else -> fill(p)
        fi;
        break
    od;
    donor = NOTHING; is_stuck = false
}

inline page_serve(p, writes)
{
    do
    :: has_failed || IS_READY(p, writes) -> break
    :: else ->
        if
        :: HAS_FRAME(p) -> await_transfer()
        :: else -> page_fetch(p, true)
        fi
    od;
    if
    :: has_failed || !IS_LIVE(p)
    :: else ->
        if
        :: writes && pages[p].state == CLEAN && !WRITE_KEEPS_PAGE_CLEAN ->
            copy_drop(p);
            pages[p].state = DIRTY
        :: else
        fi;
        pages[p].is_watched = false;
        pages[p].access = (writes && WRITE_KEEPS_PAGE_CLEAN -> WRITE : ACCESS_OF(p))
    fi
}

inline outdate(block)
{
    pages[page].frame = pages[page].frame & ~block;
    pages[page].side = pages[page].side & ~block;
    slots[0].bytes = slots[0].bytes & ~block;
    slots[1].bytes = slots[1].bytes & ~block
}

/* One instruction, or one copy by the kernel. It takes no lock. */
inline touch(block, writes)
{
    assert((written & block & ~pages[page].frame) == 0);
    if
    :: writes ->
        outdate(block);
        pages[page].frame = pages[page].frame | block;
        written = written | block
    :: else
    fi
}

inline host_vacate(p)
{
    if
    :: IN_FLIGHT(p) -> pages[p].was_freed = !FREE_IGNORES_TRANSFER
    :: else ->
        copy_drop(p);
        pages[p].is_watched = false;
        pages[p].state = (HAS_FRAME(p) -> IDLE : EMPTY);
        pages[p].access = (HAS_FRAME(p) -> WRITE : NO_ACCESS)
    fi
}

#define MAY_TOUCH (pages[page].access >= (writes -> WRITE : READ))

inline allocate()
{
    live = live | block;
    if
    :: pages[page].state == IDLE -> pages[page].state = DIRTY
    :: pages[page].state == EMPTY && resident < FRAMES -> resident++; fill(page)
    :: pages[page].state != IDLE
    fi
}

inline free_block()
{
    live = live & ~block;
    written = written & ~block;
    outdate(block);
    if
    :: !IS_LIVE(page) -> host_vacate(page)
    :: else
    fi
}

/* A pin lasts for one system call, and a hint for any time. */
inline announce()
{
    is_locked = true;
    pages[page].is_watched = false;
    if
    :: pages[page].pins = pages[page].pins | SELF
    :: pages[page].is_hinted = true
    fi;
    if
    :: (pages[page].pins & SELF) != 0 || pages[page].state == CLEAN || pages[page].state == DIRTY ->
        page_serve(page, writes)
    :: else
    fi;
    unlock();
    if
    :: (pages[page].pins & SELF) != 0 && !has_failed ->
        pause_until(true);
        assert(MAY_TOUCH);
        touch(block, writes);
        writes = false;
        pause_until(!is_locked)
    :: else
    fi;
    pages[page].pins = pages[page].pins & ~SELF
}

active [2] proctype program()
{
    LOCALS;
    byte block;
    bool writes;
    do
    :: atomic {
        if
        :: _pid == 0 && SHARES_PAGE -> block = 1
        :: _pid == 0 && !SHARES_PAGE -> block = 4; page = 1
        :: _pid == 1 -> block = 2
        fi;
        if
        :: writes = true
        :: writes = false
        fi;
        if
        :: (live & block) != 0 && MAY_TOUCH -> touch(block, writes)
        :: !is_locked && (live & block) != 0 -> /* a fault, which others may have overtaken */
            block = 0;
            is_locked = true;
            page_serve(page, writes);
            unlock()
        :: !is_locked && (live & block) == 0 -> allocate()
        :: !is_locked && (live & block) != 0 -> free_block()
        :: !is_locked && (live & block) != 0 && _pid == 1 -> announce()
        :: !is_locked -> pages[page].is_hinted = false
        :: else
        fi;
        block = 0; page = 0; writes = false; has_failed = false; pauses ! 0
    }
    od
}

/* In the code, it is a faulting thread that starts a watch. */
active proctype worker()
{
    LOCALS;
    do
    :: atomic {
        !is_locked && !is_forking;
        is_locked = true;
        if
        :: page = 0
        :: page = 1
        fi;
        if
        :: !HAS_FRAME(page) && IS_LIVE(page) -> page_fetch(page, false)
        :: MAY_GO(page, DIRTY) -> page_save(page, false)
        :: pages[page].state == IDLE || MAY_GO(page, CLEAN) -> frame_take(page)
        :: HAS_FRAME(page) && IS_LIVE(page) && (IS_UNHELD(page) || PINNED_PAGE_IS_WATCHED) ->
            pages[page].is_watched = true;
            pages[page].access = (pages[page].state == LOADING -> pages[page].access : ACCESS_OF(page))
        :: else
        fi;
        unlock();
        page = 0; has_failed = false; pauses ! 0
    }
    od
}

inline share_with_child(s)
{
    reap_children(s);
    slots[s].is_shared = IS_TAKEN(s);
    slots[s].child_reads_it = IS_TAKEN(s)
}

/* It has one child at a time. */
active proctype forker()
{
    do
    :: atomic {
        !is_locked;
        is_locked = true;
        is_forking = true;
        do
        :: ANY_IN_FLIGHT && !FORK_IGNORES_TRANSFERS -> await_transfer()
        :: else -> break
        od;
        assert(IS_WHOLE(0) && IS_WHOLE(1));
        share_with_child(0);
        share_with_child(1);
        has_child = true;
        is_forking = false;
        waiters = (FORK_WAKES_NOBODY -> waiters : 0);
        unlock();
        pause_until(true);
        has_child = false; slots[0].child_reads_it = false; slots[1].child_reads_it = false;
        pauses ! 0
    }
    od
}

/* It runs at each pause. The end of a transfer, and that of a fork, wake every thread that waits. */
active proctype checker()
{
    do
    :: atomic {
        pauses ? _;
        assert(waiters == 0 || ANY_IN_FLIGHT || (is_forking && (waiters & FORKER) == 0));
        assert(is_locked || resident == HAS_FRAME(0) + HAS_FRAME(1));
        assert(IS_TAKEN(0) + IS_TAKEN(1) == NEEDS_SLOT(0) + NEEDS_SLOT(1))
    }
    od
}
