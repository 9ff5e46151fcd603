/* Rounding a 16-bit weight to the formats with groups, alike on every device.
 *
 * Integer formats get a fixed zero and scales of the weight's dtype; int8's codes are signed. NVFP4
 * gets one row scale for the whole matrix, as checkpoints have it. A group with a value that is not
 * finite gets a NaN scale.
 */
#ifndef TMM_FORMAT_ROUNDING_H
#define TMM_FORMAT_ROUNDING_H

#include "format/portable.h"
#include "thinmm/tensor.h"

/* The values of one group, without padding. */
typedef struct tmm_run_of_values {
    const uint16_t *bits;
    int64_t stride, count;
    tmm_dtype dtype; /* TMM_BF16 or TMM_F16. */
} tmm_run_of_values;

/* Returns the scale's bits, in the values' dtype. `code_bits` is 4 or 8. */
TMM_PORTABLE uint16_t tmm_choose_integer_scale(tmm_run_of_values group, int code_bits);
/* Returns the code less its fixed zero: from -8 to 7, or from -128 to 127. */
TMM_PORTABLE int tmm_round_to_integer(float value, float scale, int code_bits);

TMM_PORTABLE uint8_t tmm_choose_mxfp4_scale(tmm_run_of_values group);
/* `largest` is the largest finite magnitude in the matrix. */
TMM_PORTABLE float tmm_nvfp4_row_scale(float largest);
TMM_PORTABLE uint8_t tmm_choose_nvfp4_scale(tmm_run_of_values group, float row_scale);
/* Returns the nibble. For NVFP4, `scale` is the group's times the row's, in fp32. */
TMM_PORTABLE int tmm_round_to_e2m1(float value, float scale);

#endif
