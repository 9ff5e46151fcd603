/* A packed weight's description: its validation, for every call that is given one, and what
 * follows from it. Nothing here reads the weight's memory. */
#ifndef TMM_PACK_CHECK_H
#define TMM_PACK_CHECK_H

#include "backend/backend.h"
#include "format/format.h"

TMM_BEGIN_DECLS

enum {
    TMM_GROUP_MULTIPLE = 32,    /* Of any group size that the format does not fix. */
    TMM_EXPERT_ALIGNMENT = 128, /* Of the distance between the matrices of a stack. */
};

/* Copies a caller's description, which is not NULL and may be of another release's size. */
TMM_NODISCARD tmm_status tmm_read_packed(tmm_weight *packed, const tmm_weight *given,
                                         tmm_error *err);

/* The reverse: fills in a caller's description, and keeps its struct_size. */
TMM_NODISCARD tmm_status tmm_write_packed(tmm_weight *given, const tmm_weight *packed,
                                          tmm_error *err);

/* `backend` is that of packed->device. */
TMM_NODISCARD tmm_status tmm_check_packed(const tmm_weight *packed, const tmm_backend *backend,
                                          tmm_error *err);

/* Copies `given`, which may be NULL, finds its backend and checks it. */
TMM_NODISCARD tmm_status tmm_open_packed(tmm_weight *packed, const tmm_backend **backend,
                                         const tmm_weight *given, tmm_error *err);

/* The rest expect a description that has been checked. */

static inline bool tmm_packed_takes(const tmm_weight *packed, tmm_dtype x_dtype) {
    return packed->dtype == x_dtype || tmm_format_of(packed->format)->is_lossy;
}

static inline int64_t tmm_matrix_count(const tmm_weight *packed) {
    return packed->experts ? packed->experts : 1;
}

/* One matrix of a stack. A single matrix is its own expert 0. */
static inline tmm_weight tmm_expert_of(const tmm_weight *stack, int64_t expert) {
    tmm_weight matrix = *stack;
    matrix.experts = 0;
    matrix.nbytes = stack->nbytes / tmm_matrix_count(stack);
    if (expert && matrix.nbytes) matrix.data = (char *)stack->data + expert * matrix.nbytes;
    return matrix;
}

/* Returns the packed bytes as a vector, for overlap checks. */
tmm_tensor tmm_packed_bytes(const tmm_weight *packed);

TMM_END_DECLS

#endif
