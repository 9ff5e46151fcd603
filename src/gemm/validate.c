/* Everything that can be wrong with a call's arguments, found before any work. */
#include <math.h>

#include "backend/activation_options.h"
#include "backend/lookup.h"
#include "error/fail.h"
#include "gemm/call.h"
#include "gemm/overlap.h"
#include "pack/check.h"
#include "tensor/layout.h"

static tmm_status check_flags(uint32_t flags, tmm_error *err) {
    if (!(flags & ~(uint32_t)(TMM_STATIC_WEIGHT | TMM_BATCH_INVARIANT | TMM_NO_PDL |
                              TMM_AFTER_ANOTHER_LAYER)))
        return TMM_OK;
    return TMM_FAIL(
        err, OPTION_VALUE, "flags", tmm_number_text(flags).text,
        "any of TMM_STATIC_WEIGHT, TMM_BATCH_INVARIANT, TMM_NO_PDL and TMM_AFTER_ANOTHER_LAYER");
}

static tmm_status refuse_ndim(const tmm_tensor *tensor, const char *name, const char *form,
                              tmm_error *err) {
    return TMM_FAIL(err, DIMENSION_COUNT, name, tmm_shape_text(tensor).text, form);
}

/* Sets all of the result's shape but its last extent. */
static tmm_status find_linear_shape(tmm_call *call, tmm_error *err) {
    const tmm_tensor *x = call->x;
    const tmm_tensor *weight = call->weight;
    if (x->ndim < 1) return refuse_ndim(x, "x", "[..., k]", err);
    if (weight && weight->ndim != 2) {
        return refuse_ndim(weight, "weight", "[n, k] (matmul takes batches of weights)", err);
    }
    if (!weight && call->packed->experts) {
        const int64_t shape[] = {call->packed->experts, call->packed->n, call->packed->k};
        return TMM_FAIL(err, LINEAR_STACK, tmm_extents_text(shape, 3).text);
    }
    call->n = weight ? weight->shape[0] : call->packed->n;
    call->k = weight ? weight->shape[1] : call->packed->k;
    if (x->shape[x->ndim - 1] != call->k) {
        return TMM_FAIL(err, INNER_DIMENSION, "x", tmm_shape_text(x).text, "weight",
                        tmm_extents_text((int64_t[]){call->n, call->k}, 2).text,
                        "linear takes x [..., k] and weight [n, k], and matmul a weight [k, n]");
    }
    call->result_ndim = x->ndim;
    for (int32_t i = 0; i < x->ndim - 1; i++) call->result_shape[i] = x->shape[i];
    return TMM_OK;
}

static tmm_status find_matmul_shape(tmm_call *call, tmm_error *err) {
    const tmm_tensor *a = call->x;
    const tmm_tensor *b = call->weight;
    if (a->ndim < 2) return refuse_ndim(a, "a", "[..., m, k]", err);
    if (b->ndim < 2) return refuse_ndim(b, "b", "[..., k, n]", err);
    call->n = b->shape[b->ndim - 1];
    call->k = b->shape[b->ndim - 2];
    if (a->shape[a->ndim - 1] != call->k) {
        return TMM_FAIL(err, INNER_DIMENSION, "a", tmm_shape_text(a).text, "b",
                        tmm_shape_text(b).text,
                        "matmul takes a [..., m, k] and b [..., k, n], and linear a weight [n, k]");
    }
    const int32_t ndim = a->ndim > b->ndim ? a->ndim : b->ndim;
    call->result_ndim = ndim;
    call->result_shape[ndim - 2] = a->shape[a->ndim - 2];
    for (int32_t back = 3; back <= ndim; back++) {
        const int64_t of_a = back <= a->ndim ? a->shape[a->ndim - back] : 1;
        const int64_t of_b = back <= b->ndim ? b->shape[b->ndim - back] : 1;
        if (of_a != of_b && of_a != 1 && of_b != 1) {
            return TMM_FAIL(err, BATCH_MISMATCH, tmm_shape_text(a).text, tmm_shape_text(b).text,
                            of_a, of_b);
        }
        call->result_shape[ndim - back] = of_a == 1 ? of_b : of_a;
    }
    return TMM_OK;
}

static tmm_status find_result_shape(tmm_call *call, tmm_error *err) {
    TMM_TRY(call->is_matmul ? find_matmul_shape(call, err) : find_linear_shape(call, err));
    tmm_gemm_options *options = &call->options;
    TMM_TRY(tmm_check_activation(options->activation, options->gate, call->n,
                                 options->activation_constants, err));
    call->result_shape[call->result_ndim - 1] = options->gate ? call->n / 2 : call->n;
    return TMM_OK;
}

static tmm_status check_x_and_weight(tmm_call *call, tmm_error *err) {
    const tmm_leader x = tmm_leader_of(call);
    const char *name = tmm_weight_name(call);
    TMM_TRY(tmm_check_leader(x, err));
    TMM_TRY(call->packed ? tmm_check_device(x, call->packed->device, name, err)
                         : tmm_check_operand(x, call->weight, name, err));
    TMM_TRY(tmm_find_backend(&call->backend, call->x->device, err));
    if (call->packed) TMM_TRY(tmm_check_packed(call->packed, call->backend, err));
    return tmm_check_weight_dtype(x, call->weight, call->packed, name, err);
}

static tmm_status check_norm(const tmm_call *call, tmm_error *err) {
    const tmm_gemm_options *options = &call->options;
    if (!isfinite(options->norm_eps) || options->norm_eps < 0) {
        return TMM_FAIL(err, OPTION_VALUE, "norm_eps", tmm_real_text(options->norm_eps).text,
                        "a finite number that is not negative");
    }
    if (!isfinite(options->norm_offset)) {
        return TMM_FAIL(err, OPTION_VALUE, "norm_offset", tmm_real_text(options->norm_offset).text,
                        "a finite number");
    }
    if (!options->norm) return TMM_OK;
    return tmm_check_wide_operand(tmm_leader_of(call), options->norm, "norm", &call->k, 1, err);
}

tmm_status tmm_check_inputs(tmm_call *call, tmm_error *err) {
    const tmm_gemm_options *options = &call->options;
    TMM_TRY(check_flags(options->flags, err));
    TMM_TRY(check_x_and_weight(call, err));
    TMM_TRY(find_result_shape(call, err));
    if (options->bias)
        TMM_TRY(
            tmm_check_wide_operand(tmm_leader_of(call), options->bias, "bias", &call->n, 1, err));
    TMM_TRY(check_norm(call, err));
    if (!options->residual) return TMM_OK;
    return tmm_check_wide_operand(tmm_leader_of(call), options->residual, "residual",
                                  call->result_shape, call->result_ndim, err);
}

tmm_status tmm_check_out(const tmm_call *call, const tmm_tensor *out, tmm_error *err) {
    TMM_TRY(tmm_check_wide_operand(tmm_leader_of(call), out, "out", call->result_shape,
                                   call->result_ndim, err));
    TMM_TRY(tmm_check_writable(out, err));
    TMM_TRY(tmm_check_disjoint(out, call->x, tmm_x_name(call), err));
    TMM_TRY(tmm_check_disjoint(out, call->weight, tmm_weight_name(call), err));
    TMM_TRY(tmm_check_disjoint(out, call->options.bias, "bias", err));
    TMM_TRY(tmm_check_disjoint(out, call->options.norm, "norm", err));
    if (call->packed) {
        const tmm_tensor bytes = tmm_packed_bytes(call->packed);
        TMM_TRY(tmm_check_disjoint(out, &bytes, "the packed weight", err));
    }
    const tmm_tensor *residual = call->options.residual;
    if (residual && tmm_same_view(out, residual)) return TMM_OK;
    return tmm_check_disjoint(out, residual, "part of the residual", err);
}

tmm_status tmm_check_workspace(const tmm_call *call, const tmm_tensor *out, int64_t bytes,
                               tmm_error *err) {
    const tmm_gemm_options *options = &call->options;
    const tmm_tensor packed = call->packed ? tmm_packed_bytes(call->packed) : (tmm_tensor){0};
    const tmm_tensor *const operands[] = {
        out,           call->x,       call->packed ? &packed : call->weight,
        options->bias, options->norm, options->residual};
    const char *fault = tmm_workspace_fault(options->workspace, options->workspace_bytes, bytes,
                                            operands, sizeof operands / sizeof operands[0]);
    return fault ? TMM_FAIL(err, GEMM_WORKSPACE, bytes, fault) : TMM_OK;
}
