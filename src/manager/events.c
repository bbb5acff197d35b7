/* Listeners, and the events that they get. */
#include "manager/manager.h"

static void deliver(berth_manager *manager, const berth_listener *listeners, size_t count,
                    berth_event *event)
{
    event->struct_size = sizeof(*event);
    event->tag_name = berth_tags_name(manager, event->tag);
    atomic_store_explicit(&manager->listening_thread, berth_thread_id(), memory_order_relaxed);
    for (size_t i = 0; i < count; i++) {
        listeners[i].function(listeners[i].user, event);
    }
    atomic_store_explicit(&manager->listening_thread, 0, memory_order_relaxed);
}

void berth_events_send(berth_manager *manager, berth_event *event)
{
    if (manager->listener_count != 0) {
        deliver(manager, manager->listeners, manager->listener_count, event);
    }
}

static berth_event block_event(berth_event_kind kind, const berth_span *block, berth_stream *stream)
{
    return (berth_event){
        .kind = kind,
        .tag = berth_block_tag(block),
        .address = berth_pointer(block->address),
        .bytes = block->bytes,
        .requested_bytes = block->requested,
        .stream = berth_stream_public(stream),
    };
}

void berth_events_send_block(berth_manager *manager, berth_event_kind kind, const berth_span *block,
                             berth_stream *stream, uint64_t alignment)
{
    if (manager->listener_count != 0 && berth_block_mark(block).owner != BERTH_OWNER_BUFFER) {
        berth_event event = block_event(kind, block, stream);
        event.alignment = alignment;
        berth_events_send(manager, &event);
    }
}

static void forward_from_pool(void *manager, const berth_event *event)
{
    berth_event copy = *event;
    berth_events_send(manager, &copy);
}

static void listeners_changed(berth_manager *manager)
{
    manager->pool.observer = manager->listener_count != 0 ? forward_from_pool : NULL;
    manager->pool.observer_user = manager;
    berth_manager_gate(manager);
}

static berth_status add_listener(berth_manager *manager, berth_listener listener)
{
    if (manager->listener_count == BERTH_MAX_LISTENERS) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED, "a manager has at most %d listeners",
                          BERTH_MAX_LISTENERS);
    }
    berth_block_list live = {0};
    BERTH_TRY(berth_manager_list_blocks(manager, &live));
    for (size_t i = 0; i < live.count; i++) {
        berth_span *block = berth_paging_find(manager, berth_address(live.items[i].address));
        if (block == NULL) {
            berth_blocks_find(&manager->pool, berth_address(live.items[i].address), &block);
        }
        berth_event event =
            block_event(BERTH_EVENT_ALLOC, block, berth_span_stream(&manager->pool, block));
        deliver(manager, &listener, berth_block_mark(block).owner != BERTH_OWNER_BUFFER, &event);
    }
    for (const berth_storage *storage = manager->buffers.first; storage != NULL;
         storage = storage->next) {
        berth_event event = berth_buffers_event(&manager->buffers, BERTH_EVENT_ALLOC, storage);
        deliver(manager, &listener, storage->handles != 0, &event);
    }
    BERTH_ARRAY_FREE(&manager->heap, &live);
    manager->listeners[manager->listener_count++] = listener;
    listeners_changed(manager);
    return BERTH_OK;
}

berth_status berth_manager_listen(berth_manager *manager, berth_event_fn *listener, void *user)
{
    BERTH_REQUIRE(listener);
    BERTH_TRY(berth_manager_enter(manager));
    return berth_manager_leave(manager, add_listener(manager, (berth_listener){listener, user}));
}

berth_status berth_manager_unlisten(berth_manager *manager, berth_event_fn *listener, void *user)
{
    BERTH_TRY(berth_manager_enter(manager));
    for (size_t i = 0; i < manager->listener_count; i++) {
        berth_listener *entry = &manager->listeners[i];
        if (entry->function == listener && entry->user == user) {
            memmove(entry, entry + 1, (--manager->listener_count - i) * sizeof(*entry));
            listeners_changed(manager);
            return berth_manager_leave(manager, BERTH_OK);
        }
    }
    return berth_manager_leave(manager,
                               BERTH_FAIL(BERTH_ERR_NOT_FOUND, "the manager has no such listener"));
}
