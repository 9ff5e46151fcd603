#include "cpu/formats/pack.h"

#include "cpu/formats/format.h"
#include "error/fail.h"

int64_t tmm_cpu_packed_min_bytes(const tmm_weight *packed) {
    return cpu_format_of(packed)->min_bytes(packed);
}

tmm_status tmm_cpu_pack_plan(tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    const tmm_cpu_format *const asked = cpu_format_of(packed);
    if (asked->plan) TMM_TRY(asked->plan(packed, &source->weight, err));
    const tmm_cpu_format *const chosen = cpu_format_of(packed);
    if (!chosen->plan) packed->nbytes = chosen->min_bytes(packed);
    return TMM_OK;
}

tmm_status tmm_cpu_pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    const tmm_cpu_format *const format = cpu_format_of(packed);
    return format->min_bytes(packed) == 0 ? TMM_OK : format->pack(packed, source, err);
}
