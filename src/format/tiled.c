/* The weight's own 16 bits, in the order that the device reads them. */
#include "format/format.h"

const tmm_format_traits tmm_tiled_traits = {
    .name = "tiled",
    .code_bits = 16,
    .dtypes = TMM_16_BIT_FLOATS,
    .scalings = TMM_ONLY(TMM_SCALE_NONE),
};
