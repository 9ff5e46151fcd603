/* One multiplication, as the caller described it. The Python extension enters here as well, since
 * it needs the result's shape between the two steps. */
#ifndef TMM_GEMM_CALL_H
#define TMM_GEMM_CALL_H

#include "gemm/operands.h"

typedef struct tmm_call {
    const tmm_tensor *x;
    const tmm_tensor *weight; /* NULL when `packed` is given. */
    const tmm_weight *packed;
    bool is_matmul; /* The weight is [..., k, n] instead of [n, k]. */
    /* Work in flight may write even a packed weight, so it is static only if the flags say so. */
    bool weight_in_flight;
    bool out_is_new; /* It was just made in the result's shape, so it needs no check. */
    tmm_gemm_options options;

    /* Found by tmm_check_inputs. */
    const tmm_backend *backend;
    int64_t n, k;
    int32_t result_ndim;
    int64_t result_shape[TMM_MAX_DIMS];
} tmm_call;

static inline const char *tmm_x_name(const tmm_call *call) { return call->is_matmul ? "a" : "x"; }

static inline const char *tmm_weight_name(const tmm_call *call) {
    return call->is_matmul ? "b" : "weight";
}

static inline tmm_leader tmm_leader_of(const tmm_call *call) {
    return (tmm_leader){call->x, tmm_x_name(call)};
}

/* Checks everything that does not involve `out`, and fills in the activation's constants. */
TMM_NODISCARD tmm_status tmm_check_inputs(tmm_call *call, tmm_error *err);

TMM_NODISCARD tmm_status tmm_check_out(const tmm_call *call, const tmm_tensor *out, tmm_error *err);

/* For a call that needs `bytes` of it, and whose `out` has been checked. */
TMM_NODISCARD tmm_status tmm_check_workspace(const tmm_call *call, const tmm_tensor *out,
                                             int64_t bytes, tmm_error *err);

/* Whether it is worth asking for the size of a workspace. */
static inline bool tmm_prepares_x(const tmm_call *call) {
    return call->options.norm || (call->packed && call->packed->flags & TMM_HAS_GROUP_INDEX);
}

/* Checks `out`, plans and multiplies, once tmm_check_inputs has accepted the call. */
TMM_NODISCARD tmm_status tmm_run(const tmm_call *call, const tmm_tensor *out, tmm_error *err);

#endif
