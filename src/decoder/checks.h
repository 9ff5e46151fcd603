/* Checks that the decoder's operations share. */
#ifndef TMM_DECODER_CHECKS_H
#define TMM_DECODER_CHECKS_H

#include "backend/decoder.h"
#include "error/fail.h"
#include "tensor/layout.h"

/* What a call's first tensor decides for the others. */
typedef struct tmm_checker {
    const tmm_decoder_backend *backend;
    tmm_device_info info;
    const tmm_tensor *first;
    const char *first_name;
    tmm_error *err;
} tmm_checker;

/* `form` describes the first tensor's `ndim` dimensions. It is 16-bit or, if allowed, fp32. */
TMM_NODISCARD tmm_status tmm_start_checking(tmm_checker *self, const tmm_tensor *first,
                                            const char *name, int32_t ndim, const char *form,
                                            bool allows_f32, tmm_error *err);

/* Contiguous in all dimensions but the first, and in that too if it is the only one. A negative
 * extent in `shape` accepts any. */
TMM_NODISCARD tmm_status tmm_check_array(const tmm_checker *self, const tmm_tensor *tensor,
                                         const char *name, tmm_dtype dtype, int32_t ndim,
                                         const int64_t *shape);

/* An optional vector, of the first tensor's dtype or fp32. */
TMM_NODISCARD tmm_status tmm_lower_vector(const tmm_checker *self, tmm_operand *lowered,
                                          const tmm_tensor *vector, const char *name,
                                          int64_t length);

TMM_NODISCARD tmm_status tmm_lower_rms(const tmm_checker *self, tmm_norm *lowered, tmm_rms rms,
                                       const char *name, int64_t length);

/* Finite, and at least `lowest`. */
TMM_NODISCARD tmm_status tmm_check_number(const tmm_checker *self, double value, const char *name,
                                          double lowest);

TMM_NODISCARD tmm_status tmm_check_flags(const tmm_checker *self, uint32_t flags, uint32_t allowed);

typedef struct tmm_named {
    const tmm_tensor *tensor; /* May be NULL. */
    const char *name;
} tmm_named;

/* That `target` may be written, and shares no memory with the others. */
TMM_NODISCARD tmm_status tmm_check_target(const tmm_checker *self, tmm_named target,
                                          const tmm_named *others, size_t count);

/* Describes a workspace as a tensor, for overlap checks. */
TMM_NODISCARD tmm_status tmm_check_room(const tmm_checker *self, tmm_tensor *room, void *workspace,
                                        int64_t bytes, int64_t needed);

/* Of a checked tensor, whose first dimension is the rows; absent for NULL. */
tmm_operand tmm_rows_of(const tmm_tensor *tensor);

static inline float tmm_or_one(float factor) { return factor == 0 ? 1 : factor; }

static inline bool tmm_is_present(const tmm_projection *projection) {
    return projection->plain || projection->packed;
}

#endif
