#include "pack/older.h"

#include "error/fail.h"

tmm_status tmm_pack_plan(tmm_packed *packed, const tmm_tensor *weight,
                         const tmm_pack_options *options, tmm_error *err) {
    tmm_weight plan = {.struct_size = sizeof plan};
    TMM_TRY(tmm_weight_plan(packed ? &plan : NULL, weight, options, err));
    if (plan.experts || plan.group_size) {
        return TMM_FAIL(err, PACKED_TOO_OLD, plan.experts ? "a stack of experts" : "groups");
    }
    *packed = (tmm_packed){.nbytes = plan.nbytes,
                           .n = plan.n,
                           .k = plan.k,
                           .device = plan.device,
                           .format = plan.format,
                           .dtype = plan.dtype,
                           .scaling = plan.scaling};
    return TMM_OK;
}

tmm_status tmm_pack(const tmm_packed *packed, const tmm_tensor *weight,
                    const tmm_pack_options *options, tmm_error *err) {
    return tmm_weight_pack(tmm_widen_packed(&(tmm_weight){0}, packed), weight, options, err);
}

tmm_status tmm_repack(const tmm_packed *packed, const tmm_tensor *weight,
                      const tmm_pack_options *options, tmm_error *err) {
    return tmm_weight_repack(tmm_widen_packed(&(tmm_weight){0}, packed), weight, options, err);
}

tmm_status tmm_unpack(const tmm_tensor *out, const tmm_packed *packed, const tmm_tensor *rows,
                      void *stream, tmm_error *err) {
    return tmm_weight_unpack(out, tmm_widen_packed(&(tmm_weight){0}, packed), rows, stream, err);
}

tmm_status tmm_unpack_scale(const tmm_tensor *out, const tmm_packed *packed, void *stream,
                            tmm_error *err) {
    return tmm_weight_part(out, tmm_widen_packed(&(tmm_weight){0}, packed), TMM_PART_SCALE, stream,
                           err);
}
