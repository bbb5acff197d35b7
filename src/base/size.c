/* Sizes as people write and read them. Neither direction depends on the locale. */
#include "base/common.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

__extension__ typedef unsigned __int128 wide;

static const char *const binary_units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
static const char *const decimal_units[] = {"", "kB", "MB", "GB", "TB", "PB", "EB"};

/* 0 if `text` is no unit. */
static uint64_t unit_bytes(const char *text)
{
    uint64_t decimal = 1;
    for (size_t i = 0; i < BERTH_COUNT(binary_units); i++, decimal *= 1000) {
        if (strcasecmp(text, binary_units[i]) == 0) {
            return UINT64_C(1) << (10 * i);
        }
        if (strcasecmp(text, decimal_units[i]) == 0) {
            return decimal;
        }
    }
    return 0;
}

berth_status berth_size_parse(const char *text, uint64_t *bytes)
{
    BERTH_REQUIRE(text);
    BERTH_REQUIRE(bytes);
    static const char digits[] = "0123456789";
    const char *whole = text + strspn(text, " ");
    size_t whole_digits = strspn(whole, digits);
    const char *fraction = whole + whole_digits + (whole[whole_digits] == '.');
    size_t fraction_digits = strspn(fraction, digits);
    const char *suffix = fraction + fraction_digits;
    uint64_t unit = unit_bytes(suffix + strspn(suffix, " "));
    if (whole_digits + fraction_digits == 0 || unit == 0) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          "'%.60s' is not a size: write it like 4096, 512MiB, 1.5GiB or 2GB", text);
    }

    wide total = 0;
    for (size_t i = 0; i < whole_digits && total <= UINT64_MAX; i++) {
        total = total * 10 + (wide)unit * (unsigned)(whole[i] - '0');
    }
    wide part = 0;
    for (size_t i = fraction_digits; i > 0; i--) {
        part = (part + (wide)unit * (unsigned)(fraction[i - 1] - '0')) / 10;
    }
    if (unit == 1 && strspn(fraction, "0") < fraction_digits) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "'%.60s' needs a unit, such as GiB", text);
    }
    if (total + part > UINT64_MAX) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "the size '%.60s' is too large", text);
    }
    *bytes = (uint64_t)(total + part);
    return BERTH_OK;
}

berth_size_text berth_size_format(uint64_t bytes)
{
    berth_size_text size;
    unsigned scale = bytes == 0 ? 0 : (unsigned)(63 - __builtin_clzll(bytes)) / 10;
    uint64_t unit = UINT64_C(1) << (10 * scale);
    uint16_t whole = (uint16_t)(bytes / unit);
    if (bytes % unit == 0) {
        snprintf(size.text, sizeof(size.text), "%u %.3s", whole, binary_units[scale]);
    } else {
        unsigned hundredths = (unsigned)(((wide)bytes * 100 + unit / 2) / unit);
        snprintf(size.text, sizeof(size.text), "%u.%02u %.3s", (uint16_t)(hundredths / 100),
                 hundredths % 100, binary_units[scale]);
    }
    return size;
}
