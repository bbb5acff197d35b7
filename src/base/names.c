#include "base/names.h"

#include <string.h>

/* FNV-1a, made nonzero for the map. */
static uint64_t hash_text(const char *text)
{
    uint64_t hash = UINT64_C(0xCBF29CE484222325);
    for (; *text != '\0'; text++) {
        hash = (hash ^ (uint8_t)*text) * UINT64_C(0x100000001B3);
    }
    return hash | UINT64_C(1) << 63;
}

static uint32_t first_with_hash(const berth_names *names, uint64_t hash)
{
    const uint64_t *first = berth_map_find(&names->by_hash, hash);
    return first == NULL ? 0 : (uint32_t)*first;
}

uint32_t berth_names_find(const berth_names *names, const char *text)
{
    uint32_t link = first_with_hash(names, hash_text(text));
    while (link != 0 && strcmp(names->all.items[link - 1].text, text) != 0) {
        link = names->all.items[link - 1].next;
    }
    return link - 1;
}

berth_status berth_names_add(berth_names *names, berth_heap *heap, const char *text,
                             uint32_t *number)
{
    BERTH_TRY(BERTH_ARRAY_RESERVE(heap, &names->all, names->all.count + 1));
    BERTH_TRY(berth_map_reserve(&names->by_hash, heap, names->by_hash.count + 1));
    size_t bytes = strlen(text) + 1;
    char *copy = names->all.count < BERTH_NO_NAME - 1 ? berth_heap_alloc(heap, bytes) : NULL;
    if (copy == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    memcpy(copy, text, bytes);

    if (names->unused != 0) {
        *number = names->unused - 1;
        names->unused = names->all.items[*number].next;
    } else {
        *number = (uint32_t)names->all.count++;
    }
    uint64_t hash = hash_text(text);
    names->all.items[*number] = (berth_name){copy, first_with_hash(names, hash)};
    berth_map_put(&names->by_hash, hash, *number + 1);
    return BERTH_OK;
}

static void free_text(berth_name *name, berth_heap *heap)
{
    if (name->text != NULL) {
        berth_heap_free(heap, name->text, strlen(name->text) + 1);
        name->text = NULL;
    }
}

void berth_names_remove(berth_names *names, berth_heap *heap, uint32_t number)
{
    berth_name *name = &names->all.items[number];
    uint64_t hash = hash_text(name->text);
    uint32_t first = (uint32_t)berth_map_remove(&names->by_hash, hash);
    uint32_t *link = &first;
    while (*link != number + 1) {
        link = &names->all.items[*link - 1].next;
    }
    *link = name->next;
    if (first != 0) {
        berth_map_put(&names->by_hash, hash, first);
    }
    free_text(name, heap);
    name->next = names->unused;
    names->unused = number + 1;
}

void berth_names_free(berth_names *names, berth_heap *heap)
{
    for (size_t i = 0; i < names->all.count; i++) {
        free_text(&names->all.items[i], heap);
    }
    BERTH_ARRAY_FREE(heap, &names->all);
    berth_map_free(&names->by_hash, heap);
    *names = (berth_names){0};
}
