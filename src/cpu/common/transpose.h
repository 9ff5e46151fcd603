#ifndef TMM_CPU_TRANSPOSE_H
#define TMM_CPU_TRANSPOSE_H

#include <stdint.h>
#include <string.h>

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) \
    __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

/* Four rows of four floats. */
static inline void transpose_4x4(float *to, int64_t to_pitch, const float *from,
                                 int64_t from_pitch) {
    typedef float four __attribute__((vector_size(16)));
    four a, b, c, d;
    memcpy(&a, from, sizeof a);
    memcpy(&b, from + from_pitch, sizeof b);
    memcpy(&c, from + 2 * from_pitch, sizeof c);
    memcpy(&d, from + 3 * from_pitch, sizeof d);
    const four low_ab = SHUFFLE(a, b, 0, 4, 1, 5), high_ab = SHUFFLE(a, b, 2, 6, 3, 7);
    const four low_cd = SHUFFLE(c, d, 0, 4, 1, 5), high_cd = SHUFFLE(c, d, 2, 6, 3, 7);
    a = SHUFFLE(low_ab, low_cd, 0, 1, 4, 5), b = SHUFFLE(low_ab, low_cd, 2, 3, 6, 7);
    c = SHUFFLE(high_ab, high_cd, 0, 1, 4, 5), d = SHUFFLE(high_ab, high_cd, 2, 3, 6, 7);
    memcpy(to, &a, sizeof a);
    memcpy(to + to_pitch, &b, sizeof b);
    memcpy(to + 2 * to_pitch, &c, sizeof c);
    memcpy(to + 3 * to_pitch, &d, sizeof d);
}

#endif
