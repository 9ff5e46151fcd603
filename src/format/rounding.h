/* Rounding a 16-bit weight to the formats with groups, alike on every device.
 *
 * Integer formats get a fixed zero and scales of the weight's dtype; int8's codes are signed. NVFP4
 * gets one row scale for the whole matrix, as checkpoints have it. A group with a value that is not
 * finite gets a NaN scale.
 *
 * Each group tries a few scales near the one that just holds its largest value, and keeps the one
 * with the least squared error. Host code must be built with -ffp-contract=off.
 */
#ifndef TMM_FORMAT_ROUNDING_H
#define TMM_FORMAT_ROUNDING_H

#include <float.h>
#include <stdbool.h>

#include "format/small_floats.h"
#include "thinmm/tensor.h"

#define TMM_SCALES_TRIED 8
/* In place of an integer format's `code_bits`. */
#define TMM_E2M1_CODES 0

/* The values of one group, without padding. */
typedef struct tmm_run_of_values {
    const uint16_t *bits;
    int64_t stride, count;
    tmm_dtype dtype; /* TMM_BF16 or TMM_F16. */
} tmm_run_of_values;

/* A product that nvcc will not fuse with an addition. Fusing on both sides would do too, but x86's
 * base instruction set has to call a function for that. */
TMM_PORTABLE float tmm_rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(a, b);
#else
    return a * b;
#endif
}

TMM_PORTABLE float tmm_widen_16(uint16_t bits, tmm_dtype dtype) {
    return dtype == TMM_BF16 ? widen_bf16(bits) : widen_f16(bits);
}

/* The value of the largest magnitude, with its sign. A NaN counts as the largest. */
TMM_PORTABLE float tmm_extreme_value(tmm_run_of_values group) {
    uint16_t largest = 0; /* Rotated, so that the sign only breaks a tie. */
    for (int64_t i = 0; i < group.count; i++) {
        const uint16_t bits = group.bits[i * group.stride];
        const uint16_t rotated = (uint16_t)(bits << 1 | bits >> 15);
        largest = rotated > largest ? rotated : largest;
    }
    return tmm_widen_16((uint16_t)(largest >> 1 | largest << 15), group.dtype);
}

/* These round by adding a number whose last place is the step between two codes. */
TMM_PORTABLE float tmm_nearest_integer(float value, int code_bits) {
    const float lowest = code_bits == 4 ? -8.0F : -128.0F;
    value = value + 0x1.8p23F - 0x1.8p23F;
    value = value > lowest ? value : lowest;
    return value < -lowest - 1.0F ? value : -lowest - 1.0F;
}

TMM_PORTABLE float tmm_nearest_e2m1(float magnitude) {
    const float binade = float_from_bits(bits_of_float(magnitude) & 0x7F800000);
    const float rounder = 0x1p22F * (binade > 1.0F ? binade : 1.0F);
    const float nearest = magnitude + rounder - rounder;
    return nearest < E2M1_MAX ? nearest : E2M1_MAX;
}

TMM_PORTABLE float tmm_smaller(float a, float b) { return a < b ? a : b; }
TMM_PORTABLE float tmm_larger(float a, float b) { return a > b ? a : b; }

/* The distance to the nearest code. It compares nothing with a constant, which GCC would turn into
 * several instructions in the search's inner loop. */
TMM_PORTABLE float tmm_rounding_error(float value, int code_bits) {
    if (code_bits == TMM_E2M1_CODES) {
        /* The nearest code is a multiple of 0.5 up to 2, or 3, or else 4 or 6. */
        const float magnitude = fabsf(value);
        const float half = fabsf(magnitude - (magnitude + 0x1p22F - 0x1p22F));
        const float small = tmm_larger(half, magnitude - 2.0F);
        return tmm_smaller(
            small, tmm_smaller(fabsf(magnitude - 3.0F), fabsf(fabsf(magnitude - 5.0F) - 1.0F)));
    }
    /* The integer codes are symmetric about -0.5. */
    const float folded = fabsf(value + 0.5F) - 0.5F;
    const float nearest = folded + 0x1.8p23F - 0x1.8p23F;
    return tmm_larger(fabsf(folded - nearest), folded - (code_bits == 4 ? 7.0F : 127.0F));
}

/* The index of the best of `scales`, none of which is 0. The first wins a tie. Errors are relative
 * to `extreme`, so that their squares neither overflow nor vanish. */
TMM_PORTABLE int tmm_best_scale(tmm_run_of_values group, float extreme,
                                const float scales[TMM_SCALES_TRIED], int code_bits) {
    float gains[TMM_SCALES_TRIED];
    float errors[TMM_SCALES_TRIED];
    for (int s = 0; s < TMM_SCALES_TRIED; s++) gains[s] = extreme / scales[s], errors[s] = 0.0F;
    for (int64_t i = 0; i < group.count; i++) {
        const float share = tmm_widen_16(group.bits[i * group.stride], group.dtype) / extreme;
#ifndef __CUDACC__
#pragma GCC unroll 1 /* Leaves this loop to the vectoriser. */
#endif
        for (int s = 0; s < TMM_SCALES_TRIED; s++) {
            const float error = tmm_rounding_error(tmm_rounded_product(share, gains[s]), code_bits);
            errors[s] += tmm_rounded_product(error, error);
        }
    }
    /* The rounded weight must still fit the dtype that it came from. */
    const float limit = group.dtype == TMM_F16 ? 65504.0F : 0x1.FEp127F;
    int best = 0;
    float least = INFINITY;
    for (int s = 0; s < TMM_SCALES_TRIED; s++) {
        const float error = errors[s] / (gains[s] * gains[s]);
        const float top_code = code_bits == TMM_E2M1_CODES
                                   ? tmm_nearest_e2m1(fabsf(gains[s]))
                                   : tmm_nearest_integer(gains[s], code_bits);
        if (error < least && fabsf(top_code * scales[s]) <= limit) best = s, least = error;
    }
    return best;
}

/* Returns the scale's bits, in the values' dtype. `code_bits` is 4 or 8. The scale's sign puts the
 * extreme value among the negative codes, which reach one further. */
TMM_PORTABLE uint16_t tmm_choose_integer_scale(tmm_run_of_values group, int code_bits) {
    const float extreme = tmm_extreme_value(group);
    if (!(fabsf(extreme) < INFINITY)) return group.dtype == TMM_BF16 ? 0x7FC0 : 0x7E00;
    if (extreme == 0.0F) return 0;
    /* Where the extreme value lands, counted from the lowest code. */
    const float places[TMM_SCALES_TRIED] = {0, 1, 0.67F, 0.33F, -0.25F, -0.5F, -0.75F, -1};
    uint16_t bits[TMM_SCALES_TRIED];
    float scales[TMM_SCALES_TRIED];
    for (int s = 0; s < TMM_SCALES_TRIED; s++) {
        const float scale = extreme / (places[s] - (code_bits == 4 ? 8.0F : 128.0F));
        bits[s] = group.dtype == TMM_BF16 ? narrow_bf16(scale) : narrow_f16(scale);
        /* A subnormal scale is coarse, so one try rounds it up. */
        const bool is_subnormal = (bits[s] & 0x7FFF) < (group.dtype == TMM_BF16 ? 0x80 : 0x400);
        if ((bits[s] & 0x7FFF) == 0 || (is_subnormal && s == 2)) bits[s]++;
        scales[s] = tmm_widen_16(bits[s], group.dtype);
    }
    return bits[tmm_best_scale(group, extreme, scales, code_bits)];
}

/* Returns the code less its fixed zero: from -8 to 7, or from -128 to 127. */
TMM_PORTABLE int tmm_round_to_integer(float value, float scale, int code_bits) {
    const float ratio = value / scale;
    return (int)tmm_nearest_integer(isnan(ratio) ? 0.0F : ratio, code_bits);
}

TMM_PORTABLE uint8_t tmm_choose_mxfp4_scale(tmm_run_of_values group) {
    const float extreme = tmm_extreme_value(group);
    if (!(fabsf(extreme) < INFINITY)) return E8M0_NAN;
    if (extreme == 0.0F) return 127;
    /* The MX specification's scale, which puts the extreme between 4 and 8, and its neighbours. */
    const int specified = (int)(bits_of_float(fabsf(extreme)) >> 23) - 2;
    uint8_t codes[TMM_SCALES_TRIED];
    float scales[TMM_SCALES_TRIED];
    for (int s = 0; s < TMM_SCALES_TRIED; s++) {
        const int code = specified + (s == 1) - (s == 2);
        codes[s] = (uint8_t)(code > 0 ? code : 0);
        scales[s] = widen_e8m0(codes[s]);
    }
    return codes[tmm_best_scale(group, extreme, scales, TMM_E2M1_CODES)];
}

/* `largest` is the largest finite magnitude in the matrix. */
TMM_PORTABLE float tmm_nvfp4_row_scale(float largest) {
    const float scale = largest / (E4M3_MAX * E2M1_MAX);
    if (largest == 0.0F) return 1.0F;
    return scale > FLT_MIN ? scale : FLT_MIN;
}

TMM_PORTABLE uint8_t tmm_choose_nvfp4_scale(tmm_run_of_values group, float row_scale) {
    const float extreme = tmm_extreme_value(group);
    if (!(fabsf(extreme) < INFINITY)) return E4M3_NAN;
    if (extreme == 0.0F) return 0;
    /* From the scale that puts the extreme at 6, as far as the one that puts it at 4. */
    const int nearest = narrow_e4m3(fabsf(extreme) / row_scale / E2M1_MAX);
    const int steps[TMM_SCALES_TRIED] = {0, 1, -1, 2, 3, 4, 5, 6};
    uint8_t codes[TMM_SCALES_TRIED];
    float scales[TMM_SCALES_TRIED];
    for (int s = 0; s < TMM_SCALES_TRIED; s++) {
        const int code = nearest + steps[s];
        codes[s] = (uint8_t)(code < 1 ? 1 : code < E4M3_NAN ? code : E4M3_NAN - 1);
        scales[s] = widen_e4m3(codes[s]) * row_scale;
    }
    return codes[tmm_best_scale(group, extreme, scales, TMM_E2M1_CODES)];
}

/* Returns the nibble. For NVFP4, `scale` is the group's times the row's, in fp32. */
TMM_PORTABLE int tmm_round_to_e2m1(float value, float scale) {
    const float ratio = value / scale;
    const float nearest = tmm_nearest_e2m1(isnan(ratio) ? 0.0F : fabsf(ratio));
    /* From 1 on, the code is the low bits of the exponent and one bit of the mantissa. */
    const int code = nearest < 1.0F ? nearest > 0.0F : (int)(bits_of_float(nearest) >> 22) - 252;
    return code | (ratio < 0.0F ? 8 : 0);
}

#endif
