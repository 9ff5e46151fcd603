/* A term is what one multiply instruction takes: pairs of bf16 with a dot product, else fp32. */
#ifndef TMM_CPU_KERNELS_TERMS_H
#define TMM_CPU_KERNELS_TERMS_H

#include "cpu/kernels/inline.h"

#ifdef HAS_DOT
typedef words term;
typedef uint16_t x_element;
#define TERMS_PER_VECTOR 1
#define E4M3_DECODES_TO TMM_BF16
#define E4M3_GAIN 1.0F
#define IS_BF16(dtype) ((void)(dtype), true)

INLINE term term_of(words values, int part, tmm_dtype dtype) {
    (void)part, (void)dtype;
    return values;
}
#define load_term load_words
#define store_term store_words
#define accumulate dot
#else
typedef floats term;
typedef float x_element;
#define TERMS_PER_VECTOR 2
#define E4M3_DECODES_TO TMM_F16
#define E4M3_GAIN 256.0F
#define IS_BF16(dtype) ((dtype) == TMM_BF16)

#define term_of widen
#define load_term load_floats_at
#define store_term store_floats_at
#define accumulate multiply_add
#endif

#ifndef HAS_OUTER
#define accumulate_in_place accumulate
#endif

#define TERM_ELEMENTS (WORDS / TERMS_PER_VECTOR)
#define COLUMNS_PER_TERM (2 / TERMS_PER_VECTOR)

/* One term of prepared x, in every lane. */
INLINE term broadcast_term(const x_element *x) {
    float bits; /* Or a pair of bf16. */
    memcpy(&bits, x, sizeof bits);
    return (term)splat(bits);
}

/* Term `part` of the vector at `values`. */
INLINE term term_at(const uint16_t *values, int part, tmm_dtype dtype) {
#ifdef WIDENS_F16_FROM_MEMORY
    if (dtype == TMM_F16) return load_f16_lanes(values + part * LANES);
#endif
    return term_of(load_words(values), part, dtype);
}

/* The row kernel takes a vector's terms in any order, as long as x has the same. */
INLINE term row_term_of(words values, int part, tmm_dtype dtype) {
#ifdef HAS_SPLIT
    if (dtype == TMM_BF16) return split(values, part);
#endif
    return term_of(values, part, dtype);
}

/* With `looks_back`, the element before `values` may be read too. */
INLINE term row_term_at(const uint16_t *values, int part, tmm_dtype dtype, bool looks_back) {
    (void)looks_back;
#ifdef HAS_SPLIT
    if (dtype == TMM_BF16) {
        /* One element earlier, the even ones are odd, and so cheaper. */
        if (looks_back && part == 0) return split(load_words(values - 1), 1);
        return split(load_words(values), part);
    }
#endif
    return term_at(values, part, dtype);
}

/* Calls function(rows, ...) with `rows`, which is 1 to GROUP, as a constant. */
#if GROUP == 2
#define WITH_CONSTANT_ROWS(rows, function, ...) \
    ((rows) == 2 ? function(2, __VA_ARGS__) : function(1, __VA_ARGS__))
#else
#define WITH_CONSTANT_ROWS(rows, function, ...) \
    ((rows) == 4   ? function(4, __VA_ARGS__)   \
     : (rows) == 3 ? function(3, __VA_ARGS__)   \
     : (rows) == 2 ? function(2, __VA_ARGS__)   \
                   : function(1, __VA_ARGS__))
#endif

/* One step of x or of a weight, with its terms in the order that the kernels pair them in. */
INLINE void step_to_terms(x_element *to, const uint16_t *from, tmm_dtype dtype, bool in_order) {
    const bool needs_spread = in_order && TERMS_PER_VECTOR == 2 && dtype == TMM_BF16;
    UNROLLED for (int j = 0; j < TMM_STEP; j += WORDS) {
        const words values = needs_spread ? spread(load_words(from + j)) : load_words(from + j);
        UNROLLED for (int part = 0; part < TERMS_PER_VECTOR; part++) {
            store_term(to + j + part * TERM_ELEMENTS,
                       in_order ? term_of(values, part, dtype) : row_term_of(values, part, dtype));
        }
    }
}

static void prepare(void *prepared, const tmm_x_piece *piece) {
    const tmm_x_piece x = *piece;
    for (int64_t row = 0; row < x.rows; row++) {
        for (int64_t step = 0; step < x.steps; step++) {
            step_to_terms((x_element *)prepared + (step * x.step_rows + row) * TMM_STEP,
                          x.values + row * x.pitch + step * TMM_STEP, x.dtype, x.in_order);
        }
    }
}

#endif
