/* How weights lie in memory for the kernels. It is the same at every instruction-set level.
 *
 * The first three encodings hold rows one after another, padded with zeros to steps of 64 weights.
 *
 * words     A step is its 64 16-bit values.
 * e4m3      A step is its 64 codes, woven.
 * patterns  A step is the 64 low bytes of bf16 values, woven, then 32 bytes with a 4-bit code for
 *           each high byte: the low halves for the first 32 places, the high halves for the rest.
 *           A row has a table of 16 high bytes, and a list of the exceptions to it.
 *
 * Woven: each 16 bytes hold 8 weights of the step's first half and then the 8 that lie 32 further
 * on. Widening bytes within 128-bit lanes, as x86 does, then gives consecutive weights.
 *
 * bands     A band is 16 rows side by side, so that each lane of a vector works on a row of its
 *           own. For each scale group in turn it holds
 *
 *               16 scales | 16 zeros or offsets, if any | line | line | ...
 *
 *           A line is 4 bytes of each row. It has 4 columns of unsigned 8-bit codes, or 8 columns
 *           of 4-bit codes: columns 0, 2, 1 and 3 in the bytes' low halves, and 4, 6, 5 and 7 in
 *           the high ones. One shift of the 16-bit words then reaches a pair of neighbours.
 */
#ifndef TMM_CPU_KERNELS_ENCODINGS_H
#define TMM_CPU_KERNELS_ENCODINGS_H

#include "cpu/common/numbers.h"

typedef enum tmm_encoding { TMM_AS_WORDS, TMM_AS_E4M3, TMM_AS_PATTERNS, TMM_AS_BANDS } tmm_encoding;

#define TMM_STEP 64

/* The size of the first `columns` of a row, in whole steps. Not for bands. */
static inline int64_t encoded_bytes(int64_t columns, tmm_encoding encoding) {
    if (encoding == TMM_AS_PATTERNS) return columns + (columns >> 1);
    return encoding == TMM_AS_E4M3 ? columns : 2 * columns;
}

/* Where in its step a woven weight lies. */
static inline int woven(int index) { return index % 32 / 8 * 16 + index / 32 * 8 + index % 8; }

static inline void weave(uint8_t *step, const uint8_t *bytes) {
    for (int i = 0; i < TMM_STEP; i += 8) memcpy(step + woven(i), bytes + i, 8);
}

static inline void unweave(uint8_t *bytes, const uint8_t *step) {
    for (int i = 0; i < TMM_STEP; i += 8) memcpy(bytes + i, step + woven(i), 8);
}

/* The exceptions of a row that are still to come. Each is its column, shifted by 8, and its high
 * byte. */
typedef struct tmm_exceptions {
    const uint32_t *next, *end;
} tmm_exceptions;

#define TMM_PATTERNS_MAX_K (INT64_C(1) << 24)

/* Gives the exceptions before column `end` their high bytes, where `values` starts at column
 * `first`. A list that another process is rewriting may be out of order. */
static inline void patch(uint16_t *values, int64_t first, int64_t end, tmm_exceptions *left) {
    const uint32_t *next = left->next;
    for (; next < left->end; next++) {
        const uint32_t exception = *(const volatile uint32_t *)next;
        const int64_t column = exception >> 8;
        if (column >= end) break;
        if (column >= first) ((uint8_t *)&values[column - first])[1] = (uint8_t)exception;
    }
    left->next = next;
}

#define TMM_BAND_ROWS 16
#define TMM_LINE_BYTES (4 * TMM_BAND_ROWS)
/* A band's columns are padded to whole rounds: one line of 4-bit codes, or two of 8-bit ones. */
#define TMM_ROUND 8

/* Takes four columns from their own order to that of a line of 4-bit codes, and back. */
static inline uint32_t swap_middle_bytes(uint32_t bytes) {
    return (bytes & 0xFF0000FF) | (bytes >> 8 & 0xFF00) | (bytes << 8 & 0xFF0000);
}

/* What the bands of one weight have in common. */
typedef struct tmm_band_encoding {
    int code_bits;
    const uint16_t *values; /* 4-bit codes: what each stands for, as bf16. */
    int fixed_zero;         /* 8-bit codes: what to subtract where there are no integer zeros. */
    tmm_zero zero;
    tmm_dtype scale_dtype;
    int64_t scales_bytes, header_bytes; /* Of a group: its scales, and all before its lines. */
    int64_t group_size, columns;
} tmm_band_encoding;

#endif
