/* Packing the fp8 format, from a checkpoint's codes and scales or by quantising. */
#include "cpu/formats/packed.h"
#include "error/fail.h"

typedef struct fp8_job {
    const tmm_weight *packed;
    tmm_dtype source;
} fp8_job;

static float choose_scale(const uint16_t *values, int64_t k, tmm_dtype dtype) {
    /* The bits of finite magnitudes are ordered as their values are. */
    const int16_t infinity = dtype == TMM_BF16 ? 0x7F80 : 0x7C00;
    int16_t largest = 0;
    for (int64_t j = 0; j < k; j++) {
        const int16_t magnitude = (int16_t)(values[j] & 0x7FFF);
        const int16_t finite = (int16_t)(magnitude < infinity ? magnitude : 0);
        largest = (int16_t)(finite > largest ? finite : largest);
    }
    const uint16_t bits = (uint16_t)largest;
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
    const fp8_job *const job = context;
    const tmm_weight *const packed = job->packed;
    const tmm_layout layout = layout_of(packed);
    const bool has_codes = job->source == TMM_F8_E4M3FN;
    const float scale = has_codes ? 1.0F : choose_scale(values, packed->k, job->source);
    if (!has_codes) *row_scales(packed, &layout, row) = scale;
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
        weave(packed_at(packed, row * layout.row_bytes + first), codes);
    }
    ((uint8_t *)packed_at(packed, layout.has_nan))[row] = has_nan;
}

tmm_status tmm_pack_fp8(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    fp8_job job = {packed, source->weight.dtype};
    TMM_TRY(tmm_visit_rows(packed, &source->weight, write_row, &job, err));
    if (source->scale.dtype == TMM_DTYPE_NONE) return TMM_OK;
    const tmm_layout layout = layout_of(packed);
    float *scale = packed_at(packed, layout.scales);
    for (int64_t i = 0; i < layout.scale_rows; i++) {
        for (int64_t j = 0; j < layout.scale_columns; j++) {
            *scale++ = load_float(&source->scale, offset_of(&source->scale, 0, i, j));
        }
    }
    return TMM_OK;
}
