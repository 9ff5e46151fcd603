#include "gemm_fixture.h"

/* A valid call, for each test to spoil in one way. */
static tmm_tensor x, weight, bias, residual, out;
static tmm_gemm_options options;

static void reset(void) {
    x = TENSOR(0, 2, 8);
    weight = TENSOR(100, 4, 8);
    bias = TENSOR(200, 4);
    residual = TENSOR(300, 2, 4);
    out = TENSOR(400, 2, 4);
    options =
        (tmm_gemm_options){.struct_size = sizeof options, .bias = &bias, .residual = &residual};
    for (size_t i = 0; i < 1000; i++) memory[i] = 0x3F80;
}

static bool accepted(void) {
    const tmm_status status = tmm_linear(&out, &x, &weight, &options, NULL);
    const bool written = out.data && *(uint16_t *)out.data != 0x3F80;
    const bool empty = !tmm_element_count(&out);
    reset();
    return status == TMM_OK && (written || empty);
}

/* Also checks that nothing was written. */
static bool refused(tmm_status code, const char *words) {
    tmm_error err = {0};
    bool right = tmm_linear(&out, &x, &weight, &options, &err) == code && err.code == code &&
                 strstr(err.message, words) &&
                 tmm_linear(&out, &x, &weight, &options, NULL) == code;
    for (size_t i = 0; i < 1000; i++) right &= memory[i] == 0x3F80;
    if (!right) (void)fprintf(stderr, "got %d: %s\n", (int)err.code, err.message);
    reset();
    return right;
}

static void test_null_arguments_are_named(void) {
    tmm_error err;
    CHECK(tmm_linear(NULL, &x, &weight, NULL, &err) == TMM_E_NULL_ARGUMENT);
    CHECK(strstr(err.message, "out is NULL"));
    CHECK(tmm_matmul(&out, NULL, &weight, NULL, &err) == TMM_E_NULL_ARGUMENT);
    CHECK(strstr(err.message, "a is NULL"));
    CHECK(tmm_linear(&out, &x, NULL, NULL, &err) == TMM_E_NULL_ARGUMENT);
    CHECK(tmm_linear_packed(&out, &x, NULL, NULL, &err) == TMM_E_NULL_ARGUMENT);
    CHECK(strstr(err.message, "weight is NULL"));
    bias.data = NULL;
    CHECK(refused(TMM_E_NULL_ARGUMENT, "bias.data"));
}

static void test_every_operand_is_checked_alike(void) {
    tmm_tensor *const operands[] = {&weight, &bias, &residual, &out, &x};
    for (size_t i = 0; i < 5; i++) {
        tmm_tensor *operand = operands[i];
        operand->device.index = 1;
        CHECK(refused(TMM_E_DEVICE_MISMATCH, "move them to one device"));
        operand->data = (char *)operand->data + 1;
        CHECK(refused(TMM_E_UNALIGNED_ELEMENTS, "multiple of 2"));
        operand->strides[0] = INT64_MAX;
        CHECK(refused(TMM_E_IMPOSSIBLE_LAYOUT, "9223372036854775807"));
        operand->shape[0] = (INT64_C(1) << 30) + 1;
        CHECK(refused(TMM_E_EXTENT_TOO_LARGE, "1073741825"));
        operand->ndim = TMM_MAX_DIMS + 1;
        CHECK(refused(TMM_E_TOO_MANY_DIMENSIONS, "17"));
        operand->dtype = (tmm_dtype)99;
        CHECK(refused(TMM_E_UNKNOWN_DTYPE, "99"));
    }
}

static void test_a_device_without_kernels_says_what_to_do(void) {
    x.device = weight.device = (tmm_device){TMM_METAL, 0};
    CHECK(refused(TMM_E_NO_METAL_KERNELS, ".cpu()"));
    CHECK(tmm_device_count(TMM_METAL) == 0 && tmm_device_count(TMM_CPU) == 1);
    if (tmm_tactic_name(TMM_CUDA, 0)) return;
    x.device = weight.device = (tmm_device){TMM_CUDA, 1};
    CHECK(refused(TMM_E_BUILT_WITHOUT_CUDA, "cuda:1"));
}

static void test_bad_options_are_refused(void) {
    options.activation = (tmm_activation)(TMM_SITU + 1);
    CHECK(refused(TMM_E_OPTION_VALUE, "activation cannot be 9"));
    options.gate = (tmm_gate)3;
    CHECK(refused(TMM_E_OPTION_VALUE, "gate cannot be 3"));
    options.flags = 8;
    CHECK(refused(TMM_E_OPTION_VALUE, "flags cannot be 8"));
    options.tactic = "100%s";
    CHECK(refused(TMM_E_UNKNOWN_TACTIC, "\"100%s\""));
    options.struct_size = 0;
    CHECK(refused(TMM_E_STRUCT_SIZE, "is 0"));
    options.struct_size = SIZE_MAX;
    CHECK(refused(TMM_E_STRUCT_SIZE, "struct_size"));
}

static void test_a_newer_callers_options_work_until_they_use_a_new_field(void) {
    struct {
        tmm_gemm_options known;
        int64_t newer;
    } grown = {{.struct_size = sizeof grown, .bias = &bias}, 0};
    CHECK(tmm_linear(&out, &x, &weight, &grown.known, NULL) == TMM_OK);
    CHECK(memory[400] == 0x4110); /* 9 */
    grown.newer = 1;
    CHECK(tmm_linear(&out, &x, &weight, &grown.known, NULL) == TMM_E_OPTION_TOO_NEW);
    reset();
}

static void test_out_may_touch_an_input_but_not_overlap_it(void) {
    out.data = memory + 15;
    CHECK(refused(TMM_E_OUT_OVERLAPS_INPUT, "with x,"));
    out.data = memory + 16;
    CHECK(accepted());
    out.data = memory + 93;
    CHECK(refused(TMM_E_OUT_OVERLAPS_INPUT, "with weight,"));
    out.data = memory + 92;
    CHECK(accepted());
    out.data = memory + 203;
    CHECK(refused(TMM_E_OUT_OVERLAPS_INPUT, "with bias,"));
    out.strides[0] = 3;
    CHECK(refused(TMM_E_OUT_OVERLAPS_ITSELF, "strides [3, 1]"));
    out.flags = TMM_TENSOR_READ_ONLY;
    CHECK(refused(TMM_E_OUT_READ_ONLY, "read-only"));
}

static void test_out_may_be_the_residual_only_as_the_same_view(void) {
    out = residual;
    CHECK(accepted());
    out.data = memory + 301;
    CHECK(refused(TMM_E_OUT_OVERLAPS_INPUT, "residual"));
    out = transposed(TENSOR(300, 4, 2), 0, 1);
    CHECK(refused(TMM_E_OUT_OVERLAPS_INPUT, "residual"));
    out = residual;
    out.dtype = TMM_F32;
    CHECK(refused(TMM_E_OUT_OVERLAPS_INPUT, "residual"));
}

static void test_out_may_not_overlap_a_packed_weight(void) {
    const tmm_pack_options tiled = {.struct_size = sizeof tiled, .format = TMM_FORMAT_TILED};
    tmm_packed packed;
    CHECK(tmm_pack_plan(&packed, &weight, &tiled, NULL) == TMM_OK);
    packed.data = memory + 1024;
    CHECK(tmm_pack(&packed, &weight, &tiled, NULL) == TMM_OK);
    CHECK(tmm_linear_packed(&out, &x, &packed, &options, NULL) == TMM_OK);
    CHECK(memory[400] == 0x4120); /* 10 */
    out.data = (char *)packed.data + packed.nbytes - 2;
    CHECK(tmm_linear_packed(&out, &x, &packed, NULL, NULL) == TMM_E_OUT_OVERLAPS_INPUT);
    reset();
    packed.nbytes = 1;
    CHECK(tmm_linear_packed(&out, &x, &packed, NULL, NULL) == TMM_E_PACKED_INVALID);
}

static void test_strides_that_are_never_stepped_along_may_be_anything(void) {
    x.shape[0] = residual.shape[0] = out.shape[0] = 1;
    x.strides[0] = residual.strides[0] = out.strides[0] = INT64_MIN;
    CHECK(accepted());
    x = (tmm_tensor){NULL, cpu, TMM_BF16, 2, 0, {2, 0}, {INT64_MAX, INT64_MIN}};
    weight = (tmm_tensor){NULL, cpu, TMM_BF16, 2, 0, {4, 0}, {INT64_MAX, INT64_MIN}};
    CHECK(accepted());
}

static void test_an_empty_result_is_still_checked(void) {
    x.shape[0] = residual.shape[0] = out.shape[0] = 0;
    x.data = residual.data = out.data = NULL;
    CHECK(accepted());
    x.shape[0] = residual.shape[0] = out.shape[0] = 0;
    options.tactic = "none";
    CHECK(refused(TMM_E_UNKNOWN_TACTIC, "none"));
}

static void test_a_plan_writes_nothing_and_keeps_within_its_capacity(void) {
    const char *names[2] = {NULL, NULL};
    tmm_plan plan = {.fitting = names, .capacity = 1};
    options.plan_only = &plan;
    CHECK(tmm_linear(&out, &x, &weight, &options, NULL) == TMM_OK);
    CHECK(memory[400] == 0x3F80);
    CHECK(plan.tactic && plan.count >= 1 && names[0] && !names[1]);
    CHECK(strcmp(plan.key, "bfloat16,plain,ungated,batch=1,m=2,n=4,k=8") == 0);
    reset();
}

int main(void) {
    reset();
    CHECK(accepted());
    test_null_arguments_are_named();
    test_every_operand_is_checked_alike();
    test_a_device_without_kernels_says_what_to_do();
    test_bad_options_are_refused();
    test_a_newer_callers_options_work_until_they_use_a_new_field();
    test_out_may_touch_an_input_but_not_overlap_it();
    test_out_may_be_the_residual_only_as_the_same_view();
    test_out_may_not_overlap_a_packed_weight();
    test_strides_that_are_never_stepped_along_may_be_anything();
    test_an_empty_result_is_still_checked();
    test_a_plan_writes_nothing_and_keeps_within_its_capacity();
    return 0;
}
