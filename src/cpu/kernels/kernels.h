/* What an instruction set provides. Kernels own no memory or threads, and see no edges.
 *
 * A kernel keeps the sums of a group of rows of x and a tile of weights in registers. Every sum
 * goes through the same operations wherever it lies, which makes each kernel batch-invariant.
 */
#ifndef TMM_CPU_KERNELS_H
#define TMM_CPU_KERNELS_H

#include "cpu/formats/layout.h"

#define TMM_TILE 6
#define TMM_CACHE_LINE 64
#define TMM_MAX_LANES 16
#define TMM_MAX_CHUNK 2048
#define TMM_MAX_DEPTH TMM_STEP
#define TMM_OUTER_GROUP 16

/* Fetches the next tile's rows at an even pace, while several groups pass over this tile.
 * Credit is counted in 1/TMM_LINE_COST of a cache line of each row. */
#define TMM_LINE_COST 4096
typedef struct tmm_fetcher {
    uintptr_t next;
    int64_t row_bytes;
    int64_t credit, credit_per_step;
} tmm_fetcher;

/* The extra line keeps the staged rows in different cache sets. */
#define TMM_STAGE_PITCH (TMM_MAX_CHUNK + 32)

/* The exceptions of a lossless row that are still to come. */
typedef struct tmm_exceptions {
    const uint32_t *next, *end;
} tmm_exceptions;

/* Up to `chunk` columns of TMM_TILE weight rows. */
typedef struct tmm_row_tile {
    tmm_format format;
    const uint8_t *rows[TMM_TILE];
    int64_t first_column, steps;
    tmm_fetcher fetcher;
    const float *scales[TMM_TILE]; /* One for each TMM_SCALE_BLOCK columns; NULL for none. */
    _Alignas(16) uint64_t tables[TMM_TILE][2]; /* Lossless: the high byte of each code. */
    tmm_exceptions exceptions[TMM_TILE];       /* The kernel advances them. */
    _Alignas(TMM_CACHE_LINE) uint16_t stage[TMM_TILE][TMM_STAGE_PITCH];
} tmm_row_tile;

/* `depth` rows of TMM_TILE * lanes weights, of a weight stored as [k, n]. */
typedef struct tmm_column_tile {
    const uint16_t *weights;
    int64_t stride, depth; /* depth is even, and at most TMM_MAX_DEPTH. */
    uintptr_t next;        /* The tile to fetch meanwhile. */
    int64_t next_row_bytes;
} tmm_column_tile;

/* Whole steps of up to one group of rows of x. */
typedef struct tmm_x_piece {
    const uint16_t *values;
    int64_t pitch, rows, steps;
    tmm_dtype dtype;
    bool in_order; /* For the column kernel, and for fp8 weights. */
} tmm_x_piece;

typedef struct tmm_kernels {
    int lanes;      /* Of fp32 in a vector. */
    int group;      /* Rows of x in registers, except in the outer kernel. */
    int term_bytes; /* Of one prepared element of x. */
    int chunk;      /* Columns summed in registers at once; a multiple of TMM_SCALE_BLOCK. */
    float fp8_gain; /* What decoding fp8 divides by. */

    /* Prepared x is [group of rows][step], and a step is [row of the group][TMM_STEP]. */
    void (*prepare)(void *prepared, const tmm_x_piece *x);

    /* Adds to sums [m rounded up to `group`][TMM_TILE]. */
    void (*multiply_rows)(float *sums, const void *x, int64_t m, tmm_dtype dtype,
                          tmm_row_tile *tile);
    /* Adds to sums [m][TMM_TILE * lanes]. x points into one step. */
    void (*multiply_columns)(float *sums, const void *x, int64_t m, tmm_dtype dtype,
                             const tmm_column_tile *tile);

    /* The outer kernel, or NULL. Its x has the rows of each step interleaved. */
    void (*prepare_outer)(void *prepared, const tmm_x_piece *x);
    /* Adds to sums [group][TMM_TILE][TMM_OUTER_GROUP], whose middle index has the stride `pitch`.
     * A weight's first chunk replaces them. */
    void (*multiply_outer)(float *sums, int64_t pitch, const void *x, int64_t m, tmm_dtype dtype,
                           tmm_row_tile *tile);

    /* Turns up to TMM_FINISH_WIDTH sums of one row into results. `up` is used with a gate. */
    void (*finish)(const tmm_problem *problem, int64_t batch, int64_t row, int64_t column,
                   int64_t count, float *sums, float *up);
} tmm_kernels;

#define TMM_FINISH_WIDTH 768

extern const tmm_kernels tmm_avx2_kernels, tmm_avx512_kernels, tmm_neon_kernels;
extern const tmm_kernels tmm_avx512_bf16_kernels; /* For bf16 x alone. */

#endif
