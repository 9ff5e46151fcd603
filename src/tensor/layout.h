/* Facts about a tensor's layout. All but tmm_check_tensor expect a tensor that it accepted. */
#ifndef TMM_TENSOR_LAYOUT_H
#define TMM_TENSOR_LAYOUT_H

#include <stdbool.h>

#include "thinmm/tensor.h"

TMM_BEGIN_DECLS

enum { TMM_DTYPE_COUNT = TMM_F8_E8M0FNU + 1 };

/* Refuses a NULL tensor, NULL data under elements, a bad ndim, dtype or device, a negative extent,
 * and a size or span past 2^63 bytes. `name` is the argument's, for the message. Unaligned data is
 * accepted, and so is any stride on a dimension that is never stepped along (an extent of 1, or an
 * empty tensor): do no arithmetic on those. */
TMM_NODISCARD tmm_status tmm_check_tensor(const tmm_tensor *tensor, const char *name,
                                          tmm_error *err);

/* The part of that which needs neither data nor strides, for a tensor yet to be allocated. */
TMM_NODISCARD tmm_status tmm_check_shape(const tmm_tensor *tensor, const char *name,
                                         tmm_error *err);

static inline int64_t tmm_element_count(const tmm_tensor *tensor) {
    int64_t count = 1;
    for (int32_t i = 0; i < tensor->ndim; i++) count *= tensor->shape[i];
    return count;
}

/* The size of a row-major copy. */
static inline int64_t tmm_byte_count(const tmm_tensor *tensor) {
    return tmm_element_count(tensor) * (int64_t)tmm_dtype_size(tensor->dtype);
}

/* The addresses [begin, end) from the lowest element to the highest; empty without elements. */
typedef struct tmm_span {
    uintptr_t begin, end;
} tmm_span;

tmm_span tmm_byte_span(const tmm_tensor *tensor);

static inline bool tmm_spans_overlap(tmm_span a, tmm_span b) {
    return a.begin < a.end && b.begin < b.end && a.begin < b.end && b.begin < a.end;
}

static inline bool tmm_same_device(tmm_device a, tmm_device b) {
    return a.type == b.type && a.index == b.index;
}

/* False only if every element has an address of its own. Dimensions that interleave without
 * colliding, which no slice or permutation gives, count as overlapping. */
bool tmm_overlaps_itself(const tmm_tensor *tensor);

/* Row-major without gaps. */
bool tmm_is_contiguous(const tmm_tensor *tensor);

/* Contiguous after some permutation of the dimensions. */
bool tmm_is_dense(const tmm_tensor *tensor);

bool tmm_has_negative_stride(const tmm_tensor *tensor);

/* Whether `data` is a multiple of the element size. */
bool tmm_is_aligned(const tmm_tensor *tensor);

/* Needs only a valid ndim. Strides that would overflow wrap, and tmm_check_tensor refuses them. */
void tmm_set_contiguous_strides(tmm_tensor *tensor);

/* Refuse a tensor of another shape, and one that is read-only or overlaps itself. */
TMM_NODISCARD tmm_status tmm_check_extents(const tmm_tensor *tensor, const char *name,
                                           const int64_t *shape, int32_t ndim, tmm_error *err);
TMM_NODISCARD tmm_status tmm_check_writable(const tmm_tensor *out, tmm_error *err);

/* For messages: `tmm_shape_text(x).text` lives until the end of the full expression. */
typedef struct tmm_text {
    char text[160];
} tmm_text;

tmm_text tmm_extents_text(const int64_t *extents, int32_t count); /* "[2, 3]" */
tmm_text tmm_shape_text(const tmm_tensor *tensor);
tmm_text tmm_strides_text(const tmm_tensor *tensor);
tmm_text tmm_device_text(tmm_device device); /* "cpu", "cuda:1", "mps" */
tmm_text tmm_number_text(int64_t number);
tmm_text tmm_real_text(double number);
/* "a, b or c", with `quote` on both sides of each name. */
tmm_text tmm_choices_text(const char *const *names, int32_t count, const char *quote);
/* "bfloat16 or float16", for a set with one bit for each tmm_dtype. */
tmm_text tmm_dtypes_text(uint32_t dtypes);

TMM_END_DECLS

#endif
