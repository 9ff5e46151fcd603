#ifndef TMM_CPU_EXPERTS_H
#define TMM_CPU_EXPERTS_H

#include "backend/experts.h"
#include "cpu/common/numbers.h"

tmm_status tmm_cpu_route(const tmm_route_problem *problem, const tmm_device_info *info,
                         tmm_error *err);

/* Returns -1 for an id that is no expert's. */
static inline int32_t expert_at(const tmm_operand *ids, int64_t token, int64_t slot,
                                int64_t experts) {
    const int64_t at = offset_of(ids, 0, token, slot);
    const int64_t id =
        ids->dtype == TMM_I64 ? ((const int64_t *)ids->data)[at] : ((const int32_t *)ids->data)[at];
    return id >= 0 && id < experts ? (int32_t)id : -1;
}

static inline float number_at(const tmm_operand *operand, int64_t row, int64_t column) {
    return load_float(operand, offset_of(operand, 0, row, column));
}

#endif
