/* Reading a packed weight back: the checks. Layouts belong to the backends. */
#include "error/fail.h"
#include "pack/lock.h"
#include "pack/operand.h"
#include "tensor/layout.h"

/* `out` has passed tmm_check_pack_operand. */
static tmm_status check_out(const tmm_tensor *out, const tmm_tensor *expected, tmm_error *err) {
    TMM_TRY(tmm_check_extents(out, "out", expected->shape, expected->ndim, err));
    return tmm_check_writable(out, err);
}

static tmm_status check_rows(const tmm_tensor *rows, const tmm_weight *packed, tmm_error *err) {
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

static tmm_status check_out_dtype(const char *what, tmm_dtype dtype, tmm_set dtypes,
                                  tmm_error *err) {
    if (tmm_is_in(dtypes, dtype)) return TMM_OK;
    return TMM_FAIL(err, UNPACK_ARGUMENT, what, tmm_dtype_name(dtype),
                    tmm_dtypes_text(dtypes).text);
}

tmm_status tmm_weight_unpack(const tmm_tensor *out, const tmm_weight *given, const tmm_tensor *rows,
                             void *stream, tmm_error *err) {
    tmm_weight packed;
    const tmm_backend *backend;
    TMM_TRY(tmm_open_packed(&packed, &backend, given, err));
    tmm_unpack_target target = {.count = packed.n, .stream = stream};
    if (rows) {
        TMM_TRY(check_rows(rows, &packed, err));
        target.count = rows->shape[0];
        target.rows = (tmm_operand){rows->data, rows->dtype,
                                    .column_stride = tmm_matrix_operand(rows, false).row_stride};
    }
    TMM_TRY(tmm_check_pack_operand(out, "out", &packed, err));
    const tmm_set of_values = tmm_format_of(packed.format)->is_lossy ? TMM_WIDE_FLOATS : 0;
    TMM_TRY(
        check_out_dtype("a result of dtype", out->dtype, TMM_ONLY(packed.dtype) | of_values, err));
    const tmm_tensor expected = tmm_rows_outline(&packed, target.count, out->dtype);
    TMM_TRY(check_out(out, &expected, err));
    if (rows && tmm_spans_overlap(tmm_byte_span(out), tmm_byte_span(rows))) {
        return TMM_FAIL(err, OUT_OVERLAPS_INPUT, "rows");
    }
    if (tmm_element_count(out) == 0) return TMM_OK;

    const tmm_operand all = tmm_matrix_operand(out, packed.experts > 0);
    tmm_status status = TMM_OK;
    tmm_begin_reading(packed.device);
    for (int64_t expert = 0; status == TMM_OK && expert < tmm_matrix_count(&packed); expert++) {
        const tmm_weight matrix = tmm_expert_of(&packed, expert);
        target.out = tmm_operand_of_expert(all, expert);
        status = backend->unpack(&matrix, &target, err);
    }
    tmm_end_reading(packed.device);
    return status;
}

tmm_status tmm_weight_part(const tmm_tensor *out, const tmm_weight *given, tmm_part part,
                           void *stream, tmm_error *err) {
    tmm_weight packed;
    const tmm_backend *backend;
    TMM_TRY(tmm_open_packed(&packed, &backend, given, err));
    const tmm_tensor expected = tmm_part_outline(&packed, part);
    if (!expected.dtype) {
        return TMM_FAIL(err, UNPACK_ARGUMENT, "the part", tmm_part_name(part),
                        "one that the weight was packed with");
    }
    TMM_TRY(tmm_check_pack_operand(out, "out", &packed, err));
    TMM_TRY(check_out(out, &expected, err));
    TMM_TRY(check_out_dtype("a part of dtype", out->dtype, TMM_ONLY(expected.dtype), err));
    if (tmm_element_count(out) == 0) return TMM_OK;

    const tmm_operand all = tmm_matrix_operand(out, packed.experts > 0);
    tmm_status status = TMM_OK;
    tmm_begin_reading(packed.device);
    for (int64_t expert = 0; status == TMM_OK && expert < tmm_matrix_count(&packed); expert++) {
        const tmm_weight matrix = tmm_expert_of(&packed, expert);
        const tmm_operand target = tmm_operand_of_expert(all, expert);
        status = backend->unpack_part(&matrix, part, &target, stream, err);
    }
    tmm_end_reading(packed.device);
    return status;
}
