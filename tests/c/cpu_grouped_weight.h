/* Random weights in the formats with scale groups, beside the values that they stand for. */
#ifndef TMM_TESTS_CPU_GROUPED_WEIGHT_H
#define TMM_TESTS_CPU_GROUPED_WEIGHT_H

#include "cpu_fixture.h"

typedef struct grouped_weight {
    tmm_weight packed;
    matrix codes, scale, zero, row_scale; /* The last two are filled even where they go unused. */
    int32_t *order, *group_of;
} grouped_weight;

static inline bool has_nibbles(const tmm_weight *packed) {
    return packed->format != TMM_FORMAT_INT8;
}

static inline bool has_integers(const tmm_weight *packed) {
    return packed->format == TMM_FORMAT_INT4 || packed->format == TMM_FORMAT_INT8;
}

/* One of the forms that the format takes, without data. */
static inline tmm_weight any_form(tmm_format format, int64_t n, int64_t k) {
    tmm_weight form = {.n = n,
                       .k = k,
                       .device = {TMM_CPU, 0},
                       .format = format,
                       .dtype = TMM_U8,
                       .scaling = TMM_SCALE_PER_GROUP};
    if (has_integers(&form)) {
        form.group_size = PICK(32, 64, 96, 128, 160, round_up(k + !k, 32));
        form.scale_dtype = (tmm_dtype)PICK(TMM_BF16, TMM_F16, TMM_F32);
        form.zero = (tmm_zero)random_below(TMM_ZERO_OFFSET + 1);
        form.flags = random_below(4) == 0 ? TMM_HAS_GROUP_INDEX : 0;
        if (format == TMM_FORMAT_INT8 && random_below(2)) form.dtype = TMM_I8;
    } else {
        form.group_size = format == TMM_FORMAT_MXFP4 ? 32 : 16;
        form.scale_dtype = format == TMM_FORMAT_MXFP4 ? TMM_F8_E8M0FNU : TMM_F8_E4M3FN;
    }
    return form;
}

static inline matrix random_bytes(matrix blank, int64_t bound) {
    for (int64_t i = 0; i < element_count(&blank); i++) {
        *(uint8_t *)element(&blank, i) = (uint8_t)random_below(bound);
    }
    return blank;
}

static inline float positive_power_of_two(void) { return 0.5F * (float)PICK(1, 2, 4); }

/* Not yet packed. Scales are powers of two, so that sums with small integers are exact. */
static inline grouped_weight new_grouped_weight(tmm_weight form) {
    const int64_t n = form.n, k = form.k, groups = ceil_div(k, form.group_size);
    const bool nibbles = has_nibbles(&form);
    grouped_weight made = {.packed = form};
    made.codes = random_bytes(
        new_matrix(form.dtype, 1, n, nibbles ? ceil_div(k, 2) : k, any_arrangement()), 256);
    for (int64_t row = 1; nibbles && k % 2 && row <= n; row++) {
        *(uint8_t *)element(&made.codes, row * made.codes.columns - 1) &= 15;
    }
    made.scale = filled(new_matrix(form.scale_dtype, 1, n, groups, any_arrangement()),
                        positive_power_of_two);
    made.zero =
        form.zero == TMM_ZERO_OFFSET
            ? filled(new_matrix(form.scale_dtype, 1, n, groups, any_arrangement()), small_integer)
            : random_bytes(new_matrix(form.dtype, 1, n, groups, any_arrangement()),
                           nibbles ? 17 : 256);
    made.row_scale = filled(new_matrix(TMM_F32, 1, n, 1, any_arrangement()), positive_power_of_two);
    made.order = calloc(2 * (size_t)k + 1, sizeof(int32_t));
    CHECK(made.order);
    made.group_of = made.order + k;
    for (int32_t place = 0; place < k; place++) {
        const int64_t other = form.flags ? random_below(place + 1) : place;
        made.order[place] = made.order[other], made.order[other] = place;
    }
    for (int64_t place = 0; place < k; place++) {
        made.group_of[made.order[place]] = (int32_t)(place / form.group_size);
    }
    return made;
}

static inline void pack_grouped_weight(grouped_weight *weight) {
    tmm_pack_source source = {.weight = weight->codes.view, .scale = weight->scale.view};
    if (weight->packed.zero) source.zero = weight->zero.view;
    if (weight->packed.format == TMM_FORMAT_NVFP4) source.row_scale = weight->row_scale.view;
    if (weight->packed.flags) source.order = weight->order;
    weight->packed = packed_from(weight->packed, &source);
}

static inline int byte_at(const matrix *of, int64_t index) {
    const uint8_t byte = *(const uint8_t *)element(of, index);
    return of->view.dtype == TMM_I8 && byte >= 128 ? byte - 256 : byte;
}

/* The definition, from weight.h. */
static inline float grouped_value(const grouped_weight *weight, int64_t row, int64_t column) {
    static const float e2m1[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    const tmm_weight *const packed = &weight->packed;
    const int64_t group = row * weight->scale.columns + weight->group_of[column];
    const float scale = value_at(&weight->scale, group);
    const int64_t first = row * weight->codes.columns;
    const int code = has_nibbles(packed)
                         ? byte_at(&weight->codes, first + column / 2) >> column % 2 * 4 & 15
                         : byte_at(&weight->codes, first + column);
    if (!has_integers(packed)) {
        const float value = (code & 8 ? -scale : scale) * e2m1[code & 7];
        return packed->format == TMM_FORMAT_NVFP4 ? value * value_at(&weight->row_scale, row)
                                                  : value;
    }
    if (packed->zero == TMM_ZERO_OFFSET)
        return fmaf((float)code, scale, value_at(&weight->zero, group));
    int zero = has_nibbles(packed) ? 8 : packed->dtype == TMM_U8 ? 128 : 0;
    if (packed->zero == TMM_ZERO_INTEGER) zero = byte_at(&weight->zero, group);
    return (float)(code - zero) * scale;
}

static inline void release_grouped_weight(const grouped_weight *old) {
    release(&old->codes), release(&old->scale), release(&old->zero), release(&old->row_scale);
    free(old->order), free(old->packed.data);
}

#endif
