/* The CPU's packed formats: what goes in comes out, in how many bits. */
#include "cpu_fixture.h"

static void unpack_into(const matrix *out, const tmm_weight *packed, const tmm_operand *rows) {
    tmm_unpack_target target = {.out = out->view, .count = out->rows};
    if (rows) target.rows = *rows;
    CHECK(tmm_cpu_backend()->unpack(packed, &target, NULL) == TMM_OK);
}

static void check_holds(const tmm_weight *packed, const matrix *weight) {
    const matrix back =
        new_matrix(packed->dtype, 1, packed->n, packed->k, (arrangement)random_below(ARRANGEMENTS));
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
                              PICK(0, 1, 63, 64, 65, 700), (arrangement)random_below(ARRANGEMENTS)),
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

int main(void) {
    test_every_shape_and_stride_comes_back();
    test_lossless_keeps_every_bit_pattern();
    test_awkward_weights_stay_under_twelve_and_a_quarter_bits();
    test_random_bits_fall_back_to_tiled();
    test_repack_takes_what_fits_and_keeps_the_old_values_otherwise();
    test_chosen_rows_are_unpacked();
    test_quantising_scales_each_row_to_its_largest_finite_value();
    return 0;
}
