/* The fp8 format. The rows of codes are followed by the fp32 scales, and by a byte for each row
 * that says whether it has a NaN code: that row's sums are NaN whatever x is, so the kernels need
 * not look for one. */
#include "cpu/formats/format.h"
#include "cpu/formats/visit.h"
#include "error/fail.h"

typedef struct layout {
    int64_t scale_rows, scale_columns;
    int64_t scales, has_nan; /* Offsets in bytes. */
} layout;

static layout layout_of(const tmm_weight *packed) {
    layout at = {packed->scaling == TMM_SCALE_PER_TENSOR ? 1 : packed->n, 1,
                 packed->n * encoded_row_bytes(packed, TMM_AS_E4M3), 0};
    if (packed->scaling == TMM_SCALE_PER_BLOCK) {
        at.scale_rows = ceil_div(packed->n, TMM_SCALE_BLOCK);
        at.scale_columns = ceil_div(packed->k, TMM_SCALE_BLOCK);
    }
    at.has_nan = at.scales + at.scale_rows * at.scale_columns * (int64_t)sizeof(float);
    return at;
}

static int64_t min_bytes(const tmm_weight *packed) { return layout_of(packed).has_nan + packed->n; }

/* The scales of one row: a single one, or one for each block of columns. */
static float *row_scales(const tmm_weight *packed, const layout *at, int64_t row) {
    float *const scales = packed_at(packed, at->scales);
    if (packed->scaling == TMM_SCALE_PER_TENSOR) return scales;
    if (packed->scaling == TMM_SCALE_PER_CHANNEL) return scales + row;
    return scales + row / TMM_SCALE_BLOCK * at->scale_columns;
}

typedef struct pack_job {
    const tmm_weight *packed;
    tmm_dtype source;
} pack_job;

static float choose_scale(const uint16_t *values, int64_t k, tmm_dtype dtype) {
    const uint16_t bits = tmm_largest_finite(values, k, dtype);
    const float scale = (dtype == TMM_BF16 ? widen_bf16(bits) : widen_f16(bits)) / E4M3_MAX;
    return scale == 0.0F ? 1.0F : scale;
}

static void quantize(uint8_t *codes, const uint16_t *values, int64_t count, tmm_dtype dtype,
                     float scale) {
    float wide[TMM_STEP];
    widen_all(wide, values, count, dtype);
    for (int64_t i = 0; i < count; i++) {
        const uint8_t code = narrow_e4m3(wide[i] / scale);
        codes[i] = fabsf(wide[i]) < INFINITY ? code : E4M3_NAN;
    }
}

static void write_row(void *context, int64_t row, const void *values) {
    const pack_job *const job = context;
    const tmm_weight *const packed = job->packed;
    const layout at = layout_of(packed);
    const bool has_codes = job->source == TMM_F8_E4M3FN;
    const float scale = has_codes ? 1.0F : choose_scale(values, packed->k, job->source);
    if (!has_codes) *row_scales(packed, &at, row) = scale;
    uint8_t *const steps = encoded_step(packed, TMM_AS_E4M3, row, 0);
    uint8_t has_nan = 0;
    for (int64_t first = 0; first < packed->k; first += TMM_STEP) {
        const int64_t count = min64(TMM_STEP, packed->k - first);
        uint8_t codes[TMM_STEP] = {0};
        if (has_codes) {
            memcpy(codes, (const uint8_t *)values + first, (size_t)count);
        } else {
            quantize(codes, (const uint16_t *)values + first, count, job->source, scale);
        }
        for (int i = 0; i < TMM_STEP; i++) has_nan |= (codes[i] & E4M3_NAN) == E4M3_NAN;
        weave(steps + first, codes);
    }
    ((uint8_t *)packed_at(packed, at.has_nan))[row] = has_nan;
}

static tmm_status pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    pack_job job = {packed, source->weight.dtype};
    TMM_TRY(tmm_visit_rows(&source->weight, packed->n, packed->k, write_row, &job, err));
    if (source->scale.dtype == TMM_DTYPE_NONE) return TMM_OK;
    const layout at = layout_of(packed);
    float *scale = packed_at(packed, at.scales);
    for (int64_t i = 0; i < at.scale_rows; i++) {
        for (int64_t j = 0; j < at.scale_columns; j++) {
            *scale++ = load_float(&source->scale, offset_of(&source->scale, 0, i, j));
        }
    }
    return TMM_OK;
}

static void read_codes(void *codes, const tmm_weight *packed, int64_t row, int64_t first,
                       int64_t count) {
    const uint8_t *const steps = encoded_step(packed, TMM_AS_E4M3, row, first);
    for (int64_t j = 0; j < count; j += TMM_STEP) unweave((uint8_t *)codes + j, steps + j);
}

static void read_values(float *values, const tmm_weight *packed, int64_t row, int64_t first,
                        int64_t count) {
    const layout at = layout_of(packed);
    const float *const scales = row_scales(packed, &at, row);
    uint8_t codes[TMM_READ_WIDTH];
    read_codes(codes, packed, row, first, count);
    for (int64_t j = 0; j < count; j += TMM_STEP) {
        const float scale =
            scales[packed->scaling == TMM_SCALE_PER_BLOCK ? (first + j) / TMM_SCALE_BLOCK : 0];
        for (int i = 0; i < TMM_STEP; i++) values[j + i] = widen_e4m3(codes[j + i]) * scale;
    }
}

static void unpack_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out) {
    (void)part;
    const layout at = layout_of(packed);
    for (int64_t i = 0; i < at.scale_rows && at.scale_columns > 0; i++) {
        const float *const scales = packed_at(packed, at.scales);
        store_floats(out, offset_of(out, 0, i, 0), scales + i * at.scale_columns, at.scale_columns);
    }
}

static void start_tile(tmm_row_tile *tile, const tmm_weight *packed, const int64_t *rows,
                       int64_t column) {
    (void)column;
    if (packed->scaling != TMM_SCALE_PER_BLOCK) return;
    const layout at = layout_of(packed);
    for (int r = 0; r < TMM_TILE; r++) tile->scales[r] = row_scales(packed, &at, rows[r]);
}

static void scale_sums(float *sums, const tmm_weight *packed, int64_t first, int64_t count,
                       const tmm_kernels *kernels) {
    const layout at = layout_of(packed);
    const uint8_t *const has_nan = packed_at(packed, at.has_nan + first);
    for (int64_t j = 0; j < count; j++) {
        const float scale =
            packed->scaling == TMM_SCALE_PER_BLOCK ? 1.0F : *row_scales(packed, &at, first + j);
        sums[j] = sums[j] * kernels->e4m3_gain * (has_nan[j] ? NAN : scale);
    }
}

const tmm_cpu_format tmm_cpu_fp8 = {
    .encoding = TMM_AS_E4M3,
    .min_bytes = min_bytes,
    .pack = pack,
    .read_codes = read_codes,
    .read_values = read_values,
    .unpack_part = unpack_part,
    .start_tile = start_tile,
    .scale_sums = scale_sums,
};
