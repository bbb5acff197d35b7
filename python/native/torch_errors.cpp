// Torch does not look for NULL, so an allocator must throw; and only c10's own type reaches Python
// as torch.OutOfMemoryError.
#include "torch_abi.hpp"
#include "torch_shim.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstring>
#include <exception>
#include <string>
#include <typeinfo>
#include <utility>

namespace
{

using berth_torch::error_bytes;
using berth_torch::source_location;

void *torch_library;
void (*construct_error)(void *, source_location, std::string);
std::type_info *error_type, *out_of_memory_type;

void destroy_error(void *error)
{
    static_cast<std::exception *>(error)->~exception();
}

} // namespace

berth_status berth_torch_find_all(const berth_torch_symbol *symbols, size_t count)
{
    for (const berth_torch_symbol *symbol = symbols; symbol < symbols + count; symbol++) {
        void *found = dlsym(RTLD_DEFAULT, symbol->name); // which torch's own calls go to first
        found = found != nullptr ? found : dlsym(torch_library, symbol->name);
        if (found == nullptr) {
            return berth_fail(BERTH_ERR_UNSUPPORTED, "it lacks the symbol %s", symbol->name);
        }
        std::memcpy(symbol->field, &found, sizeof(found));
    }
    return BERTH_OK;
}

berth_status berth_torch_open(void *library)
{
    torch_library = library;
    const berth_torch_symbol wanted[] = {
        {"_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
         &construct_error},
        {"_ZTIN3c105ErrorE", &error_type},
        {"_ZTIN3c1016OutOfMemoryErrorE", &out_of_memory_type},
    };
    return berth_torch_find_all(wanted, std::size(wanted));
}

void berth_torch_throw(berth_status status)
{
    std::string message = std::string("Berth: ") + berth_last_error();
    void *error = abi::__cxa_allocate_exception(error_bytes);
    construct_error(error, {__func__, "berth", __LINE__}, std::move(message));
    abi::__cxa_throw(error, status == BERTH_ERR_NO_MEMORY ? out_of_memory_type : error_type,
                     destroy_error);
}
