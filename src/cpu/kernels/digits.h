/* Multiplies int4 codes by a row of x in integers, which takes fewer instructions than making a
 * float of each code. Nothing of x is rounded for it.
 *
 * 32 neighbouring values of x are usually whole multiples of one power of two, and small enough in
 * that unit to be written with two or three signed bytes as digits. Each digit is multiplied by the
 * codes with byte instructions, and the sum is exact. Other runs of x are multiplied as floats.
 */
#ifndef TMM_CPU_KERNELS_DIGITS_H
#define TMM_CPU_KERNELS_DIGITS_H

#include "cpu/kernels/band_pass.h"

/* 32 numbers of this many bits, times codes less zeros of up to 16, have a sum that fits int32. */
#define DIGITS_BITS 22
/* Two digits hold 7 bits fewer, up to 127 * 256 + 127. */
#define TWO_DIGITS_SHIFT 7
#define TWO_DIGITS_MAX 32639

static void split_into_digits(tmm_digits *run, const uint16_t *bits, tmm_dtype dtype) {
    float values[TMM_RUN];
    widen_all(values, bits, TMM_RUN, dtype);
    uint32_t largest = 0;
    ROLLED for (int j = 0; j < TMM_RUN; j++) {
        const uint32_t magnitude = bits_of_float(values[j]) & 0x7FFFFFFF;
        largest = magnitude > largest ? magnitude : largest;
    }
    run->count = 0;
    if (largest >= bits_of_float(INFINITY)) return;
    /* The unit must be a normal number. */
    const uint32_t exponent =
        (largest >> 23 > DIGITS_BITS ? largest >> 23 : DIGITS_BITS) - (DIGITS_BITS - 1);
    const float unit = float_from_bits(exponent << 23);
    const float inverse = float_from_bits((254 - exponent) << 23);
    int32_t wholes[TMM_RUN];
    int32_t any_bits = 0;
    int32_t sum = 0;
    int32_t is_inexact = 0;
    ROLLED for (int j = 0; j < TMM_RUN; j++) {
        wholes[j] = (int32_t)(values[j] * inverse);
        is_inexact |= (float)wholes[j] * unit != values[j];
        any_bits |= wholes[j], sum += wholes[j];
    }
    if (is_inexact) return;
    const bool fits_two = any_bits % (1 << TWO_DIGITS_SHIFT) == 0 &&
                          float_from_bits(largest) * inverse <= TWO_DIGITS_MAX << TWO_DIGITS_SHIFT;
    const int shift = fits_two ? TWO_DIGITS_SHIFT : 0;
    run->count = fits_two ? 2 : 3;
    run->unit = unit * (float)(1 << shift);
    run->sum = sum >> shift;
    /* With 128 added to each, the digits are the bytes of an unsigned number. */
    ROLLED for (int j = 0; j < TMM_RUN; j++) {
        const uint32_t digits = (uint32_t)((wholes[j] >> shift) + 0x808080) ^ 0x808080;
        UNROLLED for (int d = 0; d < 3; d++) {
            ((uint8_t *)run->digits[d])[j] = (uint8_t)(digits >> 8 * d);
        }
    }
    UNROLLED for (int d = 0; d < 3; d++) {
        ROLLED for (int j = 0; j < TMM_RUN / 4; j++) {
            run->digits[d][j] = swap_middle_bytes(run->digits[d][j]);
        }
    }
}

/* Adds a run's products to `sums`. The int32 totals may wrap on the way, but end in range. */
INLINE void multiply_run(int count, floats *sums, const band_pass *state, span at,
                         const tmm_digits *run, code_kind kind) {
    const tmm_band_encoding *const encoding = &state->tile.encoding;
    const uint32_t fixed_zero = encoding->zero == TMM_ZERO_FIXED ? 8 : 0;
    fetch_bands(state, at.lines, TMM_RUN / TMM_ROUND * TMM_LINE_BYTES);
    UNROLLED for (int first = 0; first < BAND_VECTORS; first += DIGIT_VECTORS) {
        words products[DIGIT_VECTORS][3];
        UNROLLED for (int p = 0; p < DIGIT_VECTORS * 3; p++) products[p / 3][p % 3] = (words){0};
        UNROLLED for (int round = 0; round < TMM_RUN / TMM_ROUND; round++) {
            BARRIER();
            ints lines[DIGIT_VECTORS];
            UNROLLED for (int v = 0; v < DIGIT_VECTORS; v++) {
                lines[v] =
                    (ints)load_words(lines_of(state, at.lines + round * TMM_LINE_BYTES, first + v));
                KEEP_IN_REGISTER(lines[v]);
            }
            UNROLLED for (int piece = 0; piece < 2 * DIGIT_VECTORS; piece++) {
                const int half = piece / DIGIT_VECTORS;
                const int v = piece % DIGIT_VECTORS;
                const words codes = (words)(lines[v] >> 4 * half & 0x0F0F0F0F);
                UNROLLED for (int d = 0; d < count; d++) {
                    const words digits = (words)((ints){0} + run->digits[d][2 * round + half]);
                    products[v][d] = add_byte_products(products[v][d], codes, digits);
                }
            }
        }
        UNROLLED for (int v = 0; v < DIGIT_VECTORS; v++) {
            ints total = (ints){0} - fixed_zero * (uint32_t)run->sum;
            if (kind == NIBBLES_LESS_ZERO)
                total = -given_zeros(state, at.header, first + v) * (uint32_t)run->sum;
            UNROLLED for (int d = 0; d < count; d++) {
                total += total_byte_products(products[v][d]) << 8 * d;
            }
            sums[first + v] =
                multiply_add(sums[first + v], to_floats((words)total), splat(run->unit));
        }
    }
}

INLINE void multiply_span_by_digits(const band_pass *state, span at, int64_t row, code_kind kind) {
    floats sums[BAND_VECTORS];
    UNROLLED for (int v = 0; v < BAND_VECTORS; v++) sums[v] = splat(0.0F);
    const tmm_digits *run = state->tile.digits + (uint64_t)at.first / TMM_RUN * state->tile.m + row;
    ROLLED for (span part = at; part.first < at.end; part.first += TMM_RUN, run += state->tile.m) {
        part.end = min64(part.first + TMM_RUN, at.end);
        if (run->count == 0 || part.end - part.first < TMM_RUN) {
            decode_and_multiply(1, sums, state, part, row, kind, NULL);
        } else if (run->count == 2) {
            multiply_run(2, sums, state, part, run, kind);
        } else {
            multiply_run(3, sums, state, part, run, kind);
        }
        part.lines += TMM_RUN / TMM_ROUND * TMM_LINE_BYTES;
    }
    scale_span(1, state, at, row, sums);
}

#endif
