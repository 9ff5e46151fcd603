#include "gemm/operands.h"

#include "error/fail.h"
#include "gemm/overlap.h"
#include "pack/check.h"
#include "tensor/layout.h"

tmm_status tmm_check_device(tmm_leader leader, tmm_device device, const char *name,
                            tmm_error *err) {
    if (tmm_same_device(device, leader.tensor->device)) return TMM_OK;
    return TMM_FAIL(err, DEVICE_MISMATCH, name, tmm_device_text(device).text, leader.name,
                    tmm_device_text(leader.tensor->device).text);
}

tmm_status tmm_check_operand(tmm_leader leader, const tmm_tensor *tensor, const char *name,
                             tmm_error *err) {
    TMM_TRY(tmm_check_tensor(tensor, name, err));
    TMM_TRY(tmm_check_device(leader, tensor->device, name, err));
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

tmm_status tmm_check_leader(tmm_leader leader, tmm_error *err) {
    TMM_TRY(tmm_check_operand(leader, leader.tensor, leader.name, err));
    const tmm_dtype dtype = leader.tensor->dtype;
    if (dtype == TMM_BF16 || dtype == TMM_F16) return TMM_OK;
    return TMM_FAIL(err, INPUT_DTYPE, leader.name, tmm_dtype_name(dtype));
}

tmm_status tmm_check_weight_dtype(tmm_leader leader, const tmm_tensor *plain,
                                  const tmm_weight *packed, const char *name, tmm_error *err) {
    const tmm_dtype x_dtype = leader.tensor->dtype;
    const tmm_dtype dtype = packed ? packed->dtype : plain->dtype;
    if (packed ? tmm_packed_takes(packed, x_dtype) : dtype == x_dtype) return TMM_OK;
    const tmm_format_traits *format = tmm_format_with_codes(dtype);
    if (format && format->refuse_bare_codes) return format->refuse_bare_codes(name, err);
    return TMM_FAIL(err, DTYPE_MISMATCH, name, tmm_dtype_name(dtype), leader.name,
                    tmm_dtype_name(x_dtype));
}

tmm_status tmm_check_wide(tmm_leader leader, tmm_dtype dtype, const char *name, tmm_error *err) {
    if (dtype == leader.tensor->dtype || dtype == TMM_F32) return TMM_OK;
    return TMM_FAIL(err, OPERAND_DTYPE, name, tmm_dtype_name(dtype),
                    tmm_dtype_name(leader.tensor->dtype));
}

tmm_status tmm_check_wide_operand(tmm_leader leader, const tmm_tensor *tensor, const char *name,
                                  const int64_t *shape, int32_t ndim, tmm_error *err) {
    TMM_TRY(tmm_check_operand(leader, tensor, name, err));
    TMM_TRY(tmm_check_wide(leader, tensor->dtype, name, err));
    return tmm_check_extents(tensor, name, shape, ndim, err);
}

tmm_status tmm_check_disjoint(const tmm_tensor *out, const tmm_tensor *input, const char *name,
                              tmm_error *err) {
    return input && tmm_share_memory(out, input) ? TMM_FAIL(err, OUT_OVERLAPS_INPUT, name) : TMM_OK;
}

const char *tmm_workspace_fault(void *workspace, int64_t bytes, int64_t needed,
                                const tmm_tensor *const *operands, size_t count) {
    if (!workspace || bytes < needed) return "is missing or smaller";
    if ((uintptr_t)workspace % 16) return "is not aligned";
    const tmm_tensor memory = tmm_vector(workspace, operands[0]->device, TMM_U8, needed);
    if (tmm_check_tensor(&memory, "", NULL) != TMM_OK) return "ends past the last address";
    for (size_t i = 0; i < count; i++) {
        if (operands[i] && tmm_share_memory(&memory, operands[i])) return "overlaps an operand";
    }
    return NULL;
}
