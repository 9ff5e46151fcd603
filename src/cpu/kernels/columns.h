/* The kernel for weights stored as [k, n]: vectors run along n, and x is broadcast. */
#ifndef TMM_CPU_KERNELS_COLUMNS_H
#define TMM_CPU_KERNELS_COLUMNS_H

#include "cpu/kernels/terms.h"

#define STRIP (TMM_TILE * LANES)

/* The weights of LANES columns. Those of bf16 come out of order: see tmm_collect_columns. */
INLINE term column_term(const uint16_t *weights, int64_t stride, int vector, tmm_dtype dtype) {
    const uint16_t *const first = weights + vector / 2 * WORDS;
#ifdef HAS_DOT
    (void)dtype;
    return interleave(load_words(first), load_words(first + stride), vector % 2);
#else
    (void)stride;
    return term_at(first, vector % 2, dtype);
#endif
}

/* Fetches the next tile's rows that match this term's, and copies the term's to `copy` if given. */
INLINE void pass_on(const tmm_column_tile *tile, int64_t k, uint16_t *copy) {
    UNROLLED for (int i = 0; i < COLUMNS_PER_TERM; i++) {
        UNROLLED for (int byte = 0; byte < 2 * STRIP; byte += TMM_CACHE_LINE) {
            prefetch_far(tile->next + (uintptr_t)((k + i) * tile->next_row_bytes + byte));
        }
        if (!copy) continue;
        UNROLLED for (int j = 0; j < STRIP; j += WORDS) {
            store_words(copy + (k + i) * STRIP + j,
                        load_words(tile->weights + (k + i) * tile->stride + j));
        }
    }
}

INLINE void multiply_strip(int rows, float *totals, const x_element *x, tmm_column_tile tile,
                           bool is_first, uint16_t *copy, tmm_dtype dtype) {
    floats sums[GROUP * TMM_TILE];
    UNROLLED for (int s = 0; s < rows * TMM_TILE; s++) sums[s] = load_floats_at(totals + s * LANES);
    for (int64_t k = 0; k < tile.depth; k += COLUMNS_PER_TERM) {
        if (is_first) pass_on(&tile, k, copy);
        term inputs[GROUP];
        UNROLLED for (int i = 0; i < rows; i++) inputs[i] = broadcast_term(x + i * TMM_STEP + k);
        UNROLLED for (int v = 0; v < TMM_TILE; v++) {
            if (rows > 1 && v % 2) BARRIER();
            const term weights = column_term(tile.weights + k * tile.stride, tile.stride, v, dtype);
            UNROLLED for (int i = 0; i < rows; i++) {
                sums[i * TMM_TILE + v] = accumulate(sums[i * TMM_TILE + v], inputs[i], weights);
            }
        }
    }
    UNROLLED for (int s = 0; s < rows * TMM_TILE; s++) store_floats_at(totals + s * LANES, sums[s]);
}

/* Rows that lie a power of two apart would evict each other, so later groups read a copy. */
INLINE void multiply_strips(float *sums, const x_element *x, int64_t m, const tmm_column_tile *tile,
                            tmm_dtype dtype) {
    if (m <= GROUP) {
        WITH_CONSTANT_ROWS(m, multiply_strip, sums, x, *tile, true, NULL, dtype);
        return;
    }
    uint16_t *const copy = tile->copy;
    multiply_strip(GROUP, sums, x, *tile, true, copy, dtype);
    const tmm_column_tile copied = {.weights = copy, .stride = STRIP, .depth = tile->depth};
    for (int64_t row = GROUP; row < m; row += GROUP) {
        WITH_CONSTANT_ROWS(min64(GROUP, m - row), multiply_strip, sums + row * STRIP,
                           x + row * TMM_STEP, copied, false, NULL, dtype);
    }
}

static void multiply_columns(float *sums, const void *x, int64_t m, tmm_dtype dtype,
                             const tmm_column_tile *tile) {
    if (IS_BF16(dtype)) {
        multiply_strips(sums, x, m, tile, TMM_BF16);
    } else {
        multiply_strips(sums, x, m, tile, TMM_F16);
    }
}

#endif
