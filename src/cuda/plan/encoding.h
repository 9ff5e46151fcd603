/* What the plan and the kernels know about each way of reading a weight. */
#ifndef TMM_CUDA_ENCODING_H
#define TMM_CUDA_ENCODING_H

#include <stdbool.h>
#include <stdint.h>

/* A function that C calls at run time, and kernels at compile time. */
#ifdef __CUDACC__
#define TMM_CONSTANT __host__ __device__ constexpr
#define TMM_CONSTANT_TABLE constexpr
#else
#define TMM_CONSTANT static inline
#define TMM_CONSTANT_TABLE static const
#endif

typedef enum tmm_encoding {
#define TMM_ENCODING(name, ...) TMM_ENCODING_##name,
#include "cuda/plan/encodings.inc"
#undef TMM_ENCODING
} tmm_encoding;

enum { TMM_X_BF16 = 1, TMM_X_F16 = 2, TMM_X_EITHER = 3 };

typedef struct tmm_encoding_traits {
    int32_t x_dtypes;
    int32_t chunk;         /* The values of k in a unit: 128 where 64 would be too few bytes. */
    int32_t body_bytes;    /* A unit's codes. */
    int32_t trailer_bytes; /* What follows them, at most: scales, zero points or patches. */
    bool trailer_varies;
    int32_t row_bytes; /* Kept for each row, apart from the units. */
    int32_t work;      /* The warp instructions that decode 1024 weights. */
    /* So many values of k are summed apart, and the sum is then scaled, which rounds no weight. 0
     * where the decoded values are exact as they are. */
    int32_t span;
    bool offsets; /* Whether a span may also add an offset times its sum of x. */
} tmm_encoding_traits;

TMM_CONSTANT tmm_encoding_traits tmm_traits_of(tmm_encoding encoding) {
    TMM_CONSTANT_TABLE tmm_encoding_traits all[] = {
#define UP_TO(bytes) (-(bytes))
#define TMM_ENCODING(name, file, dtypes, chunk, body, trailer, row, work, span, offsets)        \
    {TMM_X_##dtypes, chunk, body,   (trailer) < 0 ? -(trailer) : (trailer), (trailer) < 0, row, \
     work,           span,  offsets},
#include "cuda/plan/encodings.inc"
#undef TMM_ENCODING
#undef UP_TO
    };
    return all[encoding];
}

#endif
