#include "format/format.h"

const tmm_format_traits *tmm_format_of(tmm_format format) {
#define ROW(number, name) [number] = &tmm_##name##_traits,
    static const tmm_format_traits *const table[TMM_FORMAT_COUNT] = {TMM_PACKED_FORMATS(ROW)};
    return (size_t)format < TMM_FORMAT_COUNT ? table[format] : NULL;
}

const char *tmm_format_name(tmm_format format) {
    const tmm_format_traits *traits = tmm_format_of(format);
    if (traits) return traits->name;
    return format == TMM_FORMAT_PLAIN ? "plain" : NULL;
}

const tmm_format_traits *tmm_format_with_codes(tmm_dtype dtype) {
    for (int32_t number = TMM_FORMAT_PLAIN + 1; number < TMM_FORMAT_COUNT; number++) {
        const tmm_format_traits *format = tmm_format_of((tmm_format)number);
        if (format->is_lossy && format->code_bits == 8 && tmm_is_in(format->dtypes, dtype)) {
            return format;
        }
    }
    return NULL;
}
