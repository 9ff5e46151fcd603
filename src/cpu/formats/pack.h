/* The backend's entries for packed weights, which hand each to its format. */
#ifndef TMM_CPU_FORMATS_PACK_H
#define TMM_CPU_FORMATS_PACK_H

#include "backend/backend.h"

int64_t tmm_cpu_packed_min_bytes(const tmm_weight *packed);
tmm_status tmm_cpu_pack_plan(tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);
tmm_status tmm_cpu_pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);
tmm_status tmm_cpu_unpack(const tmm_weight *packed, const tmm_unpack_target *target,
                          tmm_error *err);
tmm_status tmm_cpu_unpack_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out,
                               void *stream, tmm_error *err);

/* As tmm_cpu_format's read_values, for any format. */
void tmm_read_values(float *values, const tmm_weight *packed, int64_t row, int64_t first,
                     int64_t count);

#endif
