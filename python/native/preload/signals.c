/* SIGSEGV stays open on every thread, and Berth's handler stays first. The program's own action is
 * kept by Berth, which runs it for real faults. */
#include "preload.h"

/* `copy` is the room for the result. */
static const sigset_t *without_faults(const sigset_t *mask, sigset_t *copy)
{
    if (mask == NULL || berth_link.bytes == 0) {
        return mask;
    }
    *copy = *mask;
    sigdelset(copy, SIGSEGV);
    return copy;
}

void berth_unblock_faults(void)
{
    sigset_t faults;
    sigemptyset(&faults);
    sigaddset(&faults, SIGSEGV);
    berth_libc()->pthread_sigmask(SIG_UNBLOCK, &faults, NULL);
}

static bool is_chained(int number)
{
    return number == SIGSEGV && berth_is_attached_process();
}

BERTH_STAND_IN(int, sigaction, int number, const struct sigaction *action, struct sigaction *old)
{
    if (is_chained(number)) {
        berth_link.chain(action, old);
        return 0;
    }
    struct sigaction copy;
    if (action != NULL) {
        copy = *action;
        without_faults(&action->sa_mask, &copy.sa_mask);
    }
    return berth_libc()->sigaction(number, action != NULL ? &copy : NULL, old);
}

static sighandler_t chain_handler(sighandler_t handler, unsigned flags)
{
    struct sigaction old;
    berth_link.chain(&(struct sigaction){.sa_handler = handler, .sa_flags = (int)flags}, &old);
    return old.sa_handler;
}

BERTH_STAND_IN(sighandler_t, signal, int number, sighandler_t handler)
{
    return is_chained(number) ? chain_handler(handler, SA_RESTART)
                              : berth_libc()->signal(number, handler);
}

BERTH_STAND_IN(sighandler_t, sysv_signal, int number, sighandler_t handler)
{
    return is_chained(number) ? chain_handler(handler, SA_RESETHAND | SA_NODEFER)
                              : berth_libc()->sysv_signal(number, handler);
}

BERTH_STAND_IN(int, sigprocmask, int how, const sigset_t *mask, sigset_t *old)
{
    sigset_t copy;
    return berth_libc()->sigprocmask(how, how != SIG_UNBLOCK ? without_faults(mask, &copy) : mask,
                                     old);
}

BERTH_STAND_IN(int, pthread_sigmask, int how, const sigset_t *mask, sigset_t *old)
{
    sigset_t copy;
    return berth_libc()->pthread_sigmask(
        how, how != SIG_UNBLOCK ? without_faults(mask, &copy) : mask, old);
}

/* A handler that interrupts one of these waits runs with the wait's mask. */

BERTH_STAND_IN(int, sigsuspend, const sigset_t *mask)
{
    sigset_t copy;
    return berth_libc()->sigsuspend(without_faults(mask, &copy));
}

BERTH_STAND_IN(int, ppoll, struct pollfd *files, nfds_t count, const struct timespec *timeout,
               const sigset_t *mask)
{
    sigset_t copy;
    return berth_libc()->ppoll(files, count, timeout, without_faults(mask, &copy));
}

BERTH_STAND_IN(int, pselect, int count, fd_set *readers, fd_set *writers, fd_set *failures,
               const struct timespec *timeout, const sigset_t *mask)
{
    sigset_t copy;
    return berth_libc()->pselect(count, readers, writers, failures, timeout,
                                 without_faults(mask, &copy));
}

BERTH_STAND_IN(int, epoll_pwait, int poller, struct epoll_event *events, int count, int timeout,
               const sigset_t *mask)
{
    sigset_t copy;
    return berth_libc()->epoll_pwait(poller, events, count, timeout, without_faults(mask, &copy));
}

BERTH_ALSO(signal, bsd_signal);
BERTH_ALSO(sysv_signal, __sysv_signal);
