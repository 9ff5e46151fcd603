/* What the kernels for bands share: finding a tile's codes, scales and sums, and x. */
#ifndef TMM_CPU_KERNELS_BAND_PASS_H
#define TMM_CPU_KERNELS_BAND_PASS_H

#include "cpu/kernels/band_decode.h"

#define BAND_TILE (BAND_VECTORS * LANES)
#define FETCH_DISTANCE 768

/* Columns [first, end) of one group, whose header and whose lines lie at these offsets. */
typedef struct span {
    int64_t first, end;
    int64_t header, lines;
} span;

typedef struct band_pass {
    tmm_band_tile tile; /* A copy, which the compiler knows that no store changes. */
    nibble_table table;
    ints zeros[BAND_VECTORS]; /* Of the present group, from zeros_to_subtract. */
} band_pass;

INLINE const uint8_t *band_of(const band_pass *state, int v) {
    return state->tile.bands[v * LANES / TMM_BAND_ROWS];
}

INLINE int first_row_of(int v) { return v * LANES % TMM_BAND_ROWS; }

INLINE float *totals_of(const band_pass *state, int64_t row, int v) {
    const tmm_band_tile *const tile = &state->tile;
    return tile->sums + row * tile->row_pitch + v * LANES / TMM_BAND_ROWS * tile->band_pitch +
           first_row_of(v);
}

INLINE void fetch_bands(const band_pass *state, int64_t offset, int64_t bytes) {
    UNROLLED for (int b = 0; b < BAND_TILE / TMM_BAND_ROWS; b++) {
        for (int64_t j = 0; j < bytes; j += TMM_CACHE_LINE) {
            prefetch((uintptr_t)(state->tile.bands[b] + offset + j) + FETCH_DISTANCE);
        }
    }
}

INLINE void load_scale_vectors(floats *scales, const band_pass *state, int64_t offset) {
    UNROLLED for (int v = 0; v < BAND_VECTORS; v++) {
        scales[v] = load_scales(band_of(state, v) + offset, first_row_of(v),
                                state->tile.encoding.scale_dtype);
    }
}

INLINE const uint8_t *lines_of(const band_pass *state, int64_t offset, int v) {
    return band_of(state, v) + offset + 4 * first_row_of(v);
}

INLINE ints given_zeros(const band_pass *state, int64_t header, int v) {
    return load_8_bit_lanes(band_of(state, v) + header + state->tile.encoding.scales_bytes +
                            first_row_of(v));
}

INLINE half_round codes_of(const band_pass *state, int64_t offset, int half, int v,
                           code_kind kind) {
    return load_half_round(lines_of(state, offset, v), half, kind, &state->table, state->zeros[v]);
}

/* Prepared x is [step][m][TMM_STEP]. */
INLINE const x_element *x_at(const band_pass *state, int64_t row, int64_t column) {
    const int64_t in_step = column & (TMM_STEP - 1);
    return (const x_element *)state->tile.x + (column - in_step) * state->tile.m + row * TMM_STEP +
           in_step;
}

INLINE void add_scaled(int rows, const band_pass *state, int64_t row, const floats *sums,
                       const floats *scales) {
    UNROLLED for (int s = 0; s < rows * BAND_VECTORS; s++) {
        float *const totals = totals_of(state, row + s / BAND_VECTORS, s % BAND_VECTORS);
        store_floats_at(totals,
                        multiply_add(load_floats_at(totals), sums[s], scales[s % BAND_VECTORS]));
    }
}

INLINE void scale_span(int rows, const band_pass *state, span at, int64_t row, const floats *sums) {
    floats scales[BAND_VECTORS];
    load_scale_vectors(scales, state, at.header);
    add_scaled(rows, state, row, sums, scales);
}

/* Adds a span's products with rows of x from `row` on, decoding in registers. The decoded terms
 * also go to `stage` if there is one, as [term][vector].
 *
 * The vectors take turns: one's products in a row would wait for each other, and fill the queue. */
INLINE void decode_and_multiply(int rows, floats *sums, const band_pass *state, span at,
                                int64_t row, code_kind kind, term *stage) {
    ROLLED for (int64_t column = at.first; column < at.end; column += TMM_ROUND) {
        const x_element *const x = x_at(state, row, column);
        fetch_bands(state, at.lines, round_bytes(kind));
        UNROLLED for (int half = 0; half < 2; half++) {
            if (LANES < 16) BARRIER();
            half_round codes[BAND_VECTORS];
            UNROLLED for (int v = 0; v < BAND_VECTORS; v++) {
                codes[v] = codes_of(state, at.lines, half, v, kind);
            }
            UNROLLED for (int t = 0; t < HALF_ROUND_TERMS; t++) {
                const int j = (half * HALF_ROUND_TERMS + t) * COLUMNS_PER_TERM;
                term inputs[GROUP];
                UNROLLED for (int i = 0; i < rows; i++) inputs[i] =
                    broadcast_term(x + i * TMM_STEP + j);
                UNROLLED for (int v = 0; v < BAND_VECTORS; v++) {
                    const term weights = term_of_codes(codes[v], t, kind, state->zeros[v]);
                    if (stage) *stage++ = weights;
                    UNROLLED for (int i = 0; i < rows; i++) {
                        floats *const sum = &sums[i * BAND_VECTORS + v];
                        *sum = accumulate_in_place(*sum, weights, inputs[i]);
                    }
                }
            }
        }
        at.lines += round_bytes(kind);
    }
}

#endif
