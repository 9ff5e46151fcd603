/* value = (code - zero) * scale, or code * scale + offset, for signed or unsigned bytes. */
#include "format/format.h"

const tmm_format_traits tmm_int8_traits = {
    .name = "int8",
    .code_bits = 8,
    .is_lossy = true,
    .dtypes = TMM_ONLY(TMM_I8) | TMM_ONLY(TMM_U8),
    .own_codes = TMM_I8,
    .scalings = TMM_ONLY(TMM_SCALE_PER_GROUP),
    .scale_dtypes = TMM_WIDE_FLOATS,
    .optional_parts =
        TMM_ONLY(TMM_PART_ZERO) | TMM_ONLY(TMM_PART_OFFSET) | TMM_ONLY(TMM_PART_GROUP_INDEX),
};
