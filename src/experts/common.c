#include "experts/common.h"

#include <string.h>

#include "error/fail.h"
#include "tensor/layout.h"

const tmm_experts_backend *tmm_experts_backend_of(tmm_device device) {
#ifdef TMM_WITH_CUDA
    if (device.type == TMM_CUDA) return tmm_cuda_experts();
#endif
    (void)device;
    return tmm_cpu_experts();
}

tmm_status tmm_check_count(const char *what, int64_t count, int64_t most, tmm_error *err) {
    return count >= 1 && count <= most ? TMM_OK : TMM_FAIL(err, EXPERTS_SIZE, what, count, most);
}

tmm_status tmm_check_typed(tmm_leader leader, const tmm_tensor *tensor, const char *name,
                           uint32_t dtypes, tmm_error *err) {
    TMM_TRY(tmm_check_operand(leader, tensor, name, err));
    if (dtypes >> tensor->dtype & 1) return TMM_OK;
    return TMM_FAIL(err, ROUTING_DTYPE, name, tmm_dtype_name(tensor->dtype),
                    tmm_dtypes_text(dtypes).text);
}

tmm_status tmm_check_slots(tmm_leader leader, const tmm_tensor *tensor, const char *name,
                           int64_t top_k, tmm_error *err) {
    const int32_t ndim = leader.tensor->ndim;
    int64_t shape[TMM_MAX_DIMS];
    memcpy(shape, leader.tensor->shape, (size_t)ndim * sizeof *shape);
    shape[ndim - 1] = top_k;
    return tmm_check_extents(tensor, name, shape, ndim, err);
}

static bool continues_run(const tmm_token_runs *found, int32_t dim,
                          const tmm_tensor *const *tensors, size_t count) {
    if (found->token_dim < 0) return true;
    if (found->tokens * tensors[0]->shape[dim] > TMM_MAX_EXTENT) return false;
    for (size_t i = 0; i < count; i++) {
        const tmm_tensor *t = tensors[i];
        if (t && t->strides[dim] != t->strides[found->token_dim] * found->tokens) return false;
    }
    return true;
}

tmm_token_runs tmm_find_token_runs(const tmm_tensor *const *tensors, size_t count) {
    const int64_t *shape = tensors[0]->shape;
    tmm_token_runs found = {1, 1, tensors[0]->ndim - 1, -1};
    for (; found.outer_dims > 0; found.outer_dims--) {
        const int32_t dim = found.outer_dims - 1;
        if (shape[dim] == 1) continue;
        if (!continues_run(&found, dim, tensors, count)) break;
        if (found.token_dim < 0) found.token_dim = dim;
        found.tokens *= shape[dim];
    }
    for (int32_t dim = 0; dim < found.outer_dims; dim++) found.runs *= shape[dim];
    return found;
}

tmm_operand tmm_run_of(const tmm_tensor *tensor, const tmm_token_runs *runs, int64_t run) {
    if (!tensor) return (tmm_operand){0};
    int64_t offset = 0;
    for (int32_t dim = runs->outer_dims - 1; dim >= 0; dim--) {
        offset += run % tensor->shape[dim] * tmm_stride_or(tensor, dim, 0);
        run /= tensor->shape[dim];
    }
    return (tmm_operand){
        .data = (char *)tensor->data + offset * (int64_t)tmm_dtype_size(tensor->dtype),
        .dtype = tensor->dtype,
        .row_stride = runs->token_dim < 0 ? 0 : tensor->strides[runs->token_dim],
        .column_stride = tmm_stride_or(tensor, tensor->ndim - 1, 1)};
}
