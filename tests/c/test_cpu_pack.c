/* The CPU's packed formats: what goes in comes out, in how many bits. */
#include "cpu_grouped_weight.h"
#include "format/rounding.h"

static void unpack_into(const matrix *out, const tmm_weight *packed, const tmm_operand *rows) {
    tmm_unpack_target target = {.out = out->view, .count = out->rows};
    if (rows) target.rows = *rows;
    CHECK(tmm_cpu_backend()->unpack(packed, &target, NULL) == TMM_OK);
}

static void check_holds(const tmm_weight *packed, const matrix *weight) {
    const matrix back = new_matrix(packed->dtype, 1, packed->n, packed->k, any_arrangement());
    if (element_count(&back) > 0) unpack_into(&back, packed, NULL);
    CHECK(same_bits(&back, weight));
    release(&back);
}

static matrix trained_weight(int64_t n, int64_t k) {
    return filled(new_matrix(TMM_BF16, 1, n, k, DENSE), weight_like);
}

static void test_every_shape_and_stride_comes_back(void) {
    for (int round = 0; round < 150; round++) {
        const tmm_format format = (tmm_format)(TMM_FORMAT_TILED + round % 3);
        const bool is_fp8 = format == TMM_FORMAT_FP8;
        const matrix weight =
            filled(new_matrix(is_fp8 ? TMM_F8_E4M3FN : TMM_BF16, 1, PICK(0, 1, 7, 33, 300),
                              PICK(0, 1, 63, 64, 65, 700), any_arrangement()),
                   weight_like);
        const matrix scale = filled(new_matrix(TMM_F16, 1, 1, 1, DENSE), weight_like);
        const tmm_weight packed = new_packed(format, &weight, is_fp8 ? &scale : NULL,
                                             is_fp8 ? TMM_SCALE_PER_TENSOR : TMM_SCALE_NONE);
        CHECK(packed.format == format);
        check_holds(&packed, &weight);
        free(packed.data), release(&weight), release(&scale);
    }
}

static void test_lossless_keeps_every_bit_pattern(void) {
    /* Once as exceptions among ordinary values, and once as the row's own patterns. */
    for (int64_t spacing = 1; spacing <= 32; spacing *= 32) {
        const matrix weight = trained_weight(spacing * 64, 1024);
        for (int64_t bits = 0; bits < 65536; bits++) {
            *(uint16_t *)element(&weight, bits * spacing) = (uint16_t)bits;
        }
        const tmm_weight packed = new_packed(TMM_FORMAT_LOSSLESS, &weight, NULL, TMM_SCALE_NONE);
        CHECK(packed.format == TMM_FORMAT_LOSSLESS);
        check_holds(&packed, &weight);
        free(packed.data), release(&weight);
    }
}

static void test_awkward_weights_stay_under_twelve_and_a_quarter_bits(void) {
    enum { ORDINARY, OUTLIER_ROWS, OUTLIER_COLUMNS, PRUNED, ZERO_ROWS, KINDS };
    for (int kind = 0; kind < KINDS; kind++) {
        const matrix weight = trained_weight(128, 1024);
        for (int64_t i = 0; i < element_count(&weight); i++) {
            const bool odd_row = i / weight.columns % 10 == 0;
            float factor = 1.0F;
            if (kind == OUTLIER_ROWS && odd_row) factor = 1e4F;
            if (kind == OUTLIER_COLUMNS && i % weight.columns % 100 == 0) factor = 100.0F;
            if ((kind == PRUNED && random_below(2)) || (kind == ZERO_ROWS && odd_row))
                factor = 0.0F;
            set_value(&weight, i, value_at(&weight, i) * factor);
        }
        const tmm_weight packed = new_packed(TMM_FORMAT_LOSSLESS, &weight, NULL, TMM_SCALE_NONE);
        CHECK((double)packed.nbytes * 8 <= 12.25 * (double)element_count(&weight));
        check_holds(&packed, &weight);
        free(packed.data), release(&weight);
    }
}

static matrix random_bits(int64_t n, int64_t k) {
    const matrix weight = new_matrix(TMM_BF16, 1, n, k, DENSE);
    for (int64_t i = 0; i < weight.bytes; i++) weight.storage[i] = (uint8_t)random_below(256);
    return weight;
}

static void test_random_bits_fall_back_to_tiled(void) {
    const matrix weight = random_bits(16, 256);
    const tmm_weight packed = new_packed(TMM_FORMAT_LOSSLESS, &weight, NULL, TMM_SCALE_NONE);
    CHECK(packed.format == TMM_FORMAT_TILED);
    check_holds(&packed, &weight);
    free(packed.data), release(&weight);
}

static void test_repack_takes_what_fits_and_keeps_the_old_values_otherwise(void) {
    const matrix zeros = new_matrix(TMM_BF16, 1, 200, 512, DENSE);
    memset(zeros.storage, 0, (size_t)zeros.bytes);
    const matrix trained = trained_weight(200, 512);
    const matrix noise = random_bits(200, 512);
    const tmm_weight packed = new_packed(TMM_FORMAT_LOSSLESS, &zeros, NULL, TMM_SCALE_NONE);
    tmm_pack_source source = {.weight = trained.view, .replaces = true};
    CHECK(tmm_cpu_backend()->pack(&packed, &source, NULL) == TMM_OK);
    source.weight = noise.view;
    CHECK(tmm_cpu_backend()->pack(&packed, &source, NULL) == TMM_E_REPACK_NO_ROOM);
    check_holds(&packed, &trained);
    free(packed.data), release(&zeros), release(&trained), release(&noise);
}

static void test_chosen_rows_are_unpacked(void) {
    const matrix weight = trained_weight(50, 100);
    const tmm_weight packed = new_packed(TMM_FORMAT_LOSSLESS, &weight, NULL, TMM_SCALE_NONE);
    int32_t chosen[] = {49, 0, 7, 7};
    const matrix out = new_matrix(TMM_BF16, 1, 4, 100, DENSE);
    unpack_into(&out, &packed, &(tmm_operand){chosen, TMM_I32, 0, 0, 1});
    for (int64_t i = 0; i < 4; i++) {
        CHECK(memcmp(element(&out, i * 100), element(&weight, chosen[i] * INT64_C(100)), 200) == 0);
    }
    free(packed.data), release(&weight), release(&out);
}

static void test_quantising_scales_each_row_to_its_largest_finite_value(void) {
    const matrix weight = trained_weight(3, 100);
    for (int64_t j = 0; j < 100; j++) set_value(&weight, 200 + j, 0.0F);
    set_value(&weight, 5, -7.0F), set_value(&weight, 6, INFINITY), set_value(&weight, 199, 0.875F);
    const float scales[] = {0x1p-6F, 0x1p-9F, 1.0F};
    const tmm_weight packed = new_packed(TMM_FORMAT_FP8, &weight, NULL, TMM_SCALE_PER_CHANNEL);
    const matrix back = new_matrix(TMM_F32, 1, 3, 100, PADDED);
    const matrix scale = new_matrix(TMM_F32, 1, 3, 1, PADDED);
    unpack_into(&back, &packed, NULL);
    CHECK(tmm_cpu_backend()->unpack_part(&packed, TMM_PART_SCALE, &scale.view, NULL, NULL) ==
          TMM_OK);
    for (int64_t i = 0; i < 300; i++) {
        CHECK(value_at(&scale, i / 100) == scales[i / 100]);
        const float bound = fmaxf(fabsf(value_at(&weight, i)) / 16, scales[i / 100] * 0x1p-10F);
        CHECK(i == 6 ? isnan(value_at(&back, i))
                     : fabsf(value_at(&back, i) - value_at(&weight, i)) <= bound);
    }
    free(packed.data), release(&weight), release(&back), release(&scale);
}

static void check_part(const tmm_weight *packed, tmm_part part, const matrix *given) {
    const matrix back =
        new_matrix(given->view.dtype, 1, given->rows, given->columns, any_arrangement());
    CHECK(tmm_cpu_backend()->unpack_part(packed, part, &back.view, NULL, NULL) == TMM_OK);
    CHECK(same_bits(&back, given));
    release(&back);
}

static void test_codes_parts_and_values_of_groups_come_back(void) {
    for (int round = 0; round < 200; round++) {
        const int64_t n = PICK(0, 1, 16, 35), k = PICK(0, 1, 7, 32, 100, 513, 1100);
        grouped_weight weight =
            new_grouped_weight(any_form((tmm_format)PICK(4, 4, 5, 5, 6, 7), n, k));
        pack_grouped_weight(&weight);
        const tmm_weight *const packed = &weight.packed;
        const matrix codes =
            new_matrix(packed->dtype, 1, n, weight.codes.columns, any_arrangement());
        const matrix values = new_matrix(TMM_F32, 1, n, k, any_arrangement());
        if (n * k > 0) unpack_into(&codes, packed, NULL), unpack_into(&values, packed, NULL);
        CHECK(same_bits(&codes, &weight.codes));
        for (int64_t i = 0; i < n * k; i++)
            CHECK(value_at(&values, i) == grouped_value(&weight, i / k, i % k));
        check_part(packed, TMM_PART_SCALE, &weight.scale);
        if (packed->zero)
            check_part(packed, packed->zero == TMM_ZERO_OFFSET ? TMM_PART_OFFSET : TMM_PART_ZERO,
                       &weight.zero);
        if (packed->format == TMM_FORMAT_NVFP4)
            check_part(packed, TMM_PART_ROW_SCALE, &weight.row_scale);
        const matrix groups = {{weight.group_of, TMM_I32, 0, 1, 0}, 1, k, 1, NULL, 0};
        if (packed->flags) check_part(packed, TMM_PART_GROUP_INDEX, &groups);
        release(&codes), release(&values), release_grouped_weight(&weight);
    }
}

static void test_groups_take_no_more_than_their_codes_and_parts(void) {
    for (int round = 0; round < 40; round++) {
        const grouped_weight weight =
            new_grouped_weight(any_form((tmm_format)(TMM_FORMAT_INT4 + round % 4), 16, 640));
        const tmm_weight *const form = &weight.packed;
        const int64_t group_bytes =
            (int64_t)(tmm_dtype_size(form->scale_dtype) +
                      (form->zero ? tmm_dtype_size(weight.zero.view.dtype) : 0));
        const int64_t others =
            (form->flags ? 4 * form->k : 0) + (form->format == TMM_FORMAT_NVFP4 ? 4 * form->n : 0);
        CHECK(tmm_cpu_backend()->packed_min_bytes(form) ==
              element_count(&weight.codes) + element_count(&weight.scale) * group_bytes + others);
        release_grouped_weight(&weight);
    }
}

/* The caller releases the values that quantising leaves. Integer groups have 32 columns. */
static matrix quantised(const matrix *weight, tmm_format format) {
    tmm_weight form = any_form(format, weight->rows, weight->columns);
    if (has_integers(&form)) {
        form.dtype = has_nibbles(&form) ? TMM_U8 : TMM_I8, form.scale_dtype = weight->view.dtype;
        form.group_size = 32, form.zero = TMM_ZERO_FIXED, form.flags = 0;
    }
    const tmm_weight packed = packed_from(form, &(tmm_pack_source){.weight = weight->view});
    const matrix values = new_matrix(TMM_F32, 1, weight->rows, weight->columns, DENSE);
    unpack_into(&values, &packed, NULL);
    free(packed.data);
    return values;
}

/* The squared error of the usual scale, which puts a group's largest magnitude on the last code. */
static double error_without_search(const matrix *weight, tmm_format format) {
    const int64_t size = format == TMM_FORMAT_NVFP4 ? 16 : 32;
    const int bits = format == TMM_FORMAT_INT4 ? 4 : 8;
    double sum = 0.0;
    for (int64_t first = 0; first < element_count(weight); first += size) {
        float largest = 0.0F;
        for (int64_t i = first; i < first + size; i++)
            largest = fmaxf(largest, fabsf(value_at(weight, i)));
        for (int64_t i = first; i < first + size; i++) {
            const float value = value_at(weight, i);
            float scale = largest / (float)((1 << (bits - 1)) - 1);
            float rounded = scale * nearbyintf(value / scale);
            if (format >= TMM_FORMAT_MXFP4) {
                scale = format == TMM_FORMAT_MXFP4 ? ldexpf(0.25F, ilogbf(largest)) : largest / 6;
                rounded = scale * widen_e2m1((uint8_t)tmm_round_to_e2m1(value, scale));
            }
            sum += pow(value - rounded, 2);
        }
    }
    return sum;
}

static void test_the_search_for_scales_beats_the_usual_choice(tmm_format format, tmm_dtype dtype) {
    const matrix weight = filled(new_matrix(dtype, 1, 20, 640, any_arrangement()), weight_like);
    const matrix values = quantised(&weight, format);
    double error = 0.0;
    for (int64_t i = 0; i < element_count(&weight); i++)
        error += pow(value_at(&weight, i) - value_at(&values, i), 2);
    CHECK(error < error_without_search(&weight, format));
    release(&weight), release(&values);
}

static void test_quantising_keeps_zeros_and_extremes_and_marks_what_is_not_finite(tmm_format format,
                                                                                  tmm_dtype dtype) {
    enum { K = 37 };
    const float largest = dtype == TMM_BF16 ? 0x1.FEp127F : 65504.0F;
    const float firsts[] = {0.0F,     largest, -largest,
                            INFINITY, NAN,     dtype == TMM_BF16 ? 0x1p-125F : 0x1p-24F};
    for (size_t i = 0; i < sizeof firsts / sizeof *firsts; i++) {
        const matrix weight = new_matrix(dtype, 1, 1, K, DENSE);
        for (int j = 0; j < K; j++) set_value(&weight, j, j == 0 ? firsts[i] : 0.0F);
        const matrix values = quantised(&weight, format);
        const float first = value_at(&values, 0);
        CHECK(isfinite(firsts[i]) ? fabsf(first - firsts[i]) <= fabsf(firsts[i]) / 4
                                  : isnan(first));
        set_value(&weight, 0, first); /* It must fit the dtype that it came from. */
        CHECK(!isinf(value_at(&weight, 0)) && value_at(&values, K - 1) == 0.0F);
        release(&weight), release(&values);
    }
}

static void test_e2m1_rounds_to_nearest_even(void) {
    for (int code = 0; code < 7; code++) {
        const float tie = (widen_e2m1((uint8_t)code) + widen_e2m1((uint8_t)(code + 1))) / 2;
        CHECK(tmm_round_to_e2m1(tie, 1.0F) == code + code % 2);
        CHECK(tmm_round_to_e2m1(nextafterf(tie, 0.0F), 1.0F) == code);
        CHECK(tmm_round_to_e2m1(-nextafterf(tie, INFINITY), 1.0F) == 8 + code + 1);
    }
    CHECK(tmm_round_to_e2m1(1e9F, 1.0F) == 7 && widen_e2m1(15) == -6.0F);
}

int main(void) {
    test_codes_parts_and_values_of_groups_come_back();
    test_groups_take_no_more_than_their_codes_and_parts();
    test_e2m1_rounds_to_nearest_even();
    for (int i = 0; i < 8; i++) {
        const tmm_format format = (tmm_format)(TMM_FORMAT_INT4 + i / 2);
        const tmm_dtype dtype = i % 2 ? TMM_F16 : TMM_BF16;
        test_the_search_for_scales_beats_the_usual_choice(format, dtype);
        test_quantising_keeps_zeros_and_extremes_and_marks_what_is_not_finite(format, dtype);
    }
    test_every_shape_and_stride_comes_back();
    test_lossless_keeps_every_bit_pattern();
    test_awkward_weights_stay_under_twelve_and_a_quarter_bits();
    test_random_bits_fall_back_to_tiled();
    test_repack_takes_what_fits_and_keeps_the_old_values_otherwise();
    test_chosen_rows_are_unpacked();
    test_quantising_scales_each_row_to_its_largest_finite_value();
    return 0;
}
