/* value = e2m1 code * 2^(scale byte - 127), with a scale for each 32. The byte 255 is NaN. */
#include "format/format.h"

const tmm_format_traits tmm_mxfp4_traits = {
    .name = "mxfp4",
    .code_bits = 4,
    .is_lossy = true,
    .dtypes = TMM_ONLY(TMM_U8),
    .code_aliases = TMM_ONLY(TMM_I8), /* As DeepSeek stores them. */
    .own_codes = TMM_U8,
    .scalings = TMM_ONLY(TMM_SCALE_PER_GROUP),
    .scale_dtypes = TMM_ONLY(TMM_F8_E8M0FNU) | TMM_ONLY(TMM_U8),
    .kept_scales = TMM_F8_E8M0FNU,
    .group_size = 32,
};
