/* A set of strings, each with a small number. Numbers count from 0, and those of removed names are
 * given out again. All zero is empty. */
#ifndef BERTH_BASE_NAMES_H
#define BERTH_BASE_NAMES_H
#include "base/map.h"

#define BERTH_NO_NAME UINT32_MAX

typedef struct berth_name {
    char *text;    /* NULL once removed */
    uint32_t next; /* the next number with the same hash, or the next unused one; plus 1 */
} berth_name;

typedef struct berth_names {
    BERTH_ARRAY(berth_name) all;
    berth_map by_hash; /* to the first number, plus 1 */
    uint32_t unused;   /* plus 1 */
} berth_names;

uint32_t berth_names_find(const berth_names *names, const char *text);

/* The name must be absent. Its copy stays at one address until it is removed. */
berth_status berth_names_add(berth_names *names, berth_heap *heap, const char *text,
                             uint32_t *number);
void berth_names_remove(berth_names *names, berth_heap *heap, uint32_t number);
void berth_names_free(berth_names *names, berth_heap *heap);

static inline const char *berth_names_text(const berth_names *names, uint32_t number)
{
    return names->all.items[number].text;
}

#endif
