/* Integer helpers, and loading and storing the elements of an operand as fp32. */
#ifndef TMM_CPU_NUMBERS_H
#define TMM_CPU_NUMBERS_H

#include <math.h>
#include <string.h>

#include "backend/backend.h"
#include "format/small_floats.h"

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* From bf16 or fp16. */
static inline void widen_all(float *wide, const uint16_t *values, int64_t count, tmm_dtype dtype) {
    if (dtype == TMM_BF16) {
        for (int64_t i = 0; i < count; i++) wide[i] = widen_bf16(values[i]);
    } else {
        for (int64_t i = 0; i < count; i++) wide[i] = widen_f16(values[i]);
    }
}

static inline int64_t offset_of(const tmm_operand *operand, int64_t batch, int64_t row,
                                int64_t column) {
    return batch * operand->batch_stride + row * operand->row_stride +
           column * operand->column_stride;
}

static inline float load_float(const tmm_operand *operand, int64_t offset) {
    switch (operand->dtype) {
        case TMM_BF16:
            return widen_bf16(((const uint16_t *)operand->data)[offset]);
        case TMM_F16:
            return widen_f16(((const uint16_t *)operand->data)[offset]);
        case TMM_F8_E4M3FN:
            return widen_e4m3(((const uint8_t *)operand->data)[offset]);
        case TMM_F8_E8M0FNU:
            return widen_e8m0(((const uint8_t *)operand->data)[offset]);
        default:
            return ((const float *)operand->data)[offset];
    }
}

static inline void store_float(const tmm_operand *operand, int64_t offset, float value) {
    switch (operand->dtype) {
        case TMM_BF16:
            ((uint16_t *)operand->data)[offset] = narrow_bf16(value);
            break;
        case TMM_F16:
            ((uint16_t *)operand->data)[offset] = narrow_f16(value);
            break;
        default:
            ((float *)operand->data)[offset] = value;
    }
}

/* These move part of a row, with loops that the compiler vectorises where it is contiguous. */
static inline void load_floats(float *values, const tmm_operand *operand, int64_t offset,
                               int64_t count) {
    if (operand->column_stride == 1 && (operand->dtype == TMM_BF16 || operand->dtype == TMM_F16)) {
        widen_all(values, (const uint16_t *)operand->data + offset, count, operand->dtype);
    } else if (operand->column_stride == 1 && operand->dtype == TMM_F32) {
        memcpy(values, (const float *)operand->data + offset, (size_t)count * sizeof *values);
    } else {
        for (int64_t i = 0; i < count; i++) {
            values[i] = load_float(operand, offset + i * operand->column_stride);
        }
    }
}

static inline void store_floats(const tmm_operand *operand, int64_t offset, const float *values,
                                int64_t count) {
    if (operand->column_stride != 1) {
        for (int64_t i = 0; i < count; i++) {
            store_float(operand, offset + i * operand->column_stride, values[i]);
        }
    } else if (operand->dtype == TMM_F32) {
        memcpy((float *)operand->data + offset, values, (size_t)count * sizeof *values);
    } else if (operand->dtype == TMM_BF16) {
        uint16_t *const out = (uint16_t *)operand->data + offset;
        for (int64_t i = 0; i < count; i++) out[i] = narrow_bf16(values[i]);
    } else {
        uint16_t *const out = (uint16_t *)operand->data + offset;
        for (int64_t i = 0; i < count; i++) out[i] = narrow_f16(values[i]);
    }
}

#endif
