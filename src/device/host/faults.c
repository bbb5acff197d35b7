#include "device/host/faults.h"
#include "base/fork.h"
#include "base/lock.h"

#include <berth/page.h>

#include <errno.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define MOST_RANGES 16

typedef struct served {
    _Atomic(uint64_t) start, end; /* `end` is set last, and is 0 in an unused entry */
    berth_fault_fn *serve;
    void *user;
} served;

static served ranges[MOST_RANGES];
static size_t range_count;
static struct sigaction chained;
static berth_lock lock; /* over changes to all of these; signals are blocked under it */
static _Atomic(uint64_t) handler_frame; /* that has called the program's handler last, or 0 */

void berth_faults_block_signals(sigset_t *before)
{
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, before);
}

static void enter(sigset_t *before)
{
    berth_faults_block_signals(before);
    berth_lock_take(&lock);
}

static void leave(const sigset_t *before)
{
    berth_lock_give(&lock);
    pthread_sigmask(SIG_SETMASK, before, NULL);
}

void berth_paging_chain(const struct sigaction *action, struct sigaction *old)
{
    struct sigaction wanted = action != NULL ? *action : (struct sigaction){0};
    sigset_t before;
    enter(&before);
    struct sigaction found = chained;
    if (action != NULL) {
        chained = wanted;
    }
    leave(&before);
    if (old != NULL) {
        *old = found;
    }
}

static const served *range_of(uint64_t address)
{
    for (const served *range = ranges; range < ranges + MOST_RANGES; range++) {
        if (address < atomic_load(&range->end) && address >= atomic_load(&range->start)) {
            return range;
        }
    }
    return NULL;
}

bool berth_faults_cover(uint64_t address)
{
    return range_of(address) != NULL;
}

/* False for the fetch of an instruction, which no page is served for. */
static bool find_kind(const siginfo_t *info, const ucontext_t *context, berth_fault_kind *kind)
{
#if defined(__x86_64__)
    enum { IS_WRITE = 1 << 1, IS_FETCH = 1 << 4 };
    greg_t code = context->uc_mcontext.gregs[REG_ERR];
    *kind = (code & IS_WRITE) != 0 ? BERTH_FAULT_WRITE
            : code != 0            ? BERTH_FAULT_READ
                                   : BERTH_FAULT_READ_OR_WRITE; /* as under some sandboxes */
    (void)info;
    return (code & IS_FETCH) == 0;
#elif defined(__aarch64__)
    *kind = BERTH_FAULT_READ_OR_WRITE;
    return context->uc_mcontext.pc != berth_address(info->si_addr);
#else
    (void)info, (void)context;
    *kind = BERTH_FAULT_READ_OR_WRITE;
    return true;
#endif
}

/* The call goes straight to the kernel, past any library that stands in for sigaction(). An action
 * of all zeros is the default one. */
static void end_as_by_default(const siginfo_t *info)
{
    const uint64_t action[4] = {0};
    syscall(SYS_rt_sigaction, SIGSEGV, action, NULL, sizeof(uint64_t));
    if (info->si_code <= 0) {
        raise(SIGSEGV); /* a real fault comes again by itself */
    }
}

/* A handler that faults itself is run again, deeper on the signal stack. Past the stack's end the
 * kernel would start at its top, for ever. Says whether the frame is about the last that fits. */
static bool note_frame(const stack_t *stack, uint64_t frame)
{
    uint64_t outer = atomic_exchange(&handler_frame, frame);
    uint64_t bottom = berth_address(stack->ss_sp);
    bool is_nested = bottom <= frame && frame < outer && outer < bottom + stack->ss_size;
    return is_nested && frame - bottom < 2 * (outer - frame);
}

static BERTH_NOINLINE void pass_on(siginfo_t *info, ucontext_t *context)
{
    struct sigaction action;
    berth_paging_chain(NULL, &action);
    if (action.sa_handler == SIG_IGN && info->si_code <= 0) {
        return;
    }
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN ||
        note_frame(&context->uc_stack, berth_address(__builtin_frame_address(0)))) {
        end_as_by_default(info);
        return;
    }
    if (((unsigned)action.sa_flags & SA_RESETHAND) != 0) {
        berth_paging_chain(&(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    }
    /* SIGSEGV stays open, since the program's handler may touch paged memory. */
    pthread_sigmask(SIG_SETMASK, &context->uc_sigmask, NULL);
    sigdelset(&action.sa_mask, SIGSEGV);
    pthread_sigmask(SIG_BLOCK, &action.sa_mask, NULL);
    if ((action.sa_flags & SA_SIGINFO) != 0) {
        action.sa_sigaction(SIGSEGV, info, context);
    } else {
        action.sa_handler(SIGSEGV);
    }
    atomic_store(&handler_frame, 0);
}

static void handle(int number, siginfo_t *info, void *context)
{
    (void)number;
    int error = errno;
    uint64_t address = berth_address(info->si_addr);
    const served *range = info->si_code > 0 ? range_of(address) : NULL;
    berth_fault_kind kind = BERTH_FAULT_READ;
    bool is_served = range != NULL && find_kind(info, context, &kind) &&
                     range->serve(range->user, address, kind);
    errno = error;
    if (!is_served) {
        pass_on(info, context);
    }
}

/* The thread that had the lock is not in the child. */
static void on_fork(void *owner, berth_fork_phase phase)
{
    if (phase == BERTH_FORK_CHILD) {
        berth_lock_give(owner);
    }
}

static berth_fork_hook fork_hook = {.run = on_fork, .owner = &lock};
static pthread_once_t hook_once = PTHREAD_ONCE_INIT;

static void add_fork_hook(void)
{
    berth_fork_hook_add(&fork_hook);
}

static void install(void)
{
    struct sigaction ours = {.sa_sigaction = handle,
                             .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART};
    sigfillset(&ours.sa_mask);
    sigdelset(&ours.sa_mask, SIGSEGV);
    sigdelset(&ours.sa_mask, SIGBUS);
    struct sigaction found;
    sigaction(SIGSEGV, &ours, &found);
    if (found.sa_sigaction != handle) {
        chained = found;
    }
}

berth_status berth_faults_serve(uint64_t start, uint64_t end, berth_fault_fn *serve, void *user)
{
    pthread_once(&hook_once, add_fork_hook);
    sigset_t before;
    enter(&before);
    served *range = ranges;
    while (range < ranges + MOST_RANGES && atomic_load(&range->end) != 0) {
        range++;
    }
    bool has_room = range < ranges + MOST_RANGES;
    if (has_room) {
        range->serve = serve;
        range->user = user;
        atomic_store(&range->start, start);
        atomic_store(&range->end, end);
        if (range_count++ == 0) {
            install();
        }
    }
    leave(&before);
    return has_room ? BERTH_OK
                    : BERTH_FAIL(BERTH_ERR_UNSUPPORTED,
                                 "at most %d managers can page on the host at once", MOST_RANGES);
}

void berth_faults_stop(uint64_t start)
{
    sigset_t before;
    enter(&before);
    for (served *range = ranges; range < ranges + MOST_RANGES; range++) {
        if (atomic_load(&range->end) == 0 || atomic_load(&range->start) != start) {
            continue;
        }
        atomic_store(&range->end, 0);
        struct sigaction found;
        if (--range_count == 0 && sigaction(SIGSEGV, NULL, &found) == 0 &&
            found.sa_sigaction == handle) {
            sigaction(SIGSEGV, &chained, NULL);
        }
    }
    leave(&before);
}
