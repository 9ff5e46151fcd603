/* The CPU's packed layouts, which are the same at every instruction-set level.
 *
 * Each holds the rows one after another, padded with zeros to whole steps of 64 weights.
 *
 * tiled     A step is its 64 values.
 * fp8       A step is its 64 codes, woven. The rows are followed by the fp32 scales, and by a byte
 *           per row that says whether it has a NaN code: that row's sums are NaN whatever x is, so
 *           the kernels need not look for one.
 * lossless  A step is its 64 low bytes, woven, then 32 bytes with a 4-bit code for each high byte:
 *           the low halves for the first 32 places, the high halves for the rest. A code is the
 *           sign and one of the row's 8 patterns. A weight with another pattern is an exception.
 *           The rows are followed by where each row's exceptions start, by the rows' patterns,
 *           and by the exceptions, in order, with spare room.
 *
 * Woven: each 16 bytes hold 8 weights of the step's first half and then the 8 that lie 32 further
 * on. Widening bytes within 128-bit lanes, as x86 does, then gives consecutive weights.
 */
#ifndef TMM_CPU_LAYOUT_H
#define TMM_CPU_LAYOUT_H

#include "cpu/common/numbers.h"

#define TMM_STEP 64
#define TMM_LOSSLESS_STEP_BYTES 96
#define TMM_WINDOW 7

/* A pattern is a high byte without its sign: two binades. */
typedef struct tmm_patterns {
    uint8_t window; /* Codes 0 to 6 are this pattern and those after it. */
    uint8_t extra;  /* Code 7: often that of zero, or of an outlier. */
} tmm_patterns;

/* An exception is its column, shifted by 8, and its high byte. */
#define TMM_LOSSLESS_MAX_K (INT64_C(1) << 24)

/* Offsets in bytes from the start of the data. */
typedef struct tmm_layout {
    int64_t row_bytes;
    int64_t scales, scale_rows, scale_columns, has_nan;
    int64_t starts, patterns, exceptions;
    int64_t min_bytes;
} tmm_layout;

static inline tmm_layout layout_of(const tmm_weight *packed) {
    const int64_t n = packed->n;
    const int64_t steps = ceil_div(packed->k, TMM_STEP);
    tmm_layout layout = {0};
    if (packed->format == TMM_FORMAT_LOSSLESS) {
        layout.row_bytes = steps * TMM_LOSSLESS_STEP_BYTES;
        layout.starts = n * layout.row_bytes;
        layout.patterns = layout.starts + (n + 1) * (int64_t)sizeof(uint32_t);
        layout.exceptions = layout.patterns + round_up(n * (int64_t)sizeof(tmm_patterns), 4);
        layout.min_bytes = layout.exceptions;
    } else if (packed->format == TMM_FORMAT_FP8) {
        const bool blocks = packed->scaling == TMM_SCALE_PER_BLOCK;
        layout.row_bytes = steps * TMM_STEP;
        layout.scale_rows = blocks ? ceil_div(n, TMM_SCALE_BLOCK) : n;
        if (packed->scaling == TMM_SCALE_PER_TENSOR) layout.scale_rows = 1;
        layout.scale_columns = blocks ? ceil_div(packed->k, TMM_SCALE_BLOCK) : 1;
        layout.scales = n * layout.row_bytes;
        layout.has_nan =
            layout.scales + layout.scale_rows * layout.scale_columns * (int64_t)sizeof(float);
        layout.min_bytes = layout.has_nan + n;
    } else {
        layout.row_bytes = steps * TMM_STEP * (int64_t)sizeof(uint16_t);
        layout.min_bytes = n * layout.row_bytes;
    }
    return layout;
}

static inline void *packed_at(const tmm_weight *packed, int64_t offset) {
    return (char *)packed->data + offset;
}

/* The scales of one row: a single one, or one for each block of columns. */
static inline float *row_scales(const tmm_weight *packed, const tmm_layout *layout, int64_t row) {
    float *const scales = packed_at(packed, layout->scales);
    if (packed->scaling == TMM_SCALE_PER_TENSOR) return scales;
    if (packed->scaling == TMM_SCALE_PER_CHANNEL) return scales + row;
    return scales + row / TMM_SCALE_BLOCK * layout->scale_columns;
}

/* Where in its step a woven weight lies. */
static inline int woven(int index) { return index % 32 / 8 * 16 + index / 32 * 8 + index % 8; }

static inline void weave(uint8_t *step, const uint8_t *bytes) {
    for (int i = 0; i < TMM_STEP; i += 8) memcpy(step + woven(i), bytes + i, 8);
}

static inline void unweave(uint8_t *bytes, const uint8_t *step) {
    for (int i = 0; i < TMM_STEP; i += 8) memcpy(bytes + i, step + woven(i), 8);
}

/* The high bytes of codes 0 to 7, lowest first. Codes 8 to 15 add the sign. */
static inline uint64_t pattern_table(tmm_patterns patterns) {
    return patterns.window * UINT64_C(0x01010101010101) + UINT64_C(0x06050403020100) +
           ((uint64_t)patterns.extra << 56);
}

/* Gives the exceptions in columns [first, end) their high bytes, where `values` starts at column
 * `first`, and returns the next exception of the row. */
static inline const uint32_t *patch(uint16_t *values, int64_t first, int64_t end,
                                    const uint32_t *exception, const uint32_t *row_end) {
    for (; exception < row_end && *exception >> 8 < end; exception++) {
        ((uint8_t *)&values[(*exception >> 8) - first])[1] = (uint8_t)*exception;
    }
    return exception;
}

#endif
