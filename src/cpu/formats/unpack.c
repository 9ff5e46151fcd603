/* Reading packed weights in portable C, for tmm_unpack and the reference loop. */
#include "cpu/formats/packed.h"
#include "cpu/threads/threads.h"

#define WEIGHTS_PER_RANGE 65536

tmm_row_reader tmm_start_row(const tmm_weight *packed, int64_t row) {
    const tmm_layout layout = layout_of(packed);
    tmm_row_reader reader = {.packed = packed, .step = packed_at(packed, row * layout.row_bytes)};
    if (packed->format == TMM_FORMAT_FP8) reader.scales = row_scales(packed, &layout, row);
    if (packed->format == TMM_FORMAT_LOSSLESS) {
        const uint32_t *const starts = packed_at(packed, layout.starts);
        const uint32_t *const exceptions = packed_at(packed, layout.exceptions);
        reader.patterns = ((const tmm_patterns *)packed_at(packed, layout.patterns))[row];
        reader.exception = exceptions + starts[row];
        reader.exceptions_end = exceptions + starts[row + 1];
    }
    return reader;
}

static void decode_step(uint16_t *values, const uint8_t *step, tmm_patterns patterns) {
    uint8_t low[TMM_STEP];
    uint8_t codes[TMM_STEP];
    uint8_t woven_codes[TMM_STEP];
    for (int i = 0; i < TMM_STEP / 2; i++) {
        woven_codes[i] = step[TMM_STEP + i] & 15;
        woven_codes[TMM_STEP / 2 + i] = step[TMM_STEP + i] >> 4;
    }
    unweave(low, step);
    unweave(codes, woven_codes);
    for (int i = 0; i < TMM_STEP; i++) {
        const uint8_t place = codes[i] & 7;
        const uint8_t pattern = place < TMM_WINDOW ? patterns.window + place : patterns.extra;
        values[i] = (uint16_t)((uint8_t)(pattern | (codes[i] & 8) << 4) << 8 | low[i]);
    }
}

/* Writes the next step's elements, of the packed weight's dtype. */
static void read_bits(tmm_row_reader *reader, void *bits) {
    if (reader->packed->format == TMM_FORMAT_FP8) {
        unweave(bits, reader->step);
        reader->step += TMM_STEP;
    } else if (reader->packed->format == TMM_FORMAT_LOSSLESS) {
        decode_step(bits, reader->step, reader->patterns);
        reader->exception = patch(bits, reader->column, reader->column + TMM_STEP,
                                  reader->exception, reader->exceptions_end);
        reader->step += TMM_LOSSLESS_STEP_BYTES;
    } else {
        memcpy(bits, reader->step, TMM_STEP * sizeof(uint16_t));
        reader->step += TMM_STEP * sizeof(uint16_t);
    }
    reader->column += TMM_STEP;
}

void tmm_read_step(tmm_row_reader *reader, float *values) {
    const tmm_weight *const packed = reader->packed;
    const int64_t block =
        packed->scaling == TMM_SCALE_PER_BLOCK ? reader->column / TMM_SCALE_BLOCK : 0;
    uint16_t bits[TMM_STEP];
    read_bits(reader, bits);
    if (!reader->scales) {
        widen_all(values, bits, TMM_STEP, packed->dtype);
        return;
    }
    const float scale = reader->scales[block];
    for (int i = 0; i < TMM_STEP; i++) values[i] = widen_e4m3(((const uint8_t *)bits)[i]) * scale;
}

typedef struct unpack_job {
    const tmm_weight *packed;
    const tmm_unpack_target *target;
} unpack_job;

static int64_t source_row(const tmm_operand *rows, int64_t index) {
    if (rows->dtype == TMM_I32) return ((const int32_t *)rows->data)[index * rows->column_stride];
    if (rows->dtype == TMM_I64) return ((const int64_t *)rows->data)[index * rows->column_stride];
    return index;
}

static void copy_step(tmm_row_reader *reader, const tmm_operand *out, int64_t offset,
                      int64_t count) {
    const bool is_wide = out->dtype != TMM_F8_E4M3FN;
    if (out->column_stride == 1 && count == TMM_STEP) {
        read_bits(reader, (char *)out->data + offset * (is_wide ? 2 : 1));
        return;
    }
    uint16_t bits[TMM_STEP];
    read_bits(reader, bits);
    for (int64_t j = 0; j < count; j++, offset += out->column_stride) {
        if (is_wide) {
            ((uint16_t *)out->data)[offset] = bits[j];
        } else {
            ((uint8_t *)out->data)[offset] = ((const uint8_t *)bits)[j];
        }
    }
}

static void unpack_rows(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const unpack_job *const job = context;
    const tmm_weight *const packed = job->packed;
    const tmm_operand *const out = &job->target->out;
    for (int64_t i = begin; i < end; i++) {
        tmm_row_reader reader = tmm_start_row(packed, source_row(&job->target->rows, i));
        for (int64_t first = 0; first < packed->k; first += TMM_STEP) {
            const int64_t count = min64(TMM_STEP, packed->k - first);
            if (out->dtype == packed->dtype) {
                copy_step(&reader, out, offset_of(out, 0, i, first), count);
            } else {
                float values[TMM_STEP];
                tmm_read_step(&reader, values);
                store_floats(out, offset_of(out, 0, i, first), values, count);
            }
        }
    }
}

tmm_status tmm_cpu_unpack(const tmm_weight *packed, const tmm_unpack_target *target,
                          tmm_error *err) {
    (void)err;
    unpack_job job = {packed, target};
    tmm_parallel_for(tmm_thread_count(), target->count, ceil_div(WEIGHTS_PER_RANGE, packed->k),
                     unpack_rows, &job);
    return TMM_OK;
}

tmm_status tmm_cpu_unpack_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out,
                               void *stream, tmm_error *err) {
    (void)part, (void)stream, (void)err;
    const tmm_layout layout = layout_of(packed);
    for (int64_t i = 0; i < layout.scale_rows && layout.scale_columns > 0; i++) {
        const float *const scales = packed_at(packed, layout.scales);
        store_floats(out, offset_of(out, 0, i, 0), scales + i * layout.scale_columns,
                     layout.scale_columns);
    }
    return TMM_OK;
}
