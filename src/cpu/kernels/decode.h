/* Packed steps become 16-bit values: in registers, or in the tile's stage in the level 1 cache. */
#ifndef TMM_CPU_KERNELS_DECODE_H
#define TMM_CPU_KERNELS_DECODE_H

#include "cpu/kernels/inline.h"

/* Vectors in half a step. */
#define PIECES (TMM_STEP / 2 / WORDS)

/* The first column, within the tile, at which any row has an exception to come. */
INLINE int64_t next_exception(const tmm_row_tile *tile) {
    int64_t column = TMM_PATTERNS_MAX_K;
    UNROLLED for (int r = 0; r < TMM_TILE; r++) {
        const tmm_exceptions left = tile->exceptions[r];
        if (left.next < left.end) column = min64(column, *left.next >> 8);
    }
    return column - tile->first_column;
}

/* Inlined, as a call would make the kernel spill its sums. */
INLINE void patch_step(tmm_row_tile *tile, int64_t column) {
    const int64_t first = tile->first_column;
    for (int r = 0; r < TMM_TILE; r++) {
        patch(tile->stage[r], first, first + column + TMM_STEP, &tile->exceptions[r]);
    }
}

INLINE const uint8_t *step_at(const uint8_t *row, int64_t column, tmm_encoding encoding) {
    return row + encoded_bytes(column, encoding);
}

INLINE void stage_step(tmm_row_tile *tile, const uint8_t *const *rows, int64_t column,
                       tmm_encoding encoding) {
    UNROLLED for (int r = 0; r < TMM_TILE; r++) {
        const uint8_t *const step = step_at(rows[r], column, encoding);
        UNROLLED for (int piece = 0; piece < PIECES; piece++) {
            words pair[2];
            if (encoding == TMM_AS_E4M3) {
                decode_e4m3(pair, step, piece);
            } else {
                decode_patterns(pair, step, piece, tile->tables[r]);
            }
            store_words(tile->stage[r] + column + piece * WORDS, pair[0]);
            store_words(tile->stage[r] + column + piece * WORDS + TMM_STEP / 2, pair[1]);
        }
    }
}

#endif
