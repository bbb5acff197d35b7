// Gives torch's CUDAPluggableAllocator the methods that it lacks. That would take a subclass, built
// for each release, since the order of the virtual functions changes. So this copies the class's
// table instead, and finds each entry by the name of its symbol, which also states its arguments.
#include "torch_cuda.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cstring>

#define PLUGIN "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"

namespace berth_torch
{

imports torch;

namespace
{

constexpr size_t table_start = 2; // an object points past the offset and the type
void *table[256];
void **stock_table;

[[noreturn]] void refuse(const char *message)
{
    berth_torch_throw(berth_fail(BERTH_ERR_UNSUPPORTED, "%s", message));
}

void refuse_ipc()
{
    refuse(
        "sending a CUDA tensor to another process (tensor IPC) is not supported. Send it through "
        "the CPU, or share a block from berth.shared_manager().alloc_registered()");
}

void refuse_snapshots()
{
    refuse("memory snapshots and their history are not supported. Write a trace with "
           "berth.record(), or print berth.stats()");
}

void refuse_observers()
{
    refuse("observers of the allocator are not supported. Catch torch.OutOfMemoryError, whose "
           "message names the largest holders");
}

void record_history(void *, bool is_enabled)
{
    if (is_enabled) {
        refuse_snapshots();
    }
}

std::string name(void *)
{
    return "berth";
}

void enable_peer(void *self, card_index user, card_index owner)
{
    torch.plugin_enable_peer(self, user, owner);
    must(berth_manager_allow_peer(manager_of(owner), uint32_t(user)));
}

// Without access, the runtime cannot tell from a virtual address which card has it.
int copy(void *self, void *to, int to_card, const void *from, int from_card, size_t bytes,
         native_stream stream, bool has_access)
{
    return has_access || to_card == from_card
               ? torch.plugin_copy(self, to, to_card, from, from_card, bytes, stream, has_access)
               : torch.copy_to_peer(to, to_card, from, from_card, bytes, stream);
}

// The plug-in lists its blocks by address, and all empty ones have none.
void raw_delete(void *self, void *memory)
{
    if (memory != nullptr) {
        torch.plugin_delete(self, memory);
    }
}

template <typename Function> void *entry(Function *function)
{
    return reinterpret_cast<void *>(function);
}

// A method that never returns may have any arguments, so its name is only a start.
const struct {
    const char *name;
    void *function;
    bool is_required;
} replacements[] = {
    {"12recordStreamERKN3c107DataPtrENS3_4cuda10CUDAStreamE", entry(record_stream), true},
    {"9cacheInfoEaPm", entry(cache_info), true},
    {"17getMemoryFractionEa", entry(get_fraction), true},
    {"16enablePeerAccessEaa", entry<enable_peer_method>(enable_peer), true},
    {"11memcpyAsyncEPviPKvimP11CUstream_stb", entry<copy_method>(copy), true},
    {"18getCheckpointStateEaSt4pairIyyE", entry(get_state), true},
    {"22setCheckpointPoolStateEaSt10shared_ptrIN3c104cuda20CUDACachingAllocator14AllocatorStateEE",
     entry(set_state), true},

    {"10raw_deleteEPv", entry<raw_delete_method>(raw_delete), true},
    {"4nameB5cxx11Ev", entry<name_method>(name), true},
    {"13recordHistoryEb", entry(record_history), false},
    {"8snapshotE", entry(refuse_snapshots), false},
    {"14shareIpcHandleE", entry(refuse_ipc), false},
    {"12getIpcDevPtrE", entry(refuse_ipc), false},
    {"25attachOutOfMemoryObserverE", entry(refuse_observers), false},
    {"27attachAllocatorTraceTrackerE", entry(refuse_observers), false},
};

berth_status find_imports()
{
    const berth_torch_symbol wanted[] = {
        {"_ZN3c104cuda20getCurrentCUDAStreamEa", &torch.current_stream},
        {"_ZNK3c104cuda10CUDAStream6streamEv", &torch.handle_of},
        {"_ZN3c1022memoryProfilingEnabledEv", &torch.is_profiling},
        {"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", &torch.report_usage},
        {"_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh", &torch.set_allocator},
        {"_ZN3c104cuda20CUDACachingAllocator9allocatorE", &torch.allocator},
        {"_ZN" PLUGIN "6mallocEmaP11CUstream_st", &torch.plugin_malloc},
        {"_ZN" PLUGIN "10raw_deleteEPv", &torch.plugin_delete},
        {"_ZNK" PLUGIN "11raw_deleterEv", &torch.plugin_deleter},
        {"_ZN" PLUGIN "16enablePeerAccessEaa", &torch.plugin_enable_peer},
        {"_ZN" PLUGIN "11memcpyAsyncEPviPKvimP11CUstream_stb", &torch.plugin_copy},
        {"_ZTVN" PLUGIN "E", &stock_table},
        {"cudaMemGetInfo", &torch.get_memory},
        {"cudaMemcpyPeerAsync", &torch.copy_to_peer},
    };
    return berth_torch_find_all(wanted, std::size(wanted));
}

berth_status make_table()
{
    Dl_info found;
    const ElfW(Sym) *symbol = nullptr;
    if (dladdr1(stock_table, &found, (void **)&symbol, RTLD_DL_SYMENT) == 0 || symbol == nullptr ||
        symbol->st_size > sizeof(table)) {
        return berth_fail(BERTH_ERR_UNSUPPORTED, "its CUDAPluggableAllocator has another layout");
    }
    std::memcpy(table, stock_table, symbol->st_size);
    std::vector<const char *> names(symbol->st_size / sizeof(void *), "");
    for (size_t i = table_start; i < names.size(); i++) {
        names[i] =
            dladdr(table[i], &found) != 0 && found.dli_saddr == table[i] ? found.dli_sname : "";
    }
    for (const auto &each : replacements) {
        size_t matches = 0;
        for (size_t i = table_start; i < names.size(); i++) {
            bool is_it = std::strstr(names[i], each.name) != nullptr;
            table[i] = is_it ? each.function : table[i];
            matches += is_it;
        }
        if (matches != 1 && each.is_required) {
            return berth_fail(BERTH_ERR_UNSUPPORTED, "its CUDAPluggableAllocator lacks %s",
                              each.name);
        }
    }
    return BERTH_OK;
}

} // namespace
} // namespace berth_torch

using namespace berth_torch;

berth_status berth_torch_cuda_prepare()
{
    berth_status status = find_imports();
    return status == BERTH_OK ? make_table() : status;
}

berth_status berth_torch_cuda_adopt()
{
    void **&own_table = *static_cast<void ***>(*torch.allocator);
    if (own_table != stock_table + table_start) {
        return berth_fail(BERTH_ERR_UNSUPPORTED, "its current allocator is not the plug-in");
    }
    own_table = table + table_start;
    torch.set_allocator(cuda_type, *torch.allocator, 0); // for torch.accelerator
    return BERTH_OK;
}
