#include "backend/options.h"
#include "error/fail.h"
#include "gemm/call.h"
#include "pack/check.h"
#include "pack/older.h"

static tmm_status check_and_run(tmm_call *call, const tmm_tensor *out,
                                const tmm_gemm_options *options, tmm_error *err) {
    const size_t first_size = offsetof(tmm_gemm_options, plan_only) + sizeof(void *);
    TMM_TRY(tmm_read_options(&call->options, sizeof call->options, first_size, options, err));
    TMM_TRY(tmm_check_inputs(call, err));
    return tmm_run(call, out, err);
}

tmm_status tmm_linear(const tmm_tensor *out, const tmm_tensor *x, const tmm_tensor *weight,
                      const tmm_gemm_options *options, tmm_error *err) {
    return check_and_run(&(tmm_call){.x = x, .weight = weight}, out, options, err);
}

tmm_status tmm_linear_weight(const tmm_tensor *out, const tmm_tensor *x, const tmm_weight *weight,
                             const tmm_gemm_options *options, tmm_error *err) {
    if (!weight) return TMM_FAIL(err, NULL_ARGUMENT, "weight");
    tmm_weight packed;
    TMM_TRY(tmm_read_packed(&packed, weight, err));
    return check_and_run(&(tmm_call){.x = x, .packed = &packed}, out, options, err);
}

tmm_status tmm_linear_packed(const tmm_tensor *out, const tmm_tensor *x, const tmm_packed *weight,
                             const tmm_gemm_options *options, tmm_error *err) {
    return tmm_linear_weight(out, x, tmm_widen_packed(&(tmm_weight){0}, weight), options, err);
}

tmm_status tmm_matmul(const tmm_tensor *out, const tmm_tensor *a, const tmm_tensor *b,
                      const tmm_gemm_options *options, tmm_error *err) {
    return check_and_run(&(tmm_call){.x = a, .weight = b, .is_matmul = true}, out, options, err);
}
