/* Unpacking: a format's readers give pieces of a row, and these put them in their columns. */
#include "cpu/common/gather.h"
#include "cpu/formats/bands.h"
#include "cpu/formats/pack.h"
#include "cpu/threads/threads.h"

#define WEIGHTS_PER_RANGE 65536

void tmm_read_values(float *values, const tmm_weight *packed, int64_t row, int64_t first,
                     int64_t count) {
    const tmm_cpu_format *const format = cpu_format_of(packed);
    if (format->read_values) {
        format->read_values(values, packed, row, first, count);
        return;
    }
    uint16_t bits[TMM_READ_WIDTH];
    format->read_codes(bits, packed, row, first, count);
    widen_all(values, bits, count, packed->dtype);
}

typedef struct unpack_job {
    const tmm_weight *packed;
    const tmm_unpack_target *target;
    const int32_t *order;
} unpack_job;

/* Places [first, first + count) of a packed row, and the row of `out` that they go to. */
typedef struct piece {
    int64_t row, out_row, first, count;
} piece;

static int64_t source_row(const tmm_operand *rows, int64_t index) {
    if (rows->dtype == TMM_I32) return ((const int32_t *)rows->data)[index * rows->column_stride];
    if (rows->dtype == TMM_I64) return ((const int64_t *)rows->data)[index * rows->column_stride];
    return index;
}

static void unpack_values(const unpack_job *job, piece part) {
    const tmm_operand *const out = &job->target->out;
    float values[TMM_READ_WIDTH];
    tmm_read_values(values, job->packed, part.row, part.first, part.count);
    if (!job->order) {
        store_floats(out, offset_of(out, 0, part.out_row, part.first), values, part.count);
        return;
    }
    for (int64_t j = 0; j < part.count; j++) {
        const int64_t column = column_at(job->order, part.first + j, job->packed->k);
        store_float(out, offset_of(out, 0, part.out_row, column), values[j]);
    }
}

static void unpack_codes(const unpack_job *job, piece part) {
    const tmm_operand *const out = &job->target->out;
    const int64_t size = (int64_t)tmm_dtype_size(out->dtype);
    uint16_t codes[TMM_READ_WIDTH];
    cpu_format_of(job->packed)->read_codes(codes, job->packed, part.row, part.first, part.count);
    uint8_t *const row = (uint8_t *)out->data + offset_of(out, 0, part.out_row, 0) * size;
    if (!job->order && out->column_stride == 1) {
        memcpy(row + part.first * size, codes, (size_t)(part.count * size));
        return;
    }
    for (int64_t j = 0; j < part.count; j++) {
        const int64_t column = column_at(job->order, part.first + j, job->packed->k);
        copy_element(row + column * out->column_stride * size, (uint8_t *)codes + j * size, size);
    }
}

static void unpack_nibbles(const unpack_job *job, piece part) {
    const tmm_operand *const out = &job->target->out;
    const int64_t k = job->packed->k;
    const int64_t stride = out->column_stride;
    uint8_t codes[TMM_READ_WIDTH];
    cpu_format_of(job->packed)->read_codes(codes, job->packed, part.row, part.first, part.count);
    uint8_t *const row = (uint8_t *)out->data + offset_of(out, 0, part.out_row, 0);
    if (!job->order) {
        if (part.count % 2) codes[part.count] = 0;
        for (int64_t j = 0; j < ceil_div(part.count, 2); j++) {
            row[(part.first / 2 + j) * stride] = (uint8_t)(codes[2 * j] | codes[2 * j + 1] << 4);
        }
        return;
    }
    if (part.first == 0) {
        for (int64_t j = 0; j < ceil_div(k, 2); j++) row[j * stride] = 0;
    }
    for (int64_t j = 0; j < part.count; j++) {
        const int64_t column = column_at(job->order, part.first + j, k);
        row[column / 2 * stride] |= (uint8_t)(codes[j] << column % 2 * 4);
    }
}

static void unpack_rows(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const unpack_job *const job = context;
    const tmm_weight *const packed = job->packed;
    const tmm_band_codes *const codes = cpu_format_of(packed)->codes;
    void (*unpack)(const unpack_job *, piece) = unpack_values;
    if (job->target->out.dtype == packed->dtype) {
        unpack = codes && codes->bits == 4 ? unpack_nibbles : unpack_codes;
    }
    for (int64_t i = begin; i < end; i++) {
        const int64_t row = source_row(&job->target->rows, i);
        for (int64_t first = 0; first < packed->k; first += TMM_READ_WIDTH) {
            unpack(job, (piece){row, i, first, min64(TMM_READ_WIDTH, packed->k - first)});
        }
    }
}

tmm_status tmm_cpu_unpack(const tmm_weight *packed, const tmm_unpack_target *target,
                          tmm_error *err) {
    (void)err;
    unpack_job job = {packed, target, tmm_column_order(packed)};
    tmm_parallel_for(tmm_thread_count(), target->count, ceil_div(WEIGHTS_PER_RANGE, packed->k),
                     unpack_rows, &job);
    return TMM_OK;
}

tmm_status tmm_cpu_unpack_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out,
                               void *stream, tmm_error *err) {
    (void)stream, (void)err;
    cpu_format_of(packed)->unpack_part(packed, part, out);
    return TMM_OK;
}
