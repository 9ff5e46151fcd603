/* value = e4m3 code * scale, with one scale for the matrix, each row or each 128 x 128 block. */
#include "format/format.h"

const tmm_format_traits tmm_fp8_traits = {
    .name = "fp8",
    .code_bits = 8,
    .is_lossy = true,
    .dtypes = TMM_ONLY(TMM_F8_E4M3FN),
    .own_codes = TMM_F8_E4M3FN,
    .scalings = TMM_ONLY(TMM_SCALE_PER_TENSOR) | TMM_ONLY(TMM_SCALE_PER_CHANNEL) |
                TMM_ONLY(TMM_SCALE_PER_BLOCK),
    .scale_dtypes = TMM_WIDE_FLOATS | TMM_ONLY(TMM_F8_E8M0FNU),
    .kept_scales = TMM_F32,
};
