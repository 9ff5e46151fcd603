/* tmm_packed, the description that cannot grow, in terms of tmm_weight. */
#ifndef TMM_PACK_OLDER_H
#define TMM_PACK_OLDER_H

#include "thinmm/pack.h"

/* Fills in and returns `weight`; returns NULL for a `packed` of NULL. */
static inline const tmm_weight *tmm_widen_packed(tmm_weight *weight, const tmm_packed *packed) {
    if (!packed) return NULL;
    *weight = (tmm_weight){.struct_size = sizeof(tmm_weight),
                           .data = packed->data,
                           .nbytes = packed->nbytes,
                           .n = packed->n,
                           .k = packed->k,
                           .device = packed->device,
                           .format = packed->format,
                           .dtype = packed->dtype,
                           .scaling = packed->scaling,
                           .scale_dtype = packed->scaling ? TMM_F32 : TMM_DTYPE_NONE};
    return weight;
}

#endif
