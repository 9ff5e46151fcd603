/* value = e4m3 code * scale, with one scale for the matrix, each row or each 128 x 128 block.
 *
 * Rounding a 16-bit weight gives each row the scale (largest finite magnitude / 448), or 1 if that
 * is 0. Codes are rounded to nearest even, and a value that is not finite becomes NaN. */
#include "error/fail.h"
#include "format/format.h"

static tmm_status refuse_bare_codes(const char *argument, tmm_error *err) {
    return TMM_FAIL(err, FP8_WEIGHT_NOT_PACKED, argument);
}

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
    .refuse_bare_codes = refuse_bare_codes,
};
