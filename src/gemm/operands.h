/* Checks that the operands of any operation go through. */
#ifndef TMM_GEMM_OPERANDS_H
#define TMM_GEMM_OPERANDS_H

#include "backend/backend.h"
#include "tensor/layout.h"

/* A call's first operand, with which the others must agree. */
typedef struct tmm_leader {
    const tmm_tensor *tensor;
    const char *name;
} tmm_leader;

TMM_NODISCARD tmm_status tmm_check_device(tmm_leader leader, tmm_device device, const char *name,
                                          tmm_error *err);

/* A valid view on the leader's device, with aligned elements and no extent over the limit. */
TMM_NODISCARD tmm_status tmm_check_operand(tmm_leader leader, const tmm_tensor *tensor,
                                           const char *name, tmm_error *err);

/* The leader itself: such a view, of bf16 or fp16. */
TMM_NODISCARD tmm_status tmm_check_leader(tmm_leader leader, tmm_error *err);

/* That the leader can be multiplied by a weight: `packed`, or else `plain`. */
TMM_NODISCARD tmm_status tmm_check_weight_dtype(tmm_leader leader, const tmm_tensor *plain,
                                                const tmm_weight *packed, const char *name,
                                                tmm_error *err);

/* The leader's dtype, or fp32. */
TMM_NODISCARD tmm_status tmm_check_wide(tmm_leader leader, tmm_dtype dtype, const char *name,
                                        tmm_error *err);

/* tmm_check_operand, tmm_check_wide and tmm_check_extents: for a bias, a residual or a result. */
TMM_NODISCARD tmm_status tmm_check_wide_operand(tmm_leader leader, const tmm_tensor *tensor,
                                                const char *name, const int64_t *shape,
                                                int32_t ndim, tmm_error *err);

/* `input` may be NULL. */
TMM_NODISCARD tmm_status tmm_check_disjoint(const tmm_tensor *out, const tmm_tensor *input,
                                            const char *name, tmm_error *err);

/* Completes "the workspace that was given ...", or returns NULL if it can serve as `needed` bytes.
 * Operands may be NULL, but not the first. */
const char *tmm_workspace_fault(void *workspace, int64_t bytes, int64_t needed,
                                const tmm_tensor *const *operands, size_t count);

#endif
