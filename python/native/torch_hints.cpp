// Announces the operands of torch's operators, from a RecordFunction callback. Such a callback sees
// every thread, and cannot change which kernel runs. It reads torch's objects by the offsets that a
// probe has found, since torch's own accessors may throw, or copy a tensor.
#include "torch_abi.hpp"
#include "torch_shim.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace
{

using berth_torch::ivalue;
using berth_torch::observer_context;
using berth_torch::record_function_callback;

constexpr uint64_t least_paged_bytes = 64 << 10; // smaller blocks do not bring the hints on
constexpr size_t inline_dimensions = 5;
constexpr size_t record_bytes_searched = 256;
constexpr uintptr_t stack_bytes_searched = 16 << 10;

struct {
    uint64_t (*add_callback)(record_function_callback);
    void (*remove_callback)(uint64_t handle);
    const char *(*name_of)(const void *record);
    size_t (*element_size)(int32_t type);
} torch;

berth_torch_layout layout;
struct {
    const void *tensors[2];
    size_t inputs_offset; // in a RecordFunction
    uint32_t tensor_tag, list_tag;
    bool knows_tensors, knows_lists;
    uint64_t callback;
} probe;

berth_manager *host;
berth_paging_stats paging;
bool evicts_always;
std::atomic<bool> are_on;
// By the hash of an operator's name: whether it gathers from its first operand. Never destroyed,
// since operators may run during the exit.
auto &operators = *new (std::nothrow) std::unordered_map<size_t, bool>;
thread_local bool is_in_operator;

template <typename T> T field(const void *object, size_t offset)
{
    T value;
    std::memcpy(&value, static_cast<const char *>(object) + offset, sizeof(value));
    return value;
}

struct values {
    const ivalue *first;
    size_t count;
};

values elements_of(const ivalue &list)
{
    const auto *first = field<const ivalue *>(list.payload, berth_torch::list_elements_offset);
    const auto *end = field<const ivalue *>(list.payload, berth_torch::list_elements_offset + 8);
    return {first, static_cast<size_t>(end - first)};
}

// From a view's first element to its last. It has no bytes if its storage is not paged.
berth_operand operand_of(const void *tensor)
{
    const auto *storage = field<const void *>(tensor, layout.storage);
    const auto *data = storage != nullptr ? field<const char *>(storage, layout.data) : nullptr;
    auto place =
        reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(paging.first_address);
    if (place >= paging.address_bytes || field<int64_t>(tensor, layout.elements) <= 0) {
        return {};
    }
    auto dimensions = field<size_t>(tensor, layout.dimensions);
    const void *sizes = static_cast<const char *>(tensor) + layout.dimensions + sizeof(size_t);
    sizes = dimensions <= inline_dimensions ? sizes : field<const void *>(sizes, 0);
    uint64_t last = 0;
    for (size_t i = 0; i < dimensions; i++) {
        last += (field<uint64_t>(sizes, 8 * i) - 1) *
                field<uint64_t>(sizes, 8 * (std::max(dimensions, inline_dimensions) + i));
    }
    size_t size = torch.element_size(field<uint16_t>(tensor, layout.type));
    return {data + field<uint64_t>(tensor, layout.offset) * size, (last + 1) * size, false};
}

// Writes are left to faults, since schemas hide some.
struct operation {
    std::vector<berth_operand> operands;
    int64_t most_elements; // in an operand but the first
};

void add_tensor(operation &to, const void *tensor, bool is_first)
{
    berth_operand operand = operand_of(tensor);
    if (operand.bytes != 0) {
        to.operands.push_back(operand);
    }
    to.most_elements =
        std::max(to.most_elements, is_first ? 0 : field<int64_t>(tensor, layout.elements));
}

void add_input(operation &to, const ivalue &input, bool is_first)
{
    values items = input.tag == probe.list_tag ? elements_of(input) : values{&input, 1};
    for (const ivalue *item = items.first; item < items.first + items.count; item++) {
        if (item->tag == probe.tensor_tag) {
            add_tensor(to, item->payload, is_first);
        }
    }
}

// 0 if there is none. A hint that fails costs only time.
berth_announcement announce(const operation &own, uint64_t name)
{
    berth_announce_options options = {sizeof(options), nullptr, name, 0};
    berth_announcement made = 0;
    if (!own.operands.empty()) {
        berth_announce(host, own.operands.data(), own.operands.size(), &options, &made);
    }
    return made;
}

// Torch destroys the context when the operator ends, also by an exception.
class running_operator final : public observer_context
{
    berth_announcement announcement;

  public:
    explicit running_operator(berth_announcement made) : announcement(made)
    {
        is_in_operator = true;
    }

    ~running_operator() override
    {
        is_in_operator = false;
        berth_announce_end(host, announcement);
        if (evicts_always) {
            berth_paging_evict(host, 0);
        }
    }
};

std::unique_ptr<observer_context> start_operator(const void *record)
{
    if (is_in_operator) {
        return nullptr;
    }
    auto found = operators.find(std::hash<std::string_view>()(torch.name_of(record)));
    if (found == operators.end()) {
        return nullptr;
    }
    auto inputs = field<values>(record, probe.inputs_offset);
    operation own = {};
    uint64_t first_bytes = 0;
    for (size_t i = 0; i < inputs.count; i++) {
        add_input(own, inputs.first[i], i == 0);
        first_bytes = i == 0 && !own.operands.empty() ? own.operands[0].bytes : first_bytes;
    }
    // Fewer indices than pages leave most of a table untouched, and faults bring the rest.
    bool skips_table =
        found->second && static_cast<uint64_t>(own.most_elements) < first_bytes / paging.page_bytes;
    if (skips_table) {
        own.operands.erase(own.operands.begin());
    }
    berth_announcement made = announce(own, found->first);
    return made != 0 || skips_table ? std::make_unique<running_operator>(made) : nullptr;
}

bool are_probe_tensors(values found)
{
    return found.count >= 2 && found.first[0].payload == probe.tensors[0] &&
           found.first[1].payload == probe.tensors[1] && found.first[0].tag == found.first[1].tag;
}

// The dispatcher boxes an operator's inputs on the stack, so only such pointers are followed.
std::unique_ptr<observer_context> start_probe(const void *record)
{
    std::string_view name = torch.name_of(record);
    for (size_t offset = 0; name == "aten::mul" && offset < record_bytes_searched; offset += 8) {
        auto inputs = field<values>(record, offset);
        uintptr_t depth =
            reinterpret_cast<uintptr_t>(inputs.first) - reinterpret_cast<uintptr_t>(&name);
        if (!probe.knows_tensors && inputs.count == 2 && depth < stack_bytes_searched &&
            are_probe_tensors(inputs)) {
            probe.inputs_offset = offset;
            probe.tensor_tag = inputs.first[0].tag;
            probe.knows_tensors = true;
        }
    }
    if (name == "aten::cat" && probe.knows_tensors && !probe.knows_lists) {
        auto inputs = field<values>(record, probe.inputs_offset);
        probe.list_tag = inputs.first[0].tag;
        probe.knows_lists = are_probe_tensors(elements_of(inputs.first[0]));
    }
    return nullptr;
}

} // namespace

berth_status berth_torch_probe_begin(const void *first, const void *second)
{
    const berth_torch_symbol wanted[] = {
        {"_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE", &torch.add_callback},
        {"_ZN2at14removeCallbackEm", &torch.remove_callback},
        {"_ZNK2at14RecordFunction4nameEv", &torch.name_of},
        {"aoti_torch_dtype_element_size", &torch.element_size},
    };
    berth_status status = berth_torch_find_all(wanted, std::size(wanted));
    if (status == BERTH_OK) {
        probe = {{first, second}};
        probe.callback = torch.add_callback({start_probe});
    }
    return status;
}

berth_status berth_torch_probe_end(void)
{
    torch.remove_callback(probe.callback);
    return probe.knows_lists
               ? BERTH_OK
               : berth_fail(BERTH_ERR_UNSUPPORTED, "its RecordFunction has another layout");
}

void berth_torch_hint_operator(const char *name, bool gathers)
{
    operators[std::hash<std::string_view>()(name)] = gathers;
}

berth_status berth_torch_allow_hints(berth_manager *manager, const berth_torch_layout *found,
                                     bool is_test)
{
    layout = *found;
    evicts_always = is_test;
    paging.struct_size = sizeof(paging);
    berth_status status = berth_manager_get_paging_stats(manager, &paging);
    host = status == BERTH_OK ? manager : nullptr;
    berth_torch_note_alloc(least_paged_bytes);
    return status;
}

void berth_torch_note_alloc(uint64_t bytes)
{
    if (bytes < least_paged_bytes || host == nullptr || are_on.load(std::memory_order_relaxed)) {
        return;
    }
    berth_paging_stats now = {sizeof(now)};
    berth_manager_get_paging_stats(host, &now);
    bool is_short = now.capacity_bytes != 0 && now.live_bytes > now.capacity_bytes / 4 * 3;
    if ((is_short || evicts_always) && !are_on.exchange(true)) {
        torch.add_callback({start_operator});
    }
}

const void *berth_torch_hints_switch(void)
{
    return &are_on;
}

berth_announcement berth_torch_announce(const void *const *tensors, size_t count, uint64_t name)
{
    operation own = {};
    for (size_t i = 0; i < count; i++) {
        add_tensor(own, tensors[i], false);
    }
    return announce(own, name);
}
