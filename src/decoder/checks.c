#include "decoder/checks.h"

#include <math.h>
#include <stdio.h>

#include "backend/lookup.h"
#include "gemm/operands.h"
#include "gemm/overlap.h"

tmm_status tmm_start_checking(tmm_checker *self, const tmm_tensor *first, const char *name,
                              int32_t ndim, const char *form, bool allows_f32, tmm_error *err) {
    *self = (tmm_checker){
        .backend = tmm_cpu_decoder_backend(), .first = first, .first_name = name, .err = err};
    TMM_TRY(tmm_check_tensor(first, name, err));
    const tmm_backend *backend = NULL;
    TMM_TRY(tmm_find_backend(&backend, first->device, err));
#ifdef TMM_WITH_CUDA
    if (first->device.type == TMM_CUDA) self->backend = tmm_cuda_decoder_backend();
#endif
    const tmm_dtype dtype = first->dtype;
    if (dtype != TMM_BF16 && dtype != TMM_F16 && !(allows_f32 && dtype == TMM_F32)) {
        return TMM_FAIL(err, DECODER_DTYPE, name, tmm_dtype_name(dtype),
                        allows_f32 ? "bfloat16, float16 or float32" : "bfloat16 or float16");
    }
    if (first->ndim != ndim) {
        return TMM_FAIL(err, DIMENSION_COUNT, name, tmm_shape_text(first).text, form);
    }
    TMM_TRY(tmm_check_array(self, first, name, dtype, ndim, first->shape));
    return backend->describe(&self->info, first->device.index, err);
}

static bool has_whole_rows(const tmm_tensor *tensor) {
    int64_t step = 1;
    for (int32_t i = tensor->ndim - 1; i >= (tensor->ndim > 1); i--) {
        if (tensor->shape[i] > 1 && tensor->strides[i] != step) return false;
        step *= tensor->shape[i];
    }
    return true;
}

tmm_status tmm_check_array(const tmm_checker *self, const tmm_tensor *tensor, const char *name,
                           tmm_dtype dtype, int32_t ndim, const int64_t *shape) {
    tmm_error *err = self->err;
    TMM_TRY(tmm_check_operand((tmm_leader){self->first, self->first_name}, tensor, name, err));
    if (tensor->dtype != dtype) {
        return TMM_FAIL(err, DECODER_DTYPE, name, tmm_dtype_name(tensor->dtype),
                        tmm_dtype_name(dtype));
    }
    int64_t expected[TMM_MAX_DIMS];
    for (int32_t i = 0; i < ndim; i++) {
        expected[i] = shape[i] >= 0 ? shape[i] : (i < tensor->ndim ? tensor->shape[i] : 1);
    }
    TMM_TRY(tmm_check_extents(tensor, name, expected, ndim, err));
    if (!tmm_element_count(tensor) || has_whole_rows(tensor)) return TMM_OK;
    return TMM_FAIL(err, DECODER_LAYOUT, name, tmm_shape_text(tensor).text,
                    tmm_strides_text(tensor).text, "each of its rows must be contiguous");
}

tmm_operand tmm_rows_of(const tmm_tensor *tensor) {
    if (!tensor) return (tmm_operand){0};
    return (tmm_operand){.data = tensor->data,
                         .dtype = tensor->dtype,
                         .row_stride = tensor->shape[0] > 1 ? tensor->strides[0] : 0,
                         .column_stride = 1};
}

tmm_status tmm_lower_vector(const tmm_checker *self, tmm_operand *lowered, const tmm_tensor *vector,
                            const char *name, int64_t length) {
    *lowered = (tmm_operand){0};
    if (!vector) return TMM_OK;
    const tmm_dtype dtype = vector->dtype == TMM_F32 ? TMM_F32 : self->first->dtype;
    TMM_TRY(tmm_check_array(self, vector, name, dtype, 1, &length));
    *lowered = (tmm_operand){.data = vector->data, .dtype = dtype, .column_stride = 1};
    return TMM_OK;
}

tmm_status tmm_lower_rms(const tmm_checker *self, tmm_norm *lowered, tmm_rms rms, const char *name,
                         int64_t length) {
    TMM_TRY(tmm_check_number(self, rms.eps, "eps", 0));
    TMM_TRY(tmm_check_number(self, rms.offset, "offset", -INFINITY));
    *lowered = (tmm_norm){.eps = rms.eps, .offset = rms.offset};
    return tmm_lower_vector(self, &lowered->weight, rms.weight, name, length);
}

tmm_status tmm_check_number(const tmm_checker *self, double value, const char *name,
                            double lowest) {
    if (isfinite(value) && value >= lowest) return TMM_OK;
    char text[32];
    (void)snprintf(text, sizeof text, "%g", value);
    return TMM_FAIL(self->err, OPTION_VALUE, name, text,
                    lowest == 0 ? "a finite number that is not negative" : "a finite number");
}

tmm_status tmm_check_flags(const tmm_checker *self, uint32_t flags, uint32_t allowed) {
    if (!(flags & ~allowed)) return TMM_OK;
    char text[16];
    (void)snprintf(text, sizeof text, "%" PRIu32, flags);
    return TMM_FAIL(self->err, OPTION_VALUE, "flags", text, "only those that the header lists");
}

tmm_status tmm_check_target(const tmm_checker *self, tmm_named target, const tmm_named *others,
                            size_t count) {
    if (target.tensor->flags & TMM_TENSOR_READ_ONLY) {
        return TMM_FAIL(self->err, DECODER_TARGET, target.name, "is ", "read-only");
    }
    const char *shared = tmm_overlaps_itself(target.tensor) ? "itself" : NULL;
    for (size_t i = 0; !shared && i < count; i++) {
        const tmm_tensor *other = others[i].tensor;
        if (other && tmm_share_memory(target.tensor, other)) shared = others[i].name;
    }
    if (!shared) return TMM_OK;
    return TMM_FAIL(self->err, DECODER_TARGET, target.name, "shares memory with ", shared);
}

tmm_status tmm_check_room(const tmm_checker *self, tmm_tensor *room, void *workspace, int64_t bytes,
                          int64_t needed) {
    if (needed && (!workspace || bytes < needed || (uintptr_t)workspace % 16)) {
        return TMM_FAIL(self->err, DECODER_WORKSPACE, workspace ? bytes : 0, needed);
    }
    *room = tmm_vector(workspace, self->first->device, TMM_U8, needed);
    return tmm_check_tensor(room, "workspace", self->err);
}
