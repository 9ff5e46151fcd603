/* The kernel for many rows of x: vectors run across sixteen of them, and weights are broadcast.
 *
 * A weight is used for sixteen rows at once, so it need not stay in the level 1 cache, and it is
 * decoded and widened once for all of x. Few lanes, or none, are left to add up at the end.
 *
 * `avx512` lacks it: there the row kernel widens a weight once for four rows, and is as fast.
 */
#ifndef TMM_CPU_KERNELS_OUTER_H
#define TMM_CPU_KERNELS_OUTER_H

#include "cpu/common/transpose.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/terms.h"

/* A group takes GROUP vectors. Each holds UNIT consecutive columns of each of its rows. */
#define ROWS_PER_VECTOR (TMM_OUTER_GROUP / GROUP)
#define UNIT (TERM_ELEMENTS / ROWS_PER_VECTOR)
#define ROUND 8 /* Columns in the unrolled loop. */

/* Interleaves one step of a whole group's rows. */
INLINE void interleave_step(x_element *to, const x_element *from) {
#if UNIT == 1
    for (int j = 0; j < TMM_STEP; j += 4) {
        UNROLLED for (int row = 0; row < TMM_OUTER_GROUP; row += 4) {
            transpose_4x4(to + j * TMM_OUTER_GROUP + row, TMM_OUTER_GROUP,
                          from + row * TMM_STEP + j, TMM_STEP);
        }
    }
#else
    for (int j = 0; j < TMM_STEP; j += UNIT) {
        UNROLLED for (int row = 0; row < TMM_OUTER_GROUP; row++) {
            memcpy(to + j * TMM_OUTER_GROUP + row * UNIT, from + row * TMM_STEP + j,
                   UNIT * sizeof *to);
        }
    }
#endif
}

static void prepare_outer(void *prepared, const tmm_x_piece *piece) {
    const tmm_x_piece x = *piece;
    _Alignas(TMM_CACHE_LINE) x_element terms[TMM_OUTER_GROUP * TMM_STEP];
    memset(terms + x.rows * TMM_STEP, 0,
           (size_t)(TMM_OUTER_GROUP - x.rows) * TMM_STEP * sizeof *terms);
    for (int64_t column = 0; column < x.steps * TMM_STEP; column += TMM_STEP) {
        for (int64_t row = 0; row < x.rows; row++) {
            step_to_terms(terms + row * TMM_STEP, x.values + row * x.pitch + column, x.dtype,
                          x.in_order);
        }
        interleave_step((x_element *)prepared + column * TMM_OUTER_GROUP, terms);
    }
}

typedef struct outer_tile {
    const uint16_t *values[TMM_TILE];
    tmm_dtype dtype; /* Of `values`. */
    int64_t first_column, columns;
    int64_t pitch; /* Between the totals of two weight rows. */
    tmm_fetcher fetcher;
#ifndef HAS_DOT
    int64_t widened; /* Columns. */
    float (*wide)[TMM_WIDE_PITCH];
#endif
} outer_tile;

#ifdef HAS_DOT
#define TERMS_OF(tile, r) (tile)->values[r]
INLINE void widen_until(outer_tile *tile, int64_t end) { (void)tile, (void)end; }
#else
#define TERMS_OF(tile, r) (tile)->wide[r]

/* The first group does this a step ahead of itself, where its multiplications hide the stores. */
INLINE void widen_until(outer_tile *tile, int64_t end) {
    for (; tile->widened < min64(end, tile->columns); tile->widened += TMM_STEP) {
        const int64_t j = tile->widened;
        ROLLED for (int r = 0; r < TMM_TILE; r++) {
            if (tile->dtype == TMM_BF16) {
                step_to_terms(tile->wide[r] + j, tile->values[r] + j, TMM_BF16, false);
            } else {
                step_to_terms(tile->wide[r] + j, tile->values[r] + j, TMM_F16, false);
            }
            const uintptr_t ahead = (uintptr_t)(tile->values[r] + j) + 4 * TMM_CACHE_LINE;
            prefetch(ahead), prefetch(ahead + TMM_CACHE_LINE);
        }
    }
}
#endif

/* Adds the products of columns [first, end), times `scales`, for `vectors` vectors of a group. */
INLINE void multiply_vectors(int vectors, float *totals, const x_element *x, outer_tile *tile,
                             int64_t first, int64_t end, const float *scales) {
    floats sums[TMM_TILE][GROUP];
    UNROLLED for (int s = 0; s < TMM_TILE * GROUP; s++) sums[s / GROUP][s % GROUP] = splat(0.0F);
    const x_element *rows[TMM_TILE];
    UNROLLED for (int r = 0; r < TMM_TILE; r++) rows[r] = TERMS_OF(tile, r);
    for (int64_t step = first; step < end; step += TMM_STEP) {
        fetch_ahead(&tile->fetcher);
        widen_until(tile, step + 2 * TMM_STEP);
        ROLLED for (int64_t column = step; column < step + TMM_STEP; column += ROUND) {
            UNROLLED for (int j = 0; j < ROUND; j += UNIT) {
                BARRIER();
                term inputs[GROUP];
                UNROLLED for (int v = 0; v < vectors; v++) {
                    inputs[v] = load_term(x + (column + j) * TMM_OUTER_GROUP + v * TERM_ELEMENTS);
                }
                UNROLLED for (int r = 0; r < TMM_TILE; r++) {
                    const term weights = broadcast_unit(rows[r] + column + j);
                    UNROLLED for (int v = 0; v < vectors; v++) {
                        sums[r][v] = accumulate_in_place(sums[r][v], inputs[v], weights);
                    }
                }
            }
        }
    }
    const bool is_first = tile->first_column + first == 0;
    UNROLLED for (int r = 0; r < TMM_TILE; r++) {
        add_units(sums[r]);
        UNROLLED for (int v = 0; v < TMM_OUTER_GROUP / LANES; v++) {
            float *const to = totals + r * tile->pitch + v * LANES;
            const floats before = is_first ? splat(0.0F) : load_floats_at(to);
            store_floats_at(to, multiply_add(before, sums[r][v], splat(scales[r])));
        }
    }
}

/* Leaves 16-bit values in the tile's stage. */
INLINE void decode_tile(tmm_row_tile *tile, tmm_encoding encoding) {
    const uint8_t *rows[TMM_TILE];
    memcpy(rows, tile->rows, sizeof rows);
    const int64_t columns = tile->steps * TMM_STEP;
    for (int64_t column = 0; column < columns; column += TMM_STEP) {
        stage_step(tile, rows, column, encoding);
    }
    if (encoding == TMM_AS_PATTERNS) patch_step(tile, columns - TMM_STEP);
}

static void multiply_outer(float *sums, int64_t pitch, const void *x, int64_t m, tmm_dtype dtype,
                           tmm_row_tile *source) {
    const bool is_e4m3 = source->encoding == TMM_AS_E4M3;
    const bool has_patterns = source->encoding == TMM_AS_PATTERNS;
    if (is_e4m3) decode_tile(source, TMM_AS_E4M3);
    if (has_patterns) decode_tile(source, TMM_AS_PATTERNS);

    outer_tile tile;
    for (int r = 0; r < TMM_TILE; r++) {
        tile.values[r] =
            is_e4m3 || has_patterns ? source->stage[r] : (const uint16_t *)source->rows[r];
    }
    tile.dtype = is_e4m3 ? E4M3_DECODES_TO : dtype;
    tile.first_column = source->first_column;
    tile.columns = source->steps * TMM_STEP;
    tile.pitch = pitch;
    tile.fetcher = source->fetcher;
#ifndef HAS_DOT
    _Static_assert(CHUNK < TMM_WIDE_PITCH, "a widened chunk must fit");
    tile.widened = 0;
    tile.wide = source->wide;
#endif

    const int64_t block = source->scales[0] ? TMM_SCALE_BLOCK : tile.columns;
    for (int64_t row = 0; row < m; row += TMM_OUTER_GROUP) {
        const int64_t vectors = ceil_div(min64(TMM_OUTER_GROUP, m - row), ROWS_PER_VECTOR);
        float *const totals = sums + row / TMM_OUTER_GROUP * TMM_TILE * pitch;
        for (int64_t first = 0; first < tile.columns; first += block) {
            float scales[TMM_TILE];
            for (int r = 0; r < TMM_TILE; r++) {
                scales[r] = source->scales[0]
                                ? source->scales[r][(tile.first_column + first) / TMM_SCALE_BLOCK]
                                : 1.0F;
            }
            WITH_CONSTANT_ROWS(vectors, multiply_vectors, totals,
                               (const x_element *)x + row * tile.columns, &tile, first,
                               min64(first + block, tile.columns), scales);
        }
    }
}

#endif
