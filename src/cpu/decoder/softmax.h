/* A running softmax over blocks of tokens. It is written over the compiler's own vectors, and
 * inlined into one function for each instruction set, all of which give the same bits. */
#ifndef TMM_CPU_DECODER_SOFTMAX_H
#define TMM_CPU_DECODER_SOFTMAX_H

#include "cpu/decoder/spans.h"
#include "cpu/kernels/inline.h"

enum { LANES = 8, BLOCK = 2 * LANES };

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

/* One query head's softmax over some tokens: its sums are relative to the highest score. */
typedef struct partial {
    float highest, total;
    float *query, *sums; /* head_dim each. */
} partial;

/* BLOCK tokens of keys or values, with zeros for those past `count`. */
INLINE void widen_block(float *wide, const uint16_t *values, int64_t count, int64_t width,
                        tmm_dtype dtype) {
    const int64_t given = count * width;
    for (int64_t i = 0; dtype == TMM_BF16 && i < given; i++) wide[i] = widen_bf16(values[i]);
    for (int64_t i = 0; dtype != TMM_BF16 && i < given; i++) wide[i] = widen_f16(values[i]);
    for (int64_t i = given; i < BLOCK * width; i++) wide[i] = 0;
}

/* The sums of neighbours in a, and then in b, within each half of the vectors. */
#define PAIR_SUMS(a, b)                                                         \
    ((vector){(a)[0], (a)[2], (b)[0], (b)[2], (a)[4], (a)[6], (b)[4], (b)[6]} + \
     (vector){(a)[1], (a)[3], (b)[1], (b)[3], (a)[5], (a)[7], (b)[5], (b)[7]})

/* The query's products with LANES keys. */
INLINE void find_scores(float *scores, const float *query, const float *keys, int64_t width) {
    vector s[LANES] = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        const vector q = *(const vector *)(query + i);
        for (int t = 0; t < LANES; t++) s[t] += q * *(const vector *)(keys + t * width + i);
    }
    for (int t = 0; t < 4; t++) s[t] = PAIR_SUMS(s[2 * t], s[2 * t + 1]);
    const vector a = PAIR_SUMS(s[0], s[1]), b = PAIR_SUMS(s[2], s[3]);
    *(vector *)scores = (vector){a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]} +
                        (vector){a[4], a[5], a[6], a[7], b[4], b[5], b[6], b[7]};
}

/* expf for x <= 0, in a form that vectorises: 2^n times the Taylor series of what is left. */
INLINE float share_of(float x) {
    const float rounder = 0x1.8p23F, shifted = x * 1.44269504F + rounder, n = shifted - rounder;
    const float r = (x - n * 0.693359375F) + n * 2.12194440e-4F; /* ln 2, in two parts. */
    const float tail = 1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720)));
    const float power = float_from_bits((bits_of_float(shifted) + 127) << 23);
    return x < -87 ? 0 : power * (1 + r * (1 + r * (0.5F + r * tail)));
}

/* `vectors` is a constant, so that the sums stay in registers. */
INLINE void add_values(float *sums, float fading, const float *shares, const float *values,
                       int64_t width, int vectors) {
    enum { MOST_VECTORS = 4 };
    vector s[MOST_VECTORS];
    for (int j = 0; j < vectors; j++) s[j] = ((vector *)sums)[j] * fading;
    for (int t = 0; t < BLOCK; t++) {
        const vector *row = (const vector *)(values + t * width);
        for (int j = 0; j < vectors; j++) s[j] += row[j] * shares[t];
    }
    for (int j = 0; j < vectors; j++) ((vector *)sums)[j] = s[j];
}

INLINE void add_block(partial *head, const tmm_attend_problem *p, const float *keys,
                      const float *values, int64_t count) {
    const int64_t width = p->shape.head_dim;
    float shares[BLOCK], highest = head->highest;
    for (int t = 0; t < BLOCK; t += LANES)
        find_scores(shares + t, head->query, keys + t * width, width);
    scale_and_cap(shares, BLOCK, p->scale, p->cap);
    for (int64_t t = count; t < BLOCK; t++) shares[t] = -INFINITY;
    for (int t = 0; t < BLOCK; t++) highest = shares[t] > highest ? shares[t] : highest;
    const float fading = highest == head->highest ? 1 : share_of(head->highest - highest);
    ROLLED
    for (int t = 0; t < BLOCK; t++) shares[t] = share_of(shares[t] - highest);
    const vector s = *(vector *)shares + *(vector *)(shares + LANES);
    head->total =
        head->total * fading + (((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7])));
    head->highest = highest;
    int64_t i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES) {
        add_values(head->sums + i, fading, shares, values + i, width, 4);
    }
    for (; i < width; i += LANES) add_values(head->sums + i, fading, shares, values + i, width, 1);
}

#endif
