/* The walk over the rows of a weight that is being packed. */
#ifndef TMM_CPU_FORMATS_VISIT_H
#define TMM_CPU_FORMATS_VISIT_H

#include "backend/backend.h"

/* `values` is the row's elements, side by side. */
typedef void tmm_row_visitor(void *context, int64_t row, const void *values);

/* Visits the rows of a weight [n, k] on several threads. If it fails, it has visited none. */
tmm_status tmm_visit_rows(const tmm_operand *weight, int64_t n, int64_t k, tmm_row_visitor *visit,
                          void *context, tmm_error *err);

/* The largest finite magnitude among bf16 or fp16 values, as bits, which are ordered as they are.
 */
uint16_t tmm_largest_finite(const uint16_t *values, int64_t count, tmm_dtype dtype);

#endif
