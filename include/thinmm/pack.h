/* The older interface to packed weights. tmm_packed cannot describe a stack or a format with
 * groups; otherwise each function here does what its counterpart in weight.h does. */
#ifndef THINMM_PACK_H
#define THINMM_PACK_H

#include "thinmm/weight.h"

TMM_BEGIN_DECLS

/** The fields mean what those of tmm_weight do. Scales are kept as fp32. */
typedef struct tmm_packed {
    void *data;
    int64_t nbytes;
    int64_t n, k;
    tmm_device device;
    tmm_format format;
    tmm_dtype dtype;
    tmm_scaling scaling;
} tmm_packed;

TMM_API TMM_NODISCARD tmm_status tmm_pack_plan(tmm_packed *packed, const tmm_tensor *weight,
                                               const tmm_pack_options *options, tmm_error *err);

TMM_API TMM_NODISCARD tmm_status tmm_pack(const tmm_packed *packed, const tmm_tensor *weight,
                                          const tmm_pack_options *options, tmm_error *err);

TMM_API TMM_NODISCARD tmm_status tmm_repack(const tmm_packed *packed, const tmm_tensor *weight,
                                            const tmm_pack_options *options, tmm_error *err);

TMM_API TMM_NODISCARD tmm_status tmm_unpack(const tmm_tensor *out, const tmm_packed *packed,
                                            const tmm_tensor *rows, void *stream, tmm_error *err);

/** As tmm_weight_part with TMM_PART_SCALE. */
TMM_API TMM_NODISCARD tmm_status tmm_unpack_scale(const tmm_tensor *out, const tmm_packed *packed,
                                                  void *stream, tmm_error *err);

TMM_END_DECLS

#endif
