/* The kernel for weights with scale groups: each lane is one weight row, and x is broadcast.
 *
 * Codes are multiplied as the small exact numbers that they stand for, and the scale multiplies the
 * fp32 sum of a span of columns. With a row in each lane that is one instruction for a whole vector
 * of rows, and no lanes are left to add up, so groups of 16 cost little more than groups of 128.
 *
 * Few rows of x have the codes decoded in registers. For more, a span is decoded once into the
 * level 1 cache. Both ways add the same terms in the same order.
 */
#ifndef TMM_CPU_KERNELS_BANDS_H
#define TMM_CPU_KERNELS_BANDS_H

#include "cpu/kernels/band_decode.h"

#define BAND_TILE (BAND_VECTORS * LANES)
#define SPAN ((int64_t)(TMM_BAND_STAGE_BYTES / BAND_TILE / sizeof(x_element)))
/* Widened weights and x take more registers than pairs of bf16 do. */
#define UNSTAGED_ROWS (GROUP / TERMS_PER_VECTOR)
#ifndef BAND_FETCH_DISTANCE
#define BAND_FETCH_DISTANCE 1024
#endif

/* Columns [first, end) of one group, whose header and whose lines lie at these offsets. */
typedef struct span {
    int64_t first, end;
    int64_t header, lines;
} span;

typedef struct band_pass {
    tmm_band_tile tile; /* A copy, which the compiler knows that no store changes. */
    nibble_table table;
    ints zeros[BAND_VECTORS];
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
            prefetch((uintptr_t)(state->tile.bands[b] + offset + j) + BAND_FETCH_DISTANCE);
        }
    }
}

INLINE void load_scale_vectors(floats *scales, const band_pass *state, int64_t offset) {
    UNROLLED for (int v = 0; v < BAND_VECTORS; v++) {
        scales[v] = load_scales(band_of(state, v) + offset, first_row_of(v),
                                state->tile.encoding.scale_dtype);
    }
}

INLINE void decode_vector(term *terms, const band_pass *state, int64_t offset, int half, int v,
                          code_kind kind) {
    decode_half_round(terms, band_of(state, v) + offset + 4 * first_row_of(v), half, kind,
                      &state->table, state->zeros[v]);
}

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

INLINE void multiply_unstaged(int rows, const band_pass *state, span at, code_kind kind) {
    floats sums[GROUP * BAND_VECTORS];
    UNROLLED for (int s = 0; s < rows * BAND_VECTORS; s++) sums[s] = splat(0.0F);
    ROLLED for (int64_t column = at.first; column < at.end; column += TMM_ROUND) {
        const x_element *const x = x_at(state, 0, column);
        fetch_bands(state, at.lines, round_bytes(kind));
        UNROLLED for (int piece = 0; piece < 2 * BAND_VECTORS; piece++) {
            const int half = piece / BAND_VECTORS;
            const int v = piece % BAND_VECTORS;
            if (LANES < 16) BARRIER();
            term weights[HALF_ROUND_TERMS];
            decode_vector(weights, state, at.lines, half, v, kind);
            UNROLLED for (int t = 0; t < HALF_ROUND_TERMS; t++) {
                const int j = (half * HALF_ROUND_TERMS + t) * COLUMNS_PER_TERM;
                UNROLLED for (int i = 0; i < rows; i++) {
                    floats *const sum = &sums[i * BAND_VECTORS + v];
                    *sum = accumulate(*sum, weights[t], broadcast_term(x + i * TMM_STEP + j));
                }
            }
        }
        at.lines += round_bytes(kind);
    }
    floats scales[BAND_VECTORS];
    load_scale_vectors(scales, state, at.header);
    add_scaled(rows, state, 0, sums, scales);
}

/* The stage is [term][vector]. */
INLINE void stage_span(const band_pass *state, span at, code_kind kind) {
    term *stage = state->tile.stage;
    ROLLED for (int64_t column = at.first; column < at.end; column += TMM_ROUND) {
        UNROLLED for (int piece = 0; piece < 2 * BAND_VECTORS; piece++) {
            const int half = piece % 2;
            const int v = piece / 2;
            term weights[HALF_ROUND_TERMS];
            decode_vector(weights, state, at.lines, half, v, kind);
            UNROLLED for (int t = 0; t < HALF_ROUND_TERMS; t++) {
                stage[(half * HALF_ROUND_TERMS + t) * BAND_VECTORS + v] = weights[t];
            }
        }
        at.lines += round_bytes(kind);
        stage += 2 * HALF_ROUND_TERMS * BAND_VECTORS;
    }
}

/* The first rows of x also fetch ahead, so that memory is busy while they multiply. */
INLINE void multiply_staged(int rows, const band_pass *state, span at, int64_t row,
                            const floats *scales, int64_t bytes_per_round) {
    floats sums[GROUP * BAND_VECTORS];
    UNROLLED for (int s = 0; s < rows * BAND_VECTORS; s++) sums[s] = splat(0.0F);
    const term *stage = state->tile.stage;
    ROLLED for (int64_t column = at.first; column < at.end; column += TMM_ROUND) {
        const x_element *const x = x_at(state, row, column);
        if (row == 0) fetch_bands(state, at.lines, bytes_per_round);
        UNROLLED for (int j = 0; j < TMM_ROUND; j += COLUMNS_PER_TERM) {
            BARRIER();
            UNROLLED for (int s = 0; s < rows * BAND_VECTORS; s++) {
                sums[s] = accumulate(sums[s], stage[s % BAND_VECTORS],
                                     broadcast_term(x + s / BAND_VECTORS * TMM_STEP + j));
            }
            stage += BAND_VECTORS;
        }
        at.lines += bytes_per_round;
    }
    add_scaled(rows, state, row, sums, scales);
}

/* Adds each row's offset times the sum of x over the span. */
INLINE void add_offsets(const band_pass *state, span at) {
    const tmm_band_tile *const tile = &state->tile;
    floats offsets[BAND_VECTORS];
    load_scale_vectors(offsets, state, at.header + tile->encoding.scales_bytes);
    ROLLED for (int64_t row = 0; row < tile->m; row++) {
        float sum = 0.0F;
        ROLLED for (int64_t column = at.first; column < at.end; column += TMM_SUMMED_COLUMNS) {
            sum += tile->x_sums[column / TMM_SUMMED_COLUMNS * tile->m + row];
        }
        floats sums[BAND_VECTORS];
        UNROLLED for (int v = 0; v < BAND_VECTORS; v++) sums[v] = splat(sum);
        add_scaled(1, state, row, sums, offsets);
    }
}

INLINE void load_zeros(band_pass *state, int64_t header, code_kind kind) {
    const tmm_band_encoding *const encoding = &state->tile.encoding;
    UNROLLED for (int v = 0; v < BAND_VECTORS; v++) {
        const uint8_t *const given = band_of(state, v) + header + encoding->scales_bytes;
        const ints zeros = encoding->zero == TMM_ZERO_INTEGER
                               ? load_8_bit_lanes(given + first_row_of(v))
                               : (ints){0} + (uint32_t)encoding->fixed_zero;
        state->zeros[v] = zeros_to_subtract(zeros, kind);
    }
}

/* `rows` is all of x's, or 0 to use the stage. */
INLINE void multiply_spans(int rows, const tmm_band_tile *tile, code_kind kind) {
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
        if (rows > 0) {
            multiply_unstaged(rows, &state, at, kind);
        } else {
            stage_span(&state, at, kind);
            floats scales[BAND_VECTORS];
            load_scale_vectors(scales, &state, at.header);
            for (int64_t row = 0; row < state.tile.m; row += GROUP) {
                WITH_CONSTANT_ROWS(min64(GROUP, state.tile.m - row), multiply_staged, &state, at,
                                   row, scales, round_bytes(kind));
            }
        }
        at.lines += (int64_t)((uint64_t)(at.end - at.first) / TMM_ROUND) * round_bytes(kind);
    }
}

INLINE void multiply_codes(const tmm_band_tile *tile, code_kind kind) {
    UNROLLED for (int rows = 1; rows <= UNSTAGED_ROWS; rows++) {
        if (tile->m == rows) multiply_spans(rows, tile, kind);
    }
    if (tile->m > UNSTAGED_ROWS) multiply_spans(0, tile, kind);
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

#endif
