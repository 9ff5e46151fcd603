/* value = e2m1 code * e4m3 scale * the row's fp32 scale, with an e4m3 scale for each 16. */
#include "format/format.h"

const tmm_format_traits tmm_nvfp4_traits = {
    .name = "nvfp4",
    .code_bits = 4,
    .is_lossy = true,
    .dtypes = TMM_ONLY(TMM_U8),
    .code_aliases = TMM_ONLY(TMM_I8),
    .own_codes = TMM_U8,
    .scalings = TMM_ONLY(TMM_SCALE_PER_GROUP),
    .scale_dtypes = TMM_ONLY(TMM_F8_E4M3FN) | TMM_ONLY(TMM_U8),
    .kept_scales = TMM_F8_E4M3FN,
    .group_size = 16,
    .optional_parts = TMM_ONLY(TMM_PART_ROW_SCALE),
};
