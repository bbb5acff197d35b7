/* Every thread gets a stack for signals. Some generated kernels, as in oneDNN's matrix product,
 * keep data below the stack pointer, where the frame of a fault's signal would overwrite it. */
#include "preload.h"

#include <errno.h>
#include <sys/mman.h>

#define STACK_BYTES ((size_t)256 << 10) /* the program's handlers may run on it too */
#define GUARD_BYTES ((size_t)64 << 10)

/* It lies at the bottom of the new thread's signal stack. */
typedef struct thread_start {
    void *(*function)(void *);
    void *argument;
} thread_start;

static pthread_key_t own_stack;

static void *make_stack(void)
{
    char *mapping = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (mapping == MAP_FAILED) {
        return NULL;
    }
    mprotect(mapping, GUARD_BYTES, PROT_NONE);
    return mapping + GUARD_BYTES;
}

static void free_stack(void *stack)
{
    munmap((char *)stack - GUARD_BYTES, GUARD_BYTES + STACK_BYTES);
}

static void end_thread(void *stack)
{
    if (sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL) == 0) {
        free_stack(stack);
    }
}

static void adopt(void *stack)
{
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = STACK_BYTES}, NULL);
    pthread_setspecific(own_stack, stack);
    berth_unblock_faults();
}

static void *run_thread(void *stack)
{
    thread_start start = *(thread_start *)stack;
    adopt(stack);
    return start.function(start.argument);
}

/* It comes before the program's own code, which may set a stack and later put back the one it
 * found.
 */
__attribute__((constructor)) static void adopt_first_thread(void)
{
    void *stack = make_stack();
    if (stack != NULL) {
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = STACK_BYTES}, NULL);
    }
}

static void make_key(void)
{
    pthread_key_create(&own_stack, end_thread);
}

BERTH_STAND_IN(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes,
               void *(*function)(void *), void *argument)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (berth_link.bytes == 0) {
        return berth_libc()->pthread_create(thread, attributes, function, argument);
    }
    pthread_once(&once, make_key);
    thread_start *start = make_stack();
    if (start == NULL) {
        return EAGAIN;
    }
    *start = (thread_start){function, argument};
    int error = berth_libc()->pthread_create(thread, attributes, run_thread, start);
    if (error != 0) {
        free_stack(start);
    }
    return error;
}
