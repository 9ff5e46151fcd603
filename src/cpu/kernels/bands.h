/* The kernel for weights with scale groups: each lane is one weight row, and x is broadcast.
 *
 * Codes are multiplied as the small exact numbers that they stand for, and the scale multiplies the
 * fp32 sum of a span of columns. With a row in each lane that is one instruction for a whole vector
 * of rows, and no lanes are left to add up, so groups of 16 cost little more than groups of 128.
 *
 * The first few rows of x have the codes decoded in registers. If more follow, the decoded span is
 * also left in a stage in the level 1 cache. Both ways add the same terms in the same order.
 */
#ifndef TMM_CPU_KERNELS_BANDS_H
#define TMM_CPU_KERNELS_BANDS_H

#include "cpu/kernels/band_pass.h"
#ifdef DIGIT_VECTORS
#include "cpu/kernels/digits.h"
#endif

#define SPAN ((int64_t)(TMM_BAND_STAGE_BYTES / BAND_TILE / sizeof(x_element)))
/* Rows of x whose sums leave room to decode: widened terms take more registers than pairs do. */
#define DECODING_ROWS (GROUP / TERMS_PER_VECTOR)
/* And rows whose sums fit without that. */
#define STAGED_ROWS (GROUP < 4 ? 3 : 4)

/* How a span meets x: all of that many rows at once, or else in one of these ways. */
enum { BY_STAGE = 0, BY_DIGITS = -1 };

INLINE void multiply_decoding(int rows, const band_pass *state, span at, code_kind kind,
                              term *stage) {
    floats sums[GROUP * BAND_VECTORS];
    UNROLLED for (int s = 0; s < rows * BAND_VECTORS; s++) sums[s] = splat(0.0F);
    decode_and_multiply(rows, sums, state, at, 0, kind, stage);
    scale_span(rows, state, at, 0, sums);
}

INLINE void multiply_staged(int rows, const band_pass *state, span at, int64_t row,
                            const floats *scales) {
    floats sums[STAGED_ROWS * BAND_VECTORS];
    UNROLLED for (int s = 0; s < rows * BAND_VECTORS; s++) sums[s] = splat(0.0F);
    const term *stage = state->tile.stage;
    ROLLED for (int64_t column = at.first; column < at.end; column += TMM_ROUND) {
        const x_element *const x = x_at(state, row, column);
        UNROLLED for (int j = 0; j < TMM_ROUND; j += COLUMNS_PER_TERM) {
            BARRIER();
            term inputs[STAGED_ROWS];
            UNROLLED for (int i = 0; i < rows; i++) inputs[i] =
                broadcast_term(x + i * TMM_STEP + j);
            UNROLLED for (int v = 0; v < BAND_VECTORS; v++) {
                term weights = *stage++;
                KEEP_IN_REGISTER(weights);
                UNROLLED for (int i = 0; i < rows; i++) {
                    floats *const sum = &sums[i * BAND_VECTORS + v];
                    *sum = accumulate_in_place(*sum, weights, inputs[i]);
                }
            }
        }
    }
    add_scaled(rows, state, row, sums, scales);
}

/* The first rows of x decode the span, where their multiplications hide the stores. */
INLINE void multiply_span_by_stage(const band_pass *state, span at, code_kind kind) {
    if (!state->tile.stage) __builtin_unreachable();
    multiply_decoding(DECODING_ROWS, state, at, kind, state->tile.stage);
    floats scales[BAND_VECTORS];
    load_scale_vectors(scales, state, at.header);
    for (int64_t row = DECODING_ROWS; row < state->tile.m; row += STAGED_ROWS) {
        UNROLLED for (int rows = STAGED_ROWS; rows > 0; rows--) {
            if (rows == min64(STAGED_ROWS, state->tile.m - row))
                multiply_staged(rows, state, at, row, scales);
        }
    }
}

/* Adds each row's offset times the sum of x over the span. */
INLINE void add_offsets(const band_pass *state, span at) {
    const tmm_band_tile *const tile = &state->tile;
    floats offsets[BAND_VECTORS];
    load_scale_vectors(offsets, state, at.header + tile->encoding.scales_bytes);
    ROLLED for (int64_t row = 0; row < tile->m; row++) {
        float sum = 0.0F;
        ROLLED for (int64_t column = at.first; column < at.end; column += TMM_RUN) {
            sum += tile->x_sums[column / TMM_RUN * tile->m + row];
        }
        floats sums[BAND_VECTORS];
        UNROLLED for (int v = 0; v < BAND_VECTORS; v++) sums[v] = splat(sum);
        add_scaled(1, state, row, sums, offsets);
    }
}

INLINE void load_zeros(band_pass *state, int64_t header, code_kind kind) {
    const tmm_band_encoding *const encoding = &state->tile.encoding;
    UNROLLED for (int v = 0; v < BAND_VECTORS; v++) {
        const ints zeros = encoding->zero == TMM_ZERO_INTEGER
                               ? given_zeros(state, header, v)
                               : (ints){0} + (uint32_t)encoding->fixed_zero;
        state->zeros[v] = zeros_to_subtract(zeros, kind);
    }
}

INLINE void multiply_spans(int way, const tmm_band_tile *tile, code_kind kind) {
    band_pass state = {.tile = *tile};
    const tmm_band_encoding *const encoding = &state.tile.encoding;
    if (kind != BYTES) state.table = make_nibble_table(encoding->values);
    span at = {0};
    for (int64_t group_end = 0; at.end < encoding->columns;) {
        at.first = at.end;
        if (at.first == group_end) {
            group_end = min64(group_end + encoding->group_size, encoding->columns);
            at.header = at.lines;
            at.lines += encoding->header_bytes;
            fetch_bands(&state, at.header, 1);
            if (kind != NIBBLES) load_zeros(&state, at.header, kind);
        }
        at.end = min64(at.first + SPAN, group_end);
        if (encoding->zero == TMM_ZERO_OFFSET) add_offsets(&state, at);
        if (way > 0) multiply_decoding(way, &state, at, kind, NULL);
        if (way == BY_STAGE) multiply_span_by_stage(&state, at, kind);
#ifdef DIGIT_VECTORS
        for (int64_t row = 0; way == BY_DIGITS && row < state.tile.m; row++) {
            multiply_span_by_digits(&state, at, row, kind);
        }
#endif
        at.lines += (int64_t)((uint64_t)(at.end - at.first) / TMM_ROUND) * round_bytes(kind);
    }
}

INLINE void multiply_codes(const tmm_band_tile *tile, code_kind kind) {
    UNROLLED for (int rows = 1; rows <= DECODING_ROWS; rows++) {
        if (tile->m == rows) multiply_spans(rows, tile, kind);
    }
    if (tile->m > DECODING_ROWS) multiply_spans(BY_STAGE, tile, kind);
}

static void multiply_bands(const tmm_band_tile *tile) {
    if (tile->encoding.code_bits == 8) {
        multiply_codes(tile, BYTES);
    } else if (tile->encoding.zero == TMM_ZERO_INTEGER) {
        multiply_codes(tile, NIBBLES_LESS_ZERO);
    } else {
        multiply_codes(tile, NIBBLES);
    }
}

#ifdef DIGIT_VECTORS
static void multiply_digits(const tmm_band_tile *tile) {
    if (tile->encoding.zero == TMM_ZERO_INTEGER) {
        multiply_spans(BY_DIGITS, tile, NIBBLES_LESS_ZERO);
    } else {
        multiply_spans(BY_DIGITS, tile, NIBBLES);
    }
}
#endif

#endif
