/* The parts whose values must be checked, and so are read on the host. */
#ifndef TMM_PACK_PART_VALUES_H
#define TMM_PACK_PART_VALUES_H

#include "pack/source.h"

TMM_NODISCARD tmm_status tmm_check_zeros(const tmm_source *source, const tmm_backend *backend,
                                         tmm_error *err);

/* Each matrix's columns, sorted by their group. */
typedef struct tmm_column_order {
    int32_t *columns;      /* NULL without a group index. The caller frees it, also on failure. */
    int64_t expert_stride; /* 0 where the experts share it. */
    bool moves_columns;
} tmm_column_order;

TMM_NODISCARD tmm_status tmm_order_columns(tmm_column_order *order, const tmm_source *source,
                                           const tmm_backend *backend, tmm_error *err);

#endif
