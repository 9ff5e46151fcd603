/* Validation of a packed weight's description, for every call that is given one. */
#ifndef TMM_PACK_CHECK_H
#define TMM_PACK_CHECK_H

#include "backend/backend.h"

/* `backend` is that of packed->device. Reads none of the weight's memory. */
TMM_NODISCARD tmm_status tmm_check_packed(const tmm_packed *packed, const tmm_backend *backend,
                                          tmm_error *err);

static inline tmm_weight tmm_weight_of(const tmm_packed *packed) {
    return (tmm_weight){.struct_size = sizeof(tmm_weight),
                        .data = packed->data,
                        .nbytes = packed->nbytes,
                        .n = packed->n,
                        .k = packed->k,
                        .device = packed->device,
                        .format = packed->format,
                        .dtype = packed->dtype,
                        .scaling = packed->scaling,
                        .scale_dtype = packed->scaling ? TMM_F32 : TMM_DTYPE_NONE};
}

/* Returns the name that Python uses, such as "lossless", or NULL for a value that is no format. */
const char *tmm_format_name(tmm_format format);

/* Returns the packed bytes as a vector, for overlap checks. */
tmm_tensor tmm_packed_bytes(const tmm_packed *packed);

#endif
