/* Arithmetic on runs of at most SPAN floats, in loops that the compiler vectorises. */
#ifndef TMM_CPU_DECODER_SPANS_H
#define TMM_CPU_DECODER_SPANS_H

#include "cpu/common/numbers.h"

enum { SPAN = TMM_MAX_HEAD_DIM };

static inline float sum_of_squares(const float *values, int64_t count) {
    enum { LANES = 8 };
    float sums[LANES] = {0}, sum = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) sums[lane] += values[i + lane] * values[i + lane];
    }
    for (; i < count; i++) sum += values[i] * values[i];
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

/* `values` start at column `first` of a row with this mean square. */
static inline void apply_norm(float *values, int64_t first, int64_t count, const tmm_norm *norm,
                              float mean_square) {
    const float factor = 1 / sqrtf(mean_square + norm->eps);
    float weights[SPAN];
    load_floats(weights, &norm->weight, first, count);
    for (int64_t i = 0; i < count; i++) values[i] *= factor * (weights[i] + norm->offset);
}

static inline void scale_and_cap(float *values, int64_t count, float scale, float cap) {
    for (int64_t i = 0; i < count; i++) values[i] *= scale;
    for (int64_t i = 0; cap != 0 && i < count; i++) values[i] = cap * tanhf(values[i] / cap);
}

#endif
