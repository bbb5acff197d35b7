/* What the Python package needs in C, so that no Python code runs when memory is taken or freed. */
#ifndef BERTH_PYTHON_GLUE_H
#define BERTH_PYTHON_GLUE_H
#include <berth/berth.h>
BERTH_BEGIN_DECLS

/* tags.c */

/* The tag of this thread's later allocations, or NULL. The name must last until the next call. */
BERTH_API void berth_python_set_tag(const char *name, bool may_sleep);
BERTH_API berth_status berth_python_tag(berth_manager *manager, berth_tag *out);
/* berth_alloc() under that tag. */
BERTH_API berth_status berth_python_alloc(berth_manager *manager, uint64_t bytes,
                                          berth_stream *stream, void **out);

/* cards.c */

#define BERTH_PYTHON_CARDS 64
#define BERTH_PYTHON_PER_THREAD_STREAM 2

/* The process's manager of a card, which is opened on first use and lasts for ever. */
BERTH_API berth_status berth_python_card(uint32_t number, berth_manager **out);
BERTH_API berth_manager *berth_python_card_if_open(uint32_t number);
/* Sets its capacity, without opening it. */
BERTH_API berth_status berth_python_card_limit(uint32_t number, uint64_t capacity_bytes);
/* Has a trace written of the next card that is opened. NULL ends that. */
BERTH_API berth_status berth_python_record_first_card(const char *path);
/* That manager's stream for a native one, which is wrapped on first use. */
BERTH_API berth_status berth_python_stream(uint32_t number, void *native, bool may_vanish,
                                           berth_stream **out);
BERTH_API berth_stream *berth_python_stream_if_known(uint32_t number, const void *native);

/* paging.c */

BERTH_API bool berth_python_is_preloaded(void);
/* Enables paging on the host's manager, which must last for ever. Notices go to standard error
 * after `name`, and an access that cannot be served ends the process. */
BERTH_API berth_status berth_python_page(berth_manager *manager,
                                         const berth_paging_options *options, const char *name);

/* Under paging, prints the thread's latest failure, once: a MemoryError of NumPy's has no cause. */
void berth_python_explain_refusal(void);

/* numpy.c */

/* A PyDataMem_Handler that lasts for ever, as must the manager, which is on the host. */
BERTH_API void *berth_python_numpy_handler(berth_manager *manager);

/* dlpack.c */

/* A capsule for a DLManagedTensor or a DLManagedTensorVersioned, whose context and deleter this
 * sets. The Python object `owner` is kept until the deleter runs. Needs the GIL. */
BERTH_API void *berth_python_capsule(void *tensor, bool is_versioned, void *owner);

BERTH_END_DECLS
#endif
