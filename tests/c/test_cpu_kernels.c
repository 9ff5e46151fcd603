/* Every CPU tactic that this machine can run. */
#include "backend/activation.h"
#include "cpu_grouped_weight.h"

static tmm_dtype any_input_dtype(void) { return (tmm_dtype)PICK(TMM_BF16, TMM_F16); }
static float power_of_two(void) { return 0.25F * (float)PICK(1, 2, 4, -8); }

/* A weight in any format, beside the values that it stands for. */
typedef struct test_weight {
    matrix values, scale;
    tmm_weight packed;
} test_weight;

/* Its values are fp32. */
static test_weight new_weight_with_groups(tmm_format format, int64_t n, int64_t k) {
    grouped_weight grouped = new_grouped_weight(any_form(format, n, k));
    pack_grouped_weight(&grouped);
    const test_weight made = {.values = new_matrix(TMM_F32, 1, n, k, DENSE),
                              .packed = grouped.packed};
    for (int64_t i = 0; i < n * k; i++)
        set_value(&made.values, i, grouped_value(&grouped, i / k, i % k));
    grouped.packed.data = NULL;
    release_grouped_weight(&grouped);
    return made;
}

static test_weight new_weight(tmm_format format, tmm_dtype dtype, int64_t batch, int64_t n,
                              int64_t k, float (*draw)(void)) {
    if (format >= TMM_FORMAT_INT4) return new_weight_with_groups(format, n, k);
    const bool is_fp8 = format == TMM_FORMAT_FP8;
    const tmm_scaling scaling = is_fp8 ? (tmm_scaling)(1 + random_below(3)) : TMM_SCALE_NONE;
    const bool blocks = scaling == TMM_SCALE_PER_BLOCK;
    const int64_t scale_rows = scaling == TMM_SCALE_PER_CHANNEL ? n : 1;
    test_weight made = {
        .values = filled(
            new_matrix(is_fp8 ? TMM_F8_E4M3FN : dtype, format ? 1 : batch, n, k, any_arrangement()),
            draw),
        .scale = filled(new_matrix(TMM_F32, 1, blocks ? ceil_div(n, 128) : scale_rows,
                                   blocks ? ceil_div(k, 128) : 1, any_arrangement()),
                        power_of_two)};
    if (format == TMM_FORMAT_LOSSLESS && dtype == TMM_F16) format = TMM_FORMAT_TILED;
    if (format)
        made.packed = new_packed(format, &made.values, is_fp8 ? &made.scale : NULL, scaling);
    return made;
}

static void read_weight_row(float *values, const test_weight *weight, int64_t batch, int64_t row) {
    const int64_t k = weight->values.columns;
    const int64_t first = (batch % weight->values.batch * weight->values.rows + row) * k;
    for (int64_t j = 0; j < k; j++) {
        int64_t scale = weight->packed.scaling == TMM_SCALE_PER_CHANNEL ? row : 0;
        if (weight->packed.scaling == TMM_SCALE_PER_BLOCK)
            scale = row / 128 * weight->scale.columns + j / 128;
        values[j] =
            value_at(&weight->values, first + j) * (weight->scale.storage && weight->packed.scaling
                                                        ? value_at(&weight->scale, scale)
                                                        : 1.0F);
    }
}

static tmm_problem problem_with(const matrix *out, const matrix *x, const test_weight *weight) {
    const tmm_problem problem = problem_of(out, x, &weight->values);
    return weight->packed.format ? with_packed(problem, &weight->packed) : problem;
}

static void release_weight(const test_weight *old) {
    release(&old->values), release(&old->scale), free(old->packed.data);
}

/* x times the weight plus the bias, summed in double. */
static matrix exact_product(const matrix *x, const test_weight *weight, const matrix *bias) {
    const int64_t n = weight->values.rows;
    const int64_t k = x->columns;
    const matrix product = new_matrix(TMM_F32, x->batch, x->rows, n, DENSE);
    float *const inputs = calloc((size_t)(element_count(x) + k + 1), sizeof *inputs);
    CHECK(inputs);
    float *const weights = inputs + element_count(x);
    for (int64_t i = 0; i < element_count(x); i++) inputs[i] = value_at(x, i);
    for (int64_t j = 0; j < x->batch * n; j++) {
        read_weight_row(weights, weight, j / n, j % n);
        for (int64_t row = j / n * x->rows; row < (j / n + 1) * x->rows; row++) {
            double sum = bias ? value_at(bias, j % n) : 0.0;
            for (int64_t i = 0; i < k; i++) sum += (double)inputs[row * k + i] * weights[i];
            set_value(&product, row * n + j % n, (float)sum);
        }
    }
    free(inputs);
    return product;
}

static void check_exact_case(int64_t batch, int64_t m, int64_t width, int64_t k) {
    const tmm_dtype dtype = any_input_dtype();
    const tmm_gate gate =
        (tmm_gate)PICK(TMM_GATE_NONE, TMM_GATE_NONE, TMM_GATE_HALVES, TMM_GATE_INTERLEAVED);
    const int64_t n = gate ? 2 * width : width;
    const matrix x = filled(new_matrix(dtype, batch, m, k, any_arrangement()), small_integer);
    const test_weight weight =
        new_weight((tmm_format)PICK(0, 0, 0, 1, 2, 3, 3, 4, 4, 4, 5, 5, 6, 7), dtype, batch, n, k,
                   small_integer);
    const matrix bias = filled(
        new_matrix((tmm_dtype)PICK(dtype, TMM_F32), 1, 1, n, any_arrangement()), small_integer);
    const matrix out =
        filled(new_matrix((tmm_dtype)PICK(dtype, TMM_F32), batch, m, width, any_arrangement()),
               small_integer);
    const matrix other =
        filled(new_matrix((tmm_dtype)PICK(dtype, TMM_F32), batch, m, width, any_arrangement()),
               small_integer);
    const matrix *const residuals[] = {NULL, &out, &other};
    const matrix *const residual = residuals[random_below(3)];

    tmm_problem problem = problem_with(&out, &x, &weight);
    problem.gate = gate;
    problem.activation = (tmm_activation)PICK(TMM_ACTIVATION_NONE, TMM_RELU);
    if (random_below(2)) problem.bias = bias.view;
    if (residual) problem.residual = residual->view;

    /* Whole buffers are compared, so that a write beside the view fails too. */
    const size_t bytes = (size_t)out.bytes;
    uint8_t *const before = malloc(2 * bytes);
    CHECK(before);
    uint8_t *const expected = before + bytes;
    memcpy(before, out.storage, bytes);
    const matrix product = exact_product(&x, &weight, problem.bias.dtype ? &bias : NULL);
    for (int64_t i = 0; i < element_count(&out); i++) {
        const int64_t place = i / width * n + i % width * (gate == TMM_GATE_INTERLEAVED ? 2 : 1);
        float value = tmm_activate(problem.activation, value_at(&product, place));
        if (gate) value *= value_at(&product, place + (gate == TMM_GATE_HALVES ? width : 1));
        set_value(&out, i, (residual ? value + value_at(residual, i) : value) + 0.0F);
    }
    memcpy(expected, out.storage, bytes);
    EACH_TACTIC {
        memcpy(out.storage, before, bytes);
        if (!run_tactic(tactic, &problem, (int32_t)PICK(1, 2, 3))) continue;
        /* A negative scale or gate may leave either zero. */
        for (int64_t i = 0; i < element_count(&out); i++)
            set_value(&out, i, value_at(&out, i) + 0.0F);
        CHECK(memcmp(out.storage, expected, bytes) == 0);
    }
    free(before), release(&product), release(&x), release(&bias), release(&out), release(&other);
    release_weight(&weight);
}

static void test_small_integers_are_exact_at_every_edge(void) {
    for (int round = 0; round < 500;) {
        const int64_t batch = PICK(1, 1, 1, 2, 13);
        const int64_t m = PICK(1, 2, 3, 4, 5, 7, 9, 13, 16, 17, 35, 128, 131);
        const int64_t n = PICK(1, 5, 6, 7, 24, 47, 96, 97, 193, 400, 6200);
        const int64_t k = PICK(0, 1, 2, 31, 64, 65, 128, 200, 1024, 1100, 2048, 2241, 4160);
        if (batch * (m + 8) * (n + 8) * (k + 32) > 3000000) continue;
        check_exact_case(batch, m, n, k);
        round++;
    }
    check_exact_case(1, 70, 260, 2241); /* x outgrows the cache, which changes the walk's order. */
}

static void test_a_row_has_the_same_bits_in_any_batch_on_any_threads(void) {
    enum { M = 133, N = 50, K = 2150 };
    for (int round = 0; round < 17; round++) {
        const tmm_dtype dtype = round < 4 || (round >= 8 && round < 13) ? TMM_BF16 : TMM_F16;
        const tmm_format format = (tmm_format)(round % 4 + (round > 8 ? TMM_FORMAT_INT4 : 0));
        const matrix x = filled(new_matrix(dtype, 1, M, K, DENSE), weight_like);
        const int64_t n = round == TMM_FORMAT_LOSSLESS ? 6 * N : round == 8 ? 1 : N;
        const test_weight weight = new_weight(format, dtype, 1, n, K, weight_like);
        const matrix all = new_matrix(TMM_F32, 1, M, n, DENSE);
        const matrix some = new_matrix(TMM_F32, 1, M, n, DENSE);
        EACH_TACTIC {
            tmm_problem problem = problem_with(&all, &x, &weight);
            problem.activation = (tmm_activation)random_below(TMM_SILU + 1);
            if (tactic == 0 || !run_tactic(tactic, &problem, 2)) continue;
            problem.out = some.view;
            for (problem.m = 1; problem.m < 20; problem.m += 1 + problem.m / 4) {
                const int64_t first = random_below(M - problem.m + 1);
                problem.x.data = element(&x, first * K);
                CHECK(run_tactic(tactic, &problem, (int32_t)PICK(1, 2, 5)));
                CHECK(memcmp(some.storage, element(&all, first * n),
                             (size_t)(problem.m * n) * sizeof(float)) == 0);
            }
        }
        release(&x), release(&all), release(&some), release_weight(&weight);
    }
}

static float weight_with_outliers(void) {
    static const float outliers[] = {1e-30F, -1e-12F, 3e4F, -0.0F, 1e-40F};
    return random_below(100) == 0 ? outliers[random_below(5)] : weight_like();
}

static void test_lossless_gives_the_bits_of_tiled(void) {
    enum { N = 41, K = 4200 };
    const matrix weight = filled(new_matrix(TMM_BF16, 1, N, K, DENSE), weight_with_outliers);
    set_value(&weight, 3 * K + 2048, INFINITY), set_value(&weight, 5 * K - 1, NAN);
    const tmm_weight tiled = new_packed(TMM_FORMAT_TILED, &weight, NULL, TMM_SCALE_NONE);
    const tmm_weight lossless = new_packed(TMM_FORMAT_LOSSLESS, &weight, NULL, TMM_SCALE_NONE);
    CHECK(lossless.format == TMM_FORMAT_LOSSLESS);
    for (int64_t m = 1; m < 70; m *= 4) {
        const matrix x = filled(new_matrix(TMM_BF16, 1, m, K, DENSE), weight_like);
        if (m > 1) set_value(&x, K + 7, -INFINITY);
        const matrix expected = new_matrix(TMM_F32, 1, m, N, DENSE);
        const matrix out = new_matrix(TMM_F32, 1, m, N, DENSE);
        const tmm_problem first = with_packed(problem_of(&expected, &x, &weight), &tiled);
        const tmm_problem second = with_packed(problem_of(&out, &x, &weight), &lossless);
        EACH_TACTIC {
            if (!run_tactic(tactic, &first, 2)) continue;
            CHECK(run_tactic(tactic, &second, 2) && same_bits(&out, &expected));
            CHECK(isfinite(value_at(&out, 0)) && isinf(value_at(&out, 3)) &&
                  isnan(value_at(&out, 4)));
        }
        release(&x), release(&expected), release(&out);
    }
    free(tiled.data), free(lossless.data), release(&weight);
}

static void test_every_fp8_code_is_decoded(tmm_dtype dtype) {
    enum { CODES = 256, K = 64 };
    const matrix weight = new_matrix(TMM_F8_E4M3FN, 1, CODES, K, DENSE);
    memset(weight.storage, 0, (size_t)weight.bytes);
    for (int code = 0; code < CODES; code++) weight.storage[code * K + code % K] = (uint8_t)code;
    const matrix scale = new_matrix(TMM_F32, 1, 1, 1, DENSE);
    set_value(&scale, 0, 1.0F + 0x1p-12F); /* Lost if it were applied in 16 bits. */
    const tmm_weight packed = new_packed(TMM_FORMAT_FP8, &weight, &scale, TMM_SCALE_PER_TENSOR);
    const matrix x = new_matrix(dtype, 1, 1, K, DENSE);
    for (int j = 0; j < K; j++) set_value(&x, j, (float)(j + 1));
    const matrix out = new_matrix(TMM_F32, 1, 1, CODES, DENSE);
    const tmm_problem problem = with_packed(problem_of(&out, &x, &weight), &packed);
    EACH_TACTIC {
        if (!run_tactic(tactic, &problem, 1)) continue;
        for (int code = 0; code < CODES; code++) {
            const float expected =
                widen_e4m3((uint8_t)code) * (float)(code % K + 1) * value_at(&scale, 0);
            CHECK(isnan(expected) ? isnan(value_at(&out, code)) : value_at(&out, code) == expected);
        }
    }
    free(packed.data), release(&weight), release(&scale), release(&x), release(&out);
}

/* Row i holds every code, with the scale `bits[i]`. x picks one column at a time. */
static void check_every_code(tmm_weight form, const uint32_t *bits) {
    const int64_t k = form.k;
    grouped_weight weight = new_grouped_weight(form);
    for (int64_t i = 0; i < element_count(&weight.codes); i++) {
        *(uint8_t *)element(&weight.codes, i) =
            (uint8_t)(has_nibbles(&form) ? 0x10 + 0x22 * (i % 8) : i);
    }
    for (int64_t i = 0; i < form.n; i++) {
        memcpy(element(&weight.scale, i), &bits[i], tmm_dtype_size(form.scale_dtype));
    }
    pack_grouped_weight(&weight);
    const matrix x = new_matrix(any_input_dtype(), 1, k, k, DENSE);
    for (int64_t i = 0; i < k * k; i++) set_value(&x, i, i / k == i % k ? 1.0F : 0.0F);
    const matrix out = new_matrix(TMM_F32, 1, k, form.n, DENSE);
    const tmm_problem problem = with_packed(problem_of(&out, &x, &weight.codes), &weight.packed);
    EACH_TACTIC {
        /* The reference works out each value first, and 0 times an overflowed one is NaN. */
        if (tactic == 0 || !run_tactic(tactic, &problem, 1)) continue;
        for (int64_t i = 0; i < k * form.n; i++) {
            const float expected = grouped_value(&weight, i % form.n, i / form.n);
            CHECK(isnan(expected) ? isnan(value_at(&out, i)) : value_at(&out, i) == expected);
        }
    }
    release_grouped_weight(&weight), release(&x), release(&out);
}

static void test_every_code_meets_every_kind_of_scale(void) {
    uint32_t bytes[256];
    for (uint32_t i = 0; i < 256; i++) bytes[i] = i;
    check_every_code(any_form(TMM_FORMAT_MXFP4, 256, 16), bytes);
    check_every_code(any_form(TMM_FORMAT_NVFP4, 256, 16), bytes);

    /* Zero, subnormal, with every bit of the mantissa, negative, largest, and NaN. */
    static const uint32_t scales[][6] = {{0, 1, 0x3F7F, 0xBC81, 0x7F7F, 0x7FC0},
                                         {0, 1, 0x3BFF, 0xA001, 0x7BFF, 0x7E00},
                                         {0, 1, 0x3F7FFFFF, 0xBC800001, 0x7F7FFFFF, 0x7FC00000}};
    for (int round = 0; round < 27; round++) {
        tmm_weight form =
            any_form(round < 9 ? TMM_FORMAT_INT4 : TMM_FORMAT_INT8, 6, round < 9 ? 16 : 256);
        form.group_size = round_up(form.k, 32);
        form.dtype = round < 18 ? TMM_U8 : TMM_I8;
        form.scale_dtype = (const tmm_dtype[]){TMM_BF16, TMM_F16, TMM_F32}[round % 3];
        form.zero = (tmm_zero)(round / 3 % 3);
        check_every_code(form, scales[round % 3]);
    }
}

/* Two values of x, any number of binades apart, give the product rounded once. The digit kernel
 * takes two digits for them, then three, and then floats. */
static void test_int4_loses_no_bit_of_x(tmm_dtype dtype) {
    enum { N = 16, K = 64 };
    tmm_weight form = any_form(TMM_FORMAT_INT4, N, K);
    form.group_size = K, form.flags = 0, form.zero = TMM_ZERO_INTEGER;
    grouped_weight weight = new_grouped_weight(form);
    pack_grouped_weight(&weight);
    const matrix x = new_matrix(dtype, 1, 1, K, DENSE);
    const matrix out = new_matrix(TMM_F32, 1, 1, N, DENSE);
    const tmm_problem problem = with_packed(problem_of(&out, &x, &weight.codes), &weight.packed);
    const float all_bits = dtype == TMM_BF16 ? 0x1.FEp0F : 0x1.FFCp0F;
    for (int round = 0; round < 400; round++) {
        const int64_t large = random_below(K / 2), small = (large + 1 + random_below(31)) % 32;
        const int top = dtype == TMM_BF16 ? (int)PICK(-90, 0, 100) : 15;
        memset(x.storage, 0, (size_t)x.bytes);
        set_value(&x, large, ldexpf(round % 2 ? all_bits : -all_bits, top));
        set_value(&x, small, ldexpf(round % 3 ? all_bits : -1.0F, top - round % 29));
        if (round % 50 == 49) set_value(&x, large, round % 100 == 49 ? INFINITY : NAN);
        EACH_TACTIC {
            if (!run_tactic(tactic, &problem, 1)) continue;
            for (int64_t j = 0; j < N; j++) {
                const float expected = fmaf(grouped_value(&weight, j, large), value_at(&x, large),
                                            grouped_value(&weight, j, small) * value_at(&x, small));
                CHECK(isnan(expected) ? isnan(value_at(&out, j)) : value_at(&out, j) == expected);
            }
        }
    }
    release_grouped_weight(&weight), release(&x), release(&out);
}

/* Codes of 0 less zeros of 16, or codes of 15, times the largest digits of either sign. */
static void test_the_largest_sums_of_digits_do_not_overflow(void) {
    enum { N = 2, K = 32 };
    tmm_weight form = any_form(TMM_FORMAT_INT4, N, K);
    form.zero = TMM_ZERO_INTEGER, form.flags = 0;
    grouped_weight weight = new_grouped_weight(form);
    for (int64_t i = 0; i < N * K / 2; i++)
        *(uint8_t *)element(&weight.codes, i) = i < K / 2 ? 0 : 0xFF;
    *(uint8_t *)element(&weight.zero, 0) = 16, *(uint8_t *)element(&weight.zero, 1) = 0;
    pack_grouped_weight(&weight);
    const matrix x = new_matrix(TMM_BF16, 1, 1, K, DENSE);
    const matrix out = new_matrix(TMM_F32, 1, 1, N, DENSE);
    const tmm_problem problem = with_packed(problem_of(&out, &x, &weight.codes), &weight.packed);
    for (int whole = -255; whole <= 255; whole++) {
        for (int64_t j = 0; j < K; j++) set_value(&x, j, (float)whole);
        EACH_TACTIC {
            if (!run_tactic(tactic, &problem, 1)) continue;
            for (int64_t j = 0; j < N; j++)
                CHECK(value_at(&out, j) == grouped_value(&weight, j, 0) * (float)(K * whole));
        }
    }
    release_grouped_weight(&weight), release(&x), release(&out);
}

static void test_a_norm_gives_the_bits_of_an_x_normed_beforehand(void) {
    for (int round = 0; round < 40; round++) {
        const int64_t batch = PICK(1, 2), m = PICK(1, 3, 17), n = PICK(1, 20),
                      k = PICK(1, 64, 200, 2100);
        const tmm_dtype dtype = any_input_dtype();
        const matrix x = filled(new_matrix(dtype, batch, m, k, any_arrangement()), small_integer);
        const matrix norm = filled(
            new_matrix((tmm_dtype)PICK(dtype, TMM_F32), 1, 1, k, any_arrangement()), weight_like);
        const matrix normed = new_matrix(dtype, batch, m, k, DENSE);
        for (int64_t first = 0; first < element_count(&x); first += k) {
            float squares = 0.0F; /* Exact in any order. */
            for (int64_t j = 0; j < k; j++)
                squares += value_at(&x, first + j) * value_at(&x, first + j);
            const float factor = 1.0F / sqrtf(squares / (float)k + 0.25F);
            for (int64_t j = 0; j < k; j++) {
                set_value(&normed, first + j,
                          value_at(&x, first + j) * factor * (value_at(&norm, j) + 1.0F));
            }
        }
        const test_weight weight =
            new_weight((tmm_format)PICK(0, 0, 2, 3, 4, 4, 4, 7), dtype, batch, n, k, weight_like);
        const matrix expected = new_matrix(TMM_F32, batch, m, n, DENSE);
        const matrix out = new_matrix(TMM_F32, batch, m, n, DENSE);
        const tmm_problem apart = problem_with(&expected, &normed, &weight);
        tmm_problem fused = problem_with(&out, &x, &weight);
        fused.norm = (tmm_norm){norm.view, 0.25F, 1.0F};
        EACH_TACTIC {
            if (!run_tactic(tactic, &apart, 1)) continue;
            CHECK(run_tactic(tactic, &fused, 2) && same_bits(&out, &expected));
        }
        release(&x), release(&norm), release(&normed), release(&expected), release(&out);
        release_weight(&weight);
    }
}

static void check_choice(const tmm_problem *problem, int32_t level, const char *kernel) {
    static const char *const levels[] = {
#ifdef __aarch64__
        [TMM_LEVEL_NEON] = "neon_",
#else
        [TMM_LEVEL_AVX2] = "avx2_",
        [TMM_LEVEL_AVX512] = "avx512_",
        [TMM_LEVEL_AVX512_BF16] = "avx512_bf16_",
#endif
    };
    const tmm_device_info info = {.capability = level};
    const tmm_backend *const cpu = tmm_cpu_backend();
    const int32_t tactic = cpu->choose_tactic(problem, &info);
    CHECK(cpu->tactic_fits(tactic, problem, &info));
    const char *const name = cpu->tactic_name(tactic);
    const char *const prefix = level ? levels[level] : "";
    CHECK(strncmp(name, prefix, strlen(prefix)) == 0);
    CHECK(strcmp(name + strlen(prefix), level ? kernel : "reference") == 0);
}

static void test_the_choice_follows_the_level_the_layout_and_m(void) {
    const matrix x = new_matrix(TMM_BF16, 1, 64, 128, DENSE);
    for (int32_t level = cpu_info().capability; level >= 0; level--) {
#ifdef __aarch64__
        const char *const for_many = "rows";
        const char *const for_few = "rows";
#else
        const char *const for_many = level == TMM_LEVEL_AVX512 ? "rows" : "outer";
        const char *const for_few = level == TMM_LEVEL_AVX512_BF16 ? "outer" : "rows";
#endif
        for (arrangement how = DENSE; how < ARRANGEMENTS; how++) {
            const matrix weight = new_matrix(TMM_BF16, 1, 256, 128, how);
            tmm_problem problem = problem_of(&x, &x, &weight);
            check_choice(&problem, level, how == TRANSPOSED ? "columns" : for_many);
            problem.flags = TMM_BATCH_INVARIANT;
            check_choice(&problem, level, how == TRANSPOSED ? "columns" : "rows");
            problem.flags = 0, problem.n = 128;
            check_choice(&problem, level, how == TRANSPOSED ? "columns" : for_few);
            problem.n = 256, problem.m = 16;
            check_choice(&problem, level, how == TRANSPOSED ? "columns" : for_few);
            problem.m = 1;
            check_choice(&problem, level, how == TRANSPOSED ? "columns" : "rows");
            problem.packed = any_form(TMM_FORMAT_INT4, 256, 128);
#ifndef __aarch64__
            check_choice(&problem, level, "digits");
#endif
            problem.flags = TMM_BATCH_INVARIANT;
            check_choice(&problem, level, "bands");
            problem.flags = 0, problem.m = 16;
            check_choice(&problem, level, "bands");
            release(&weight);
        }
    }
    release(&x);
}

int main(void) {
    test_small_integers_are_exact_at_every_edge();
    test_a_row_has_the_same_bits_in_any_batch_on_any_threads();
    test_lossless_gives_the_bits_of_tiled();
    test_every_fp8_code_is_decoded(TMM_BF16);
    test_every_fp8_code_is_decoded(TMM_F16);
    test_every_code_meets_every_kind_of_scale();
    test_int4_loses_no_bit_of_x(TMM_BF16);
    test_int4_loses_no_bit_of_x(TMM_F16);
    test_the_largest_sums_of_digits_do_not_overflow();
    test_a_norm_gives_the_bits_of_an_x_normed_beforehand();
    test_the_choice_follows_the_level_the_layout_and_m();
    return 0;
}
