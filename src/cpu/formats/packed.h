/* Writing and reading the layouts of layout.h. */
#ifndef TMM_CPU_PACKED_H
#define TMM_CPU_PACKED_H

#include "cpu/formats/layout.h"

/* The backend's entries. */
int64_t tmm_cpu_packed_min_bytes(const tmm_weight *packed);
tmm_status tmm_cpu_pack_plan(tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);
tmm_status tmm_cpu_pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);
tmm_status tmm_cpu_unpack(const tmm_weight *packed, const tmm_unpack_target *target,
                          tmm_error *err);
tmm_status tmm_cpu_unpack_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out,
                               void *stream, tmm_error *err);

/* `values` is the row's k elements, side by side. */
typedef void tmm_row_visitor(void *context, int64_t row, const void *values);

/* Visits the rows of a weight on several threads. If it fails, it has visited none. */
tmm_status tmm_visit_rows(const tmm_weight *packed, const tmm_operand *weight,
                          tmm_row_visitor *visit, void *context, tmm_error *err);

tmm_status tmm_plan_lossless(tmm_weight *packed, const tmm_operand *weight, tmm_error *err);
tmm_status tmm_pack_lossless(const tmm_weight *packed, const tmm_operand *weight, tmm_error *err);
tmm_status tmm_pack_fp8(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);

/* Reads one row from column 0 on, a step at a time. */
typedef struct tmm_row_reader {
    const tmm_weight *packed;
    const uint8_t *step;
    int64_t column;
    const float *scales;
    tmm_patterns patterns;
    const uint32_t *exception, *exceptions_end;
} tmm_row_reader;

tmm_row_reader tmm_start_row(const tmm_weight *packed, int64_t row);

/* Writes the next TMM_STEP values, padding included; for fp8, code * scale. */
void tmm_read_step(tmm_row_reader *reader, float *values);

#endif
