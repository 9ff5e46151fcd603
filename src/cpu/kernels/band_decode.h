/* The codes and scales of a band become vectors with one weight row in each lane. */
#ifndef TMM_CPU_KERNELS_BAND_DECODE_H
#define TMM_CPU_KERNELS_BAND_DECODE_H

#include "cpu/kernels/terms.h"

/* Codes are decoded half a round at a time, which gives this many terms. */
#define HALF_ROUND_TERMS (TMM_ROUND / 2 / COLUMNS_PER_TERM)

/* The kinds of codes that have kernel instances of their own. */
typedef enum code_kind { NIBBLES, NIBBLES_LESS_ZERO, BYTES } code_kind;

INLINE int64_t round_bytes(code_kind kind) { return (kind == BYTES ? 2 : 1) * TMM_LINE_BYTES; }

/* A whole number below 2^23, put into the mantissa of 2^23, is added to it. */
INLINE floats plus_two_to_23(ints values) { return (floats)(values | 0x4B000000); }

/* Zeros below 256, in the form that load_half_round and term_of_codes take. */
INLINE ints zeros_to_subtract(ints zeros, code_kind kind) {
    if (kind == BYTES) return (ints)plus_two_to_23(zeros);
#ifdef HAS_DOT
    zeros |= zeros << 8;
    return zeros | zeros << 16;
#else
    return (ints)(plus_two_to_23(zeros) - splat(0x1p23F));
#endif
}

/* Four columns of LANES rows, decoded as far as two registers hold them. */
typedef struct half_round {
    words parts[2];
} half_round;

INLINE half_round load_half_round(const uint8_t *round, int half, code_kind kind,
                                  const nibble_table *table, ints zeros) {
    const words line =
        load_words((const void *)(round + (kind == BYTES ? half * TMM_LINE_BYTES : 0)));
    half_round codes = {{line, line}};
    if (kind == BYTES) return codes;
#ifdef HAS_DOT
    if (kind == NIBBLES_LESS_ZERO) {
        subtract_from_nibbles(codes.parts, line, half, (words)zeros);
        return codes;
    }
#endif
    (void)zeros;
    look_up_nibbles(codes.parts, line, half, table);
    return codes;
}

INLINE floats byte_less_zero(words bytes, int index, ints zeros) {
    return plus_two_to_23((ints)bytes >> 8 * index & 0xFF) - (floats)zeros;
}

/* Every result is exact: a code less its zero has at most 8 significant bits, as bf16 has. */
INLINE term term_of_codes(half_round codes, int t, code_kind kind, ints zeros) {
#ifdef HAS_DOT
    if (kind != BYTES) return codes.parts[t];
    return (term)((ints)byte_less_zero(codes.parts[0], 2 * t, zeros) >> 16 |
                  (ints)byte_less_zero(codes.parts[0], 2 * t + 1, zeros));
#else
    if (kind == BYTES) return byte_less_zero(codes.parts[0], t, zeros);
    const ints pairs = (ints)codes.parts[t / 2];
    const floats values = (floats)(t % 2 ? pairs & 0xFFFF0000 : pairs << 16);
    if (kind == NIBBLES_LESS_ZERO) return values - (floats)zeros;
    return values;
#endif
}

/* Code 0 is 2^-127 and code 255 is NaN: both need the mantissa's first bit. */
INLINE floats widen_e8m0_lanes(ints codes) {
    return (floats)(codes << 23 | ((ints)(((codes + 1) & 0xFE) == 0) & 0x400000));
}

INLINE floats widen_e4m3_lanes(ints codes) {
    const ints magnitude = codes & 0x7F;
    const floats normal = (floats)((magnitude << 20) + ((127 - 7) << 23));
    /* A subnormal has no leading 1, and twice the scale that its exponent's bits say. */
    const floats correction =
        (floats)((ints)((codes & 0x78) == 0) & (ints)(normal - splat(0x1p-6F)));
    return (floats)((ints)(normal + correction) | (ints)(magnitude == E4M3_NAN) | codes >> 7 << 31);
}

/* The scales or offsets of LANES rows, from row `first` of a band on. */
INLINE floats load_scales(const uint8_t *scales, int first, tmm_dtype dtype) {
    if (dtype == TMM_BF16) return (floats)(load_16_bit_lanes(scales + 2 * first) << 16);
    if (dtype == TMM_F16) return load_f16_lanes(scales + 2 * first);
    if (dtype == TMM_F8_E8M0FNU) return widen_e8m0_lanes(load_8_bit_lanes(scales + first));
    if (dtype == TMM_F8_E4M3FN) return widen_e4m3_lanes(load_8_bit_lanes(scales + first));
    return load_floats_at((const float *)scales + first);
}

#endif
