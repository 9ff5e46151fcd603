/* Floating-point types narrower than fp32, as bits. Narrowing rounds to nearest even. */
#ifndef TMM_FORMAT_SMALL_FLOATS_H
#define TMM_FORMAT_SMALL_FLOATS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "format/portable.h"

#define E4M3_MAX 448.0F
#define E4M3_NAN 0x7F
#define E8M0_NAN 0xFF
#define E2M1_MAX 6.0F

TMM_PORTABLE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

TMM_PORTABLE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

TMM_PORTABLE uint32_t shift_right_rounding(uint32_t bits, int places) {
    return (bits + (1U << (places - 1)) - 1 + ((bits >> places) & 1)) >> places;
}

TMM_PORTABLE float widen_bf16(uint16_t bits) { return float_from_bits((uint32_t)bits << 16); }

TMM_PORTABLE uint16_t narrow_bf16(float value) {
    const uint32_t bits = bits_of_float(value);
    return (uint16_t)(isnan(value) ? (bits >> 16) | 0x40 : shift_right_rounding(bits, 16));
}

TMM_PORTABLE float widen_f16(uint16_t bits) {
    const uint32_t magnitude = bits & 0x7FFFU;
    uint32_t wide = (magnitude << 13) + ((127U - 15) << 23);
    if (magnitude >= 0x7C00) wide |= 0x7F800000;
    if (magnitude < 0x0400) wide = bits_of_float((float)magnitude * 0x1p-24F);
    return float_from_bits(wide | (bits & 0x8000U) << 16);
}

TMM_PORTABLE uint16_t narrow_f16(float value) {
    const float magnitude = fabsf(value);
    uint32_t bits = shift_right_rounding(bits_of_float(magnitude) - ((127U - 15) << 23), 13);
    /* The last place of 0.5 is the subnormals' step, so the addition does the rounding. */
    if (magnitude < 0x1p-14F) bits = bits_of_float(magnitude + 0.5F) - bits_of_float(0.5F);
    if (magnitude >= 0x1p16F) bits = 0x7C00;
    if (isnan(value)) bits = 0x7E00;
    return (uint16_t)(bits | ((bits_of_float(value) >> 16) & 0x8000));
}

/* An e4m3 code's bits, moved into an fp16, are its value over 256, subnormals included. */
TMM_PORTABLE float widen_e4m3(uint8_t code) {
    const float value = 256.0F * widen_f16((uint16_t)((code & 0x80) << 8 | (code & 0x7F) << 7));
    return (code & E4M3_NAN) == E4M3_NAN ? NAN : value;
}

/* Saturates finite values. */
TMM_PORTABLE uint8_t narrow_e4m3(float value) {
    const float magnitude = fabsf(value) < E4M3_MAX ? fabsf(value) : E4M3_MAX;
    const uint32_t normal = shift_right_rounding(bits_of_float(magnitude) - ((127U - 7) << 23), 20);
    const uint32_t subnormal = bits_of_float(magnitude + 0x1p14F) - bits_of_float(0x1p14F);
    const uint32_t code = magnitude < 0x1p-6F ? subnormal : normal;
    return (uint8_t)(code | ((bits_of_float(value) >> 24) & 0x80));
}

TMM_PORTABLE float widen_e8m0(uint8_t code) {
    if (code == E8M0_NAN) return NAN;
    return code == 0 ? 0x1p-127F : float_from_bits((uint32_t)code << 23);
}

/* The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. The trick is widen_e4m3's. */
TMM_PORTABLE float widen_e2m1(uint8_t code) {
    return 0x1p14F * widen_f16((uint16_t)((code & 8) << 12 | (code & 7) << 9));
}

#endif
