/* value = (code - zero) * scale, or code * scale + offset, for codes from 0 to 15. */
#include "format/format.h"

const tmm_format_traits tmm_int4_traits = {
    .name = "int4",
    .code_bits = 4,
    .is_lossy = true,
    .dtypes = TMM_ONLY(TMM_U8),
    .own_codes = TMM_U8,
    .scalings = TMM_ONLY(TMM_SCALE_PER_GROUP),
    .scale_dtypes = TMM_WIDE_FLOATS,
    .largest_zero = 16, /* GPTQ stores the zero less one, in four bits. */
    .optional_parts =
        TMM_ONLY(TMM_PART_ZERO) | TMM_ONLY(TMM_PART_OFFSET) | TMM_ONLY(TMM_PART_GROUP_INDEX),
};
