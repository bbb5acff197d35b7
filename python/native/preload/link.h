/* What the preloaded library is given of the copy of Berth that pages. It links to no copy itself,
 * since every process that the script starts loads it. */
#ifndef BERTH_PYTHON_PRELOAD_LINK_H
#define BERTH_PYTHON_PRELOAD_LINK_H
#include <berth/page.h>

typedef struct berth_preload_link {
    uintptr_t start, bytes; /* of the paged addresses */
    berth_manager *manager; /* which lasts for ever */
    __typeof__(berth_paging_chain) *chain;
    __typeof__(berth_paging_give_way) *give_way;
    __typeof__(berth_announce) *announce;
    __typeof__(berth_announce_end) *announce_end;
} berth_preload_link;

/* Once, before any block is paged. */
BERTH_API void berth_preload_attach(const berth_preload_link *link);

#endif
