#include "pack/operand.h"

#include "error/fail.h"
#include "tensor/layout.h"

static int64_t pieces_in(int64_t extent, int64_t size) { return (extent + size - 1) / size; }

tmm_extents tmm_scale_extents(const tmm_weight *packed, tmm_scaling scaling) {
    switch (scaling) {
        case TMM_SCALE_PER_CHANNEL:
            return (tmm_extents){packed->n, 1};
        case TMM_SCALE_PER_BLOCK:
            return (tmm_extents){pieces_in(packed->n, TMM_SCALE_BLOCK),
                                 pieces_in(packed->k, TMM_SCALE_BLOCK)};
        case TMM_SCALE_PER_GROUP:
            return (tmm_extents){packed->n, pieces_in(packed->k, packed->group_size)};
        default:
            return (tmm_extents){1, 1};
    }
}

const char *tmm_part_name(tmm_part part) {
    static const char *const names[TMM_PART_COUNT] = {[TMM_PART_SCALE] = "scale",
                                                      [TMM_PART_ZERO] = "zero",
                                                      [TMM_PART_OFFSET] = "offset",
                                                      [TMM_PART_ROW_SCALE] = "row_scale",
                                                      [TMM_PART_GROUP_INDEX] = "group_index"};
    return (size_t)part < TMM_PART_COUNT ? names[part] : "unknown part";
}

static tmm_tensor outline(const tmm_weight *packed, tmm_dtype dtype, int32_t ndim,
                          tmm_extents extents) {
    tmm_tensor tensor = {.device = packed->device, .dtype = dtype};
    if (packed->experts) tensor.shape[tensor.ndim++] = packed->experts;
    tensor.shape[tensor.ndim++] = extents.rows;
    if (ndim == 2) tensor.shape[tensor.ndim++] = extents.columns;
    return tensor;
}

static tmm_dtype part_dtype(const tmm_weight *packed, tmm_part part) {
    const tmm_set optional = tmm_format_of(packed->format)->optional_parts;
    switch (part) {
        case TMM_PART_SCALE:
            return packed->scale_dtype;
        case TMM_PART_ZERO:
            return packed->zero == TMM_ZERO_INTEGER ? packed->dtype : TMM_DTYPE_NONE;
        case TMM_PART_OFFSET:
            return packed->zero == TMM_ZERO_OFFSET ? packed->scale_dtype : TMM_DTYPE_NONE;
        case TMM_PART_ROW_SCALE:
            return tmm_is_in(optional, part) ? TMM_F32 : TMM_DTYPE_NONE;
        case TMM_PART_GROUP_INDEX:
            return packed->flags & TMM_HAS_GROUP_INDEX ? TMM_I32 : TMM_DTYPE_NONE;
        default:
            return TMM_DTYPE_NONE;
    }
}

tmm_tensor tmm_part_outline(const tmm_weight *packed, tmm_part part) {
    const tmm_dtype dtype = part_dtype(packed, part);
    if (part == TMM_PART_ROW_SCALE) return outline(packed, dtype, 1, (tmm_extents){packed->n, 1});
    if (part == TMM_PART_GROUP_INDEX) return outline(packed, dtype, 1, (tmm_extents){packed->k, 1});
    return outline(packed, dtype, 2, tmm_scale_extents(packed, packed->scaling));
}

tmm_tensor tmm_rows_outline(const tmm_weight *packed, int64_t count, tmm_dtype dtype) {
    const int64_t code_columns = tmm_code_columns(tmm_format_of(packed->format), packed->k);
    const int64_t columns = dtype == packed->dtype ? code_columns : packed->k;
    return outline(packed, dtype, 2, (tmm_extents){count, columns});
}

tmm_status tmm_check_pack_operand(const tmm_tensor *tensor, const char *name,
                                  const tmm_weight *packed, tmm_error *err) {
    TMM_TRY(tmm_check_tensor(tensor, name, err));
    if (!tmm_same_device(tensor->device, packed->device)) {
        return TMM_FAIL(err, DEVICE_MISMATCH, name, tmm_device_text(tensor->device).text,
                        "the packed weight", tmm_device_text(packed->device).text);
    }
    if (!tmm_is_aligned(tensor) && tmm_element_count(tensor)) {
        return TMM_FAIL(err, UNALIGNED_ELEMENTS, name, (int64_t)tmm_dtype_size(tensor->dtype),
                        tmm_dtype_name(tensor->dtype));
    }
    const tmm_tensor bytes = tmm_packed_bytes(packed);
    if (tmm_spans_overlap(tmm_byte_span(tensor), tmm_byte_span(&bytes))) {
        return TMM_FAIL(err, PACK_OVERLAP, name);
    }
    return TMM_OK;
}

/* A stride that is never stepped along may hold anything, so it is replaced. */
static int64_t stride_along(const tmm_tensor *tensor, int32_t axis) {
    const bool stepped =
        axis < tensor->ndim && tensor->shape[axis] > 1 && tmm_element_count(tensor) > 0;
    return stepped ? tensor->strides[axis] : 0;
}

tmm_operand tmm_matrix_operand(const tmm_tensor *tensor, bool is_stack) {
    return (tmm_operand){.data = tensor->data,
                         .dtype = tensor->dtype,
                         .batch_stride = is_stack ? stride_along(tensor, 0) : 0,
                         .row_stride = stride_along(tensor, is_stack),
                         .column_stride = stride_along(tensor, is_stack + 1)};
}

tmm_operand tmm_operand_of_expert(tmm_operand operand, int64_t expert) {
    const int64_t bytes = expert * operand.batch_stride * (int64_t)tmm_dtype_size(operand.dtype);
    if (bytes) operand.data = (char *)operand.data + bytes;
    operand.batch_stride = 0;
    return operand;
}
