#include "gemm/many_rows.h"

typedef struct row_limits {
    int64_t plain, packed;
} row_limits;

/* Measured on an H100. The CPU shares them. */
static const row_limits measured = {128, 768};
/* Other GPUs lack the kernel that serves many rows best. They were not measured, so these err
 * toward the framework, which is what the caller would otherwise have used. */
static const row_limits cautious = {TMM_FEW_ROWS, 128};

int64_t tmm_rows_per_weight(const tmm_call *call) {
    const tmm_tensor *x = call->x;
    const bool has_one_weight = !call->weight || call->weight->ndim == 2;
    int64_t rows = 1;
    for (int32_t i = has_one_weight ? 0 : x->ndim - 2; i < x->ndim - 1; i++) rows *= x->shape[i];
    return rows;
}

bool tmm_has_many_rows(const tmm_call *call, const tmm_device_info *info) {
    if (call->options.tactic || (call->options.flags & TMM_BATCH_INVARIANT)) return false;
    /* Block scales are promised to be exact at any size, and unpacking would round them in. */
    if (call->packed && call->packed->scaling == TMM_SCALE_PER_BLOCK) return false;
    const bool is_measured = info->device.type == TMM_CPU || info->capability / 10 == 9;
    const row_limits limits = is_measured ? measured : cautious;
    return tmm_rows_per_weight(call) > (call->packed ? limits.packed : limits.plain);
}
