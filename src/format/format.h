/* The packed formats. Every table of them is made from this list, so a back end that lacks one
 * fails to build. */
#ifndef TMM_FORMAT_FORMAT_H
#define TMM_FORMAT_FORMAT_H

#include <stdbool.h>

#include "thinmm/weight.h"

TMM_BEGIN_DECLS

#define TMM_PACKED_FORMATS(X)        \
    X(TMM_FORMAT_TILED, tiled)       \
    X(TMM_FORMAT_LOSSLESS, lossless) \
    X(TMM_FORMAT_FP8, fp8)           \
    X(TMM_FORMAT_INT4, int4)         \
    X(TMM_FORMAT_INT8, int8)         \
    X(TMM_FORMAT_MXFP4, mxfp4)       \
    X(TMM_FORMAT_NVFP4, nvfp4)

/* One more than the highest tmm_format. */
#define TMM_COUNT_FORMAT(format, name) +1 /* NOLINT(bugprone-macro-parentheses) */
enum { TMM_FORMAT_COUNT = 1 TMM_PACKED_FORMATS(TMM_COUNT_FORMAT) };

/* A set of dtypes, scalings or parts has one bit for each. */
typedef uint32_t tmm_set;
#define TMM_ONLY(member) (UINT32_C(1) << (member))
#define TMM_16_BIT_FLOATS (TMM_ONLY(TMM_BF16) | TMM_ONLY(TMM_F16))
#define TMM_WIDE_FLOATS (TMM_16_BIT_FLOATS | TMM_ONLY(TMM_F32))

static inline bool tmm_is_in(tmm_set set, uint32_t member) {
    return member < 32 && (set >> member & 1);
}

/* What a format accepts and keeps, on every device. Each has a file of its own in this folder. */
typedef struct tmm_format_traits {
    const char *name;
    int32_t code_bits;
    /* It holds codes and scales, takes x of either dtype, and can round a 16-bit weight. */
    bool is_lossy;
    /* Its size depends on the values, so new ones may not fit. */
    bool size_varies;
    tmm_format fallback; /* Takes over a 16-bit dtype that is not among `dtypes`. */

    tmm_set dtypes;       /* Of the values or codes. */
    tmm_set code_aliases; /* Other dtypes in which the codes' bytes may come. */
    tmm_dtype own_codes;  /* The dtype of aliased codes, and of those that rounding makes. */

    tmm_set scalings;       /* Rounding uses the one for groups or, without it, for channels. */
    tmm_set scale_dtypes;   /* In which scales may come. */
    tmm_dtype kept_scales;  /* Their dtype once packed; TMM_DTYPE_NONE keeps the one given. */
    int32_t group_size;     /* Where the format fixes it. */
    int32_t largest_zero;   /* Where that is less than the codes' dtype can hold. */
    tmm_set optional_parts; /* Besides the scale. */

    /* Optional: says how to pack its codes to a caller who gives them as a plain weight. */
    tmm_status (*refuse_bare_codes)(const char *argument, tmm_error *err);
} tmm_format_traits;

#define TMM_DECLARE_TRAITS(format, name) extern const tmm_format_traits tmm_##name##_traits;
TMM_PACKED_FORMATS(TMM_DECLARE_TRAITS)

/* Returns NULL for TMM_FORMAT_PLAIN, and for a value that is no format. */
const tmm_format_traits *tmm_format_of(tmm_format format);

/* Returns the name that Python uses, such as "lossless", or NULL for a value that is no format. */
const char *tmm_format_name(tmm_format format);

/* Returns the format that takes one code of this dtype for each value, or NULL. */
const tmm_format_traits *tmm_format_with_codes(tmm_dtype dtype);

static inline bool tmm_has_groups(const tmm_format_traits *format) {
    return tmm_is_in(format->scalings, TMM_SCALE_PER_GROUP);
}

/* The columns of a matrix of codes for k values. */
static inline int64_t tmm_code_columns(const tmm_format_traits *format, int64_t k) {
    return format->code_bits == 4 ? (k + 1) / 2 : k;
}

TMM_END_DECLS

#endif
