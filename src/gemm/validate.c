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
    if (!(flags & ~(uint32_t)(TMM_STATIC_WEIGHT | TMM_BATCH_INVARIANT | TMM_NO_PDL))) return TMM_OK;
    return TMM_FAIL(err, OPTION_VALUE, "flags", tmm_number_text(flags).text,
                    "any of TMM_STATIC_WEIGHT, TMM_BATCH_INVARIANT and TMM_NO_PDL");
}

static tmm_status check_device(const tmm_call *call, tmm_device device, const char *name,
                               tmm_error *err) {
    if (tmm_same_device(device, call->x->device)) return TMM_OK;
    return TMM_FAIL(err, DEVICE_MISMATCH, name, tmm_device_text(device).text, tmm_x_name(call),
                    tmm_device_text(call->x->device).text);
}

static tmm_status check_operand(const tmm_call *call, const tmm_tensor *tensor, const char *name,
                                tmm_error *err) {
    TMM_TRY(tmm_check_tensor(tensor, name, err));
    TMM_TRY(check_device(call, tensor->device, name, err));
    for (int32_t i = 0; i < tensor->ndim; i++) {
        if (tensor->shape[i] > TMM_MAX_EXTENT) {
            return TMM_FAIL(err, EXTENT_TOO_LARGE, name, tmm_shape_text(tensor).text,
                            TMM_MAX_EXTENT);
        }
    }
    if (!tmm_is_aligned(tensor) && tmm_element_count(tensor)) {
        return TMM_FAIL(err, UNALIGNED_ELEMENTS, name, (int64_t)tmm_dtype_size(tensor->dtype),
                        tmm_dtype_name(tensor->dtype));
    }
    return TMM_OK;
}

static tmm_status check_weight_dtype(const tmm_call *call, tmm_error *err) {
    const tmm_dtype dtype = call->packed ? call->packed->dtype : call->weight->dtype;
    if (call->packed ? tmm_packed_takes(call->packed, call->x->dtype) : dtype == call->x->dtype) {
        return TMM_OK;
    }
    const tmm_format_traits *format = tmm_format_with_codes(dtype);
    if (format && format->refuse_bare_codes) {
        return format->refuse_bare_codes(tmm_weight_name(call), err);
    }
    return TMM_FAIL(err, DTYPE_MISMATCH, tmm_weight_name(call), tmm_dtype_name(dtype),
                    tmm_x_name(call), tmm_dtype_name(call->x->dtype));
}

tmm_status tmm_check_wide_dtype(const tmm_call *call, tmm_dtype dtype, const char *name,
                                tmm_error *err) {
    if (dtype == call->x->dtype || dtype == TMM_F32) return TMM_OK;
    return TMM_FAIL(err, OPERAND_DTYPE, name, tmm_dtype_name(dtype),
                    tmm_dtype_name(call->x->dtype));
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

/* For the bias, the norm, the residual and out. */
static tmm_status check_wide_operand(const tmm_call *call, const tmm_tensor *tensor,
                                     const char *name, const int64_t *shape, int32_t ndim,
                                     tmm_error *err) {
    TMM_TRY(check_operand(call, tensor, name, err));
    TMM_TRY(tmm_check_wide_dtype(call, tensor->dtype, name, err));
    bool same = tensor->ndim == ndim;
    for (int32_t i = 0; same && i < ndim; i++) same = tensor->shape[i] == shape[i];
    if (same) return TMM_OK;
    return TMM_FAIL(err, OPERAND_SHAPE, name, tmm_shape_text(tensor).text,
                    tmm_extents_text(shape, ndim).text);
}

static tmm_status check_x_and_weight(tmm_call *call, tmm_error *err) {
    const tmm_tensor *x = call->x;
    TMM_TRY(check_operand(call, x, tmm_x_name(call), err));
    if (x->dtype != TMM_BF16 && x->dtype != TMM_F16) {
        return TMM_FAIL(err, INPUT_DTYPE, tmm_x_name(call), tmm_dtype_name(x->dtype));
    }
    TMM_TRY(call->packed ? check_device(call, call->packed->device, "weight", err)
                         : check_operand(call, call->weight, tmm_weight_name(call), err));
    TMM_TRY(tmm_find_backend(&call->backend, x->device, err));
    if (call->packed) TMM_TRY(tmm_check_packed(call->packed, call->backend, err));
    return check_weight_dtype(call, err);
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
    return check_wide_operand(call, options->norm, "norm", &call->k, 1, err);
}

tmm_status tmm_check_inputs(tmm_call *call, tmm_error *err) {
    const tmm_gemm_options *options = &call->options;
    TMM_TRY(check_flags(options->flags, err));
    TMM_TRY(check_x_and_weight(call, err));
    TMM_TRY(find_result_shape(call, err));
    if (options->bias) TMM_TRY(check_wide_operand(call, options->bias, "bias", &call->n, 1, err));
    TMM_TRY(check_norm(call, err));
    if (!options->residual) return TMM_OK;
    return check_wide_operand(call, options->residual, "residual", call->result_shape,
                              call->result_ndim, err);
}

static tmm_status check_disjoint(const tmm_tensor *out, const tmm_tensor *input, const char *name,
                                 tmm_error *err) {
    return input && tmm_share_memory(out, input) ? TMM_FAIL(err, OUT_OVERLAPS_INPUT, name) : TMM_OK;
}

tmm_status tmm_check_out(const tmm_call *call, const tmm_tensor *out, tmm_error *err) {
    TMM_TRY(check_wide_operand(call, out, "out", call->result_shape, call->result_ndim, err));
    if (out->flags & TMM_TENSOR_READ_ONLY) return TMM_FAIL(err, OUT_READ_ONLY);
    if (tmm_overlaps_itself(out)) {
        return TMM_FAIL(err, OUT_OVERLAPS_ITSELF, tmm_shape_text(out).text,
                        tmm_strides_text(out).text);
    }
    TMM_TRY(check_disjoint(out, call->x, tmm_x_name(call), err));
    TMM_TRY(check_disjoint(out, call->weight, tmm_weight_name(call), err));
    TMM_TRY(check_disjoint(out, call->options.bias, "bias", err));
    TMM_TRY(check_disjoint(out, call->options.norm, "norm", err));
    if (call->packed) {
        const tmm_tensor bytes = tmm_packed_bytes(call->packed);
        TMM_TRY(check_disjoint(out, &bytes, "the packed weight", err));
    }
    const tmm_tensor *residual = call->options.residual;
    if (residual && tmm_same_view(out, residual)) return TMM_OK;
    return check_disjoint(out, residual, "part of the residual", err);
}

tmm_status tmm_check_workspace(const tmm_call *call, const tmm_tensor *out, int64_t bytes,
                               tmm_error *err) {
    const tmm_gemm_options *options = &call->options;
    if (!options->workspace || options->workspace_bytes < bytes) {
        return TMM_FAIL(err, GEMM_WORKSPACE, bytes, "is missing or smaller");
    }
    if ((uintptr_t)options->workspace % 16) {
        return TMM_FAIL(err, GEMM_WORKSPACE, bytes, "is not aligned");
    }
    const tmm_tensor workspace = tmm_vector(options->workspace, out->device, TMM_U8, bytes);
    TMM_TRY(tmm_check_tensor(&workspace, "the workspace", err));
    const tmm_tensor packed = call->packed ? tmm_packed_bytes(call->packed) : (tmm_tensor){0};
    const tmm_tensor *const operands[] = {
        out,           call->x,       call->packed ? &packed : call->weight,
        options->bias, options->norm, options->residual};
    for (size_t i = 0; i < sizeof operands / sizeof operands[0]; i++) {
        if (operands[i] && tmm_share_memory(&workspace, operands[i])) {
            return TMM_FAIL(err, GEMM_WORKSPACE, bytes, "overlaps an operand");
        }
    }
    return TMM_OK;
}
