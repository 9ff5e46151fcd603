/* What an instruction set provides. Kernels own no memory or threads, and see no edges.
 *
 * A kernel keeps the sums of a group of rows of x and a tile of weights in registers. Every sum
 * goes through the same operations wherever it lies, which makes each kernel batch-invariant.
 */
#ifndef TMM_CPU_KERNELS_H
#define TMM_CPU_KERNELS_H

#include "cpu/kernels/encodings.h"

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
#define TMM_WIDE_PITCH (TMM_MAX_CHUNK / 2 + 16)

/* Up to `chunk` columns of TMM_TILE weight rows. */
typedef struct tmm_row_tile {
    tmm_encoding encoding;
    const uint8_t *rows[TMM_TILE];
    int64_t first_column, steps;
    tmm_fetcher fetcher;
    const float *scales[TMM_TILE]; /* For each TMM_SCALE_BLOCK of the row; NULL for none. */
    _Alignas(16) uint64_t tables[TMM_TILE][2]; /* Patterns: the high byte of each code. */
    tmm_exceptions exceptions[TMM_TILE];       /* The kernel advances them. */
    _Alignas(TMM_CACHE_LINE) uint16_t stage[TMM_TILE][TMM_STAGE_PITCH];
    _Alignas(TMM_CACHE_LINE) float wide[TMM_TILE][TMM_WIDE_PITCH]; /* For the outer kernel. */
} tmm_row_tile;

/* `depth` rows of TMM_TILE * lanes weights, of a weight stored as [k, n]. */
typedef struct tmm_column_tile {
    const uint16_t *weights;
    int64_t stride, depth; /* depth is even, and at most TMM_MAX_DEPTH. */
    uintptr_t next;        /* The tile to fetch meanwhile. */
    int64_t next_row_bytes;
    uint16_t *copy; /* Room for the whole tile. */
} tmm_column_tile;

#define TMM_MAX_TILE_BANDS 4
/* Half of a small level 1 cache. */
#define TMM_BAND_STAGE_BYTES 16384
/* Columns in the smallest group of an integer format. */
#define TMM_RUN 32

/* A run of x, exactly: `unit` times the digits, which are signed bytes in base 256. */
typedef struct tmm_digits {
    int32_t count; /* 2 or 3, or 0 if that many do not hold the run. */
    int32_t sum;   /* Of the run, in units. */
    float unit;
    uint32_t digits[3][TMM_RUN / 4]; /* The lowest first. Each four are in the order of a line. */
} tmm_digits;

/* All columns of `band_tile` weight rows, and what they multiply. */
typedef struct tmm_band_tile {
    tmm_band_encoding encoding;
    const uint8_t *bands[TMM_MAX_TILE_BANDS];
    const void *x;            /* [step][m][TMM_STEP] */
    const float *x_sums;      /* For offsets: [run][m]. */
    const tmm_digits *digits; /* For the digit kernel: [run][m]. */
    int64_t m;
    float *sums; /* The kernel adds to [m][band][TMM_BAND_ROWS], with these strides. */
    int64_t row_pitch, band_pitch;
    void *stage; /* TMM_BAND_STAGE_BYTES, aligned to a cache line. */
} tmm_band_tile;

/* Whole steps of up to one group of rows of x. */
typedef struct tmm_x_piece {
    const uint16_t *values;
    int64_t pitch, rows, steps;
    int64_t step_rows; /* How many rows a step of prepared x has. */
    tmm_dtype dtype;
    bool in_order; /* Or else in the order in which the row kernel widens bf16. */
} tmm_x_piece;

typedef struct tmm_kernels {
    int lanes;       /* Of fp32 in a vector. */
    int group;       /* Rows of x in registers, except in the outer kernel. */
    int term_bytes;  /* Of one prepared element of x. */
    int chunk;       /* Columns summed in registers at once; a multiple of TMM_SCALE_BLOCK. */
    int band_tile;   /* Weight rows that the band kernel takes at once. */
    float e4m3_gain; /* What decoding e4m3 divides by. */

    /* Prepared x is [group of rows][step], and a step is [row of the group][TMM_STEP]. */
    void (*prepare)(void *prepared, const tmm_x_piece *x);

    /* Adds to sums [m rounded up to `group`][TMM_TILE]. */
    void (*multiply_rows)(float *sums, const void *x, int64_t m, tmm_dtype dtype,
                          tmm_row_tile *tile);
    /* Adds to sums [m][TMM_TILE * lanes]. x points into one step. */
    void (*multiply_columns)(float *sums, const void *x, int64_t m, tmm_dtype dtype,
                             const tmm_column_tile *tile);
    void (*multiply_bands)(const tmm_band_tile *tile);

    /* The digit kernel, or NULL. It takes int4 alone. */
    void (*split_into_digits)(tmm_digits *run, const uint16_t *values, tmm_dtype dtype);
    void (*multiply_digits)(const tmm_band_tile *tile);

    /* The outer kernel, or NULL. Its x has the rows of each step interleaved. */
    void (*prepare_outer)(void *prepared, const tmm_x_piece *x);
    /* Adds to sums [group][TMM_TILE][TMM_OUTER_GROUP], whose middle index has the stride `pitch`.
     * A weight's first chunk replaces them. */
    void (*multiply_outer)(float *sums, int64_t pitch, const void *x, int64_t m, tmm_dtype dtype,
                           tmm_row_tile *tile);

    /* Turns up to TMM_FINISH_WIDTH sums of one row into results. With a gate in halves, `up` has
     * the second half's sums; with an interleaved one it is scratch, and `column` counts both. */
    void (*finish)(const tmm_problem *problem, int64_t batch, int64_t row, int64_t column,
                   int64_t count, float *sums, float *up);
} tmm_kernels;

#define TMM_FINISH_WIDTH 768

extern const tmm_kernels tmm_avx2_kernels, tmm_avx512_kernels, tmm_neon_kernels;
extern const tmm_kernels tmm_avx512_bf16_kernels; /* For bf16 x alone. */

#endif
