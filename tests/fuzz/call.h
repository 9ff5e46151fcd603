/* A multiplication's arguments, for the fuzzers of validation and planning. */
#ifndef TMM_FUZZ_CALL_H
#define TMM_FUZZ_CALL_H

#include "input.h"

typedef enum entry { LINEAR, MATMUL, LINEAR_PACKED } entry;

typedef struct arguments {
    entry entry;
    tmm_tensor out, x, weight, bias, residual, norm;
    tmm_weight packed;
    tmm_gemm_options options;
} arguments;

/* Shapes that agree, but for what is spoiled, from extents that `take_extent` chooses. */
void take_arguments(arguments *a, input *in, int64_t (*take_extent)(input *in));

tmm_status call(const arguments *a, tmm_error *err);

#endif
