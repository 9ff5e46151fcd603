/* Every bf16 bit pattern in about 12 bits: a row's usual exponents get short codes, and the rare
 * ones are listed apart. */
#include "format/format.h"

const tmm_format_traits tmm_lossless_traits = {
    .name = "lossless",
    .code_bits = 16,
    .size_varies = true,
    .fallback = TMM_FORMAT_TILED,
    .dtypes = TMM_ONLY(TMM_BF16),
    .scalings = TMM_ONLY(TMM_SCALE_NONE),
};
