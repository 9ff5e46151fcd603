/* Reading a packed weight back: the checks. Layouts belong to the backends. */
#include "error/fail.h"
#include "pack/check.h"
#include "pack/operand.h"
#include "tensor/layout.h"

static tmm_status check_out(const tmm_tensor *out, tmm_extents extents, const tmm_packed *packed,
                            tmm_error *err) {
    TMM_TRY(tmm_check_pack_operand(out, "out", packed, err));
    if (out->ndim != 2 || out->shape[0] != extents.rows || out->shape[1] != extents.columns) {
        const int64_t shape[] = {extents.rows, extents.columns};
        return TMM_FAIL(err, OPERAND_SHAPE, "out", tmm_shape_text(out).text,
                        tmm_extents_text(shape, 2).text);
    }
    if (out->flags & TMM_TENSOR_READ_ONLY) return TMM_FAIL(err, OUT_READ_ONLY);
    if (tmm_overlaps_itself(out)) {
        return TMM_FAIL(err, OUT_OVERLAPS_ITSELF, tmm_shape_text(out).text,
                        tmm_strides_text(out).text);
    }
    return TMM_OK;
}

static tmm_status check_rows(const tmm_tensor *rows, const tmm_packed *packed, tmm_error *err) {
    TMM_TRY(tmm_check_pack_operand(rows, "rows", packed, err));
    if (rows->dtype != TMM_I32 && rows->dtype != TMM_I64) {
        return TMM_FAIL(err, UNPACK_ARGUMENT, "rows of dtype", tmm_dtype_name(rows->dtype),
                        "int32 or int64");
    }
    if (rows->ndim != 1 || rows->shape[0] > TMM_MAX_EXTENT) {
        return TMM_FAIL(err, UNPACK_ARGUMENT, "rows of shape", tmm_shape_text(rows).text,
                        "a vector of at most 1073741824 indices");
    }
    for (int64_t i = 0; packed->device.type == TMM_CPU && i < rows->shape[0]; i++) {
        const int64_t offset = i * rows->strides[0];
        const int64_t row = rows->dtype == TMM_I32 ? ((const int32_t *)rows->data)[offset]
                                                   : ((const int64_t *)rows->data)[offset];
        if (row < 0 || row >= packed->n) return TMM_FAIL(err, UNPACK_ROW, i, row, packed->n);
    }
    return TMM_OK;
}

static tmm_status check_out_dtype(tmm_dtype dtype, const tmm_packed *packed, tmm_error *err) {
    const bool scaled = packed->format == TMM_FORMAT_FP8;
    const bool wide = dtype == TMM_BF16 || dtype == TMM_F16 || dtype == TMM_F32;
    if (dtype == packed->dtype || (scaled && wide)) return TMM_OK;
    return TMM_FAIL(
        err, UNPACK_ARGUMENT, "a result of dtype", tmm_dtype_name(dtype),
        scaled ? "float8_e4m3fn, bfloat16, float16 or float32" : tmm_dtype_name(packed->dtype));
}

tmm_status tmm_unpack(const tmm_tensor *out, const tmm_packed *packed, const tmm_tensor *rows,
                      void *stream, tmm_error *err) {
    const tmm_backend *backend;
    TMM_TRY(tmm_open_packed(&backend, packed, err));
    tmm_unpack_target target = {.count = packed->n, .stream = stream};
    if (rows) {
        TMM_TRY(check_rows(rows, packed, err));
        target.count = rows->shape[0];
        target.rows = (tmm_operand){rows->data, rows->dtype,
                                    .column_stride = tmm_matrix_operand(rows).row_stride};
    }
    TMM_TRY(check_out(out, (tmm_extents){target.count, packed->k}, packed, err));
    TMM_TRY(check_out_dtype(out->dtype, packed, err));
    if (rows && tmm_spans_overlap(tmm_byte_span(out), tmm_byte_span(rows))) {
        return TMM_FAIL(err, OUT_OVERLAPS_INPUT, "rows");
    }
    if (tmm_element_count(out) == 0) return TMM_OK;
    target.out = tmm_matrix_operand(out);
    const tmm_weight described = tmm_weight_of(packed);
    return backend->unpack(&described, &target, err);
}

tmm_status tmm_unpack_scale(const tmm_tensor *out, const tmm_packed *packed, void *stream,
                            tmm_error *err) {
    const tmm_backend *backend;
    TMM_TRY(tmm_open_packed(&backend, packed, err));
    if (packed->format != TMM_FORMAT_FP8) {
        return TMM_FAIL(err, UNPACK_ARGUMENT, "the scale of a weight whose format is",
                        tmm_format_name(packed->format), "fp8");
    }
    TMM_TRY(check_out(out, tmm_scale_extents(packed->scaling, packed->n, packed->k), packed, err));
    if (out->dtype != TMM_F32) {
        return TMM_FAIL(err, UNPACK_ARGUMENT, "a scale of dtype", tmm_dtype_name(out->dtype),
                        "float32");
    }
    if (tmm_element_count(out) == 0) return TMM_OK;
    const tmm_operand scale = tmm_matrix_operand(out);
    const tmm_weight described = tmm_weight_of(packed);
    return backend->unpack_part(&described, TMM_PART_SCALE, &scale, stream, err);
}
