/* How the GPU kernels cut up a weight, and where the pieces of a packed one lie.
 *
 * A chunk is 64 values of k. A panel is 16 rows: 8 from the first half of the weight and the 8 that
 * lie `half` rows further on. A thread then holds a gate and its partner, so one layout serves
 * calls with and without a gate. A unit is one panel of one chunk, in the order of the tensor
 * cores' fragments (fragments.cuh). Units are stored chunk by chunk, so that any run of panels is
 * one copy.
 */
#ifndef TMM_CUDA_LAYOUT_H
#define TMM_CUDA_LAYOUT_H

#include "backend/backend.h"

enum {
    TMM_CHUNK = 64,
    TMM_HALF_PANEL = 8,
    TMM_ROW_BYTES = 2 * TMM_CHUNK, /* One row of one chunk, at 16 bits. */
    TMM_WIDE_UNIT_BYTES = 2048,
    TMM_LOSSLESS_BODY_BYTES = 1536,
    TMM_FP8_BODY_BYTES = 1024,
    TMM_TRAILER_BYTES = 16, /* After the body: lossless patches, or fp8 block scales. */
    TMM_SPILL_LINE_BYTES = 128
};

typedef enum tmm_encoding {
    TMM_ENCODING_PLAIN,
    TMM_ENCODING_TILED,
    TMM_ENCODING_LOSSLESS,
    TMM_ENCODING_FP8,
    TMM_ENCODING_FP8_BLOCKS
} tmm_encoding;

#define TMM_UNIT_BYTES(encoding)                                                           \
    ((encoding) == TMM_ENCODING_LOSSLESS     ? TMM_LOSSLESS_BODY_BYTES + TMM_TRAILER_BYTES \
     : (encoding) == TMM_ENCODING_FP8_BLOCKS ? TMM_FP8_BODY_BYTES + TMM_TRAILER_BYTES      \
     : (encoding) == TMM_ENCODING_FP8        ? TMM_FP8_BODY_BYTES                          \
                                             : TMM_WIDE_UNIT_BYTES)

/* Byte offsets. The first 16 bytes are scratch for the packer. */
typedef struct tmm_cuda_layout {
    tmm_encoding encoding;
    int32_t half, panels, chunks;
    int32_t scale_rows, scale_columns;
    int64_t row_info; /* Two values a half row. Lossless: a 16-bit table. fp8: an fp32 factor. */
    int64_t scales;   /* fp8: the scales as they were given, in fp32. */
    int64_t units;
    int64_t spill; /* Lossless: the patches that found no room in a trailer, up to nbytes. */
} tmm_cuda_layout;

static inline int64_t tmm_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static inline int64_t tmm_round_up(int64_t a, int64_t b) { return tmm_ceil_div(a, b) * b; }

TMM_BEGIN_DECLS

tmm_cuda_layout tmm_cuda_packed_layout(const tmm_weight *packed);

/* For a plain weight, only the encoding and the counts are set. */
tmm_cuda_layout tmm_cuda_weight_layout(const tmm_problem *problem);

TMM_END_DECLS

#endif
