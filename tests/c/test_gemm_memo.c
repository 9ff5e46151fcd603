#include "gemm/memo.h"
#include "gemm_fixture.h"

static int32_t questions;

static int32_t count_question(const tmm_problem *problem, const tmm_device_info *info) {
    (void)problem, (void)info;
    return ++questions;
}

static const tmm_backend counter = {.choose_tactic = count_question};
static const tmm_problem base = {.batch = 1, .m = 1, .n = 8, .k = 8, .x = {.data = memory}};
static const tmm_device_info base_info = {.cores = 1};

static bool asks_the_model(const tmm_problem *problem, const tmm_device_info *info) {
    (void)tmm_modelled_tactic(&counter, &base, &base_info);
    const int32_t before = questions;
    const int32_t answer = tmm_modelled_tactic(&counter, problem, info);
    CHECK(tmm_modelled_tactic(&counter, problem, info) == answer);
    return questions > before;
}

#define CHECK_MATTERS(change)                   \
    do {                                        \
        tmm_problem problem = base;             \
        tmm_device_info info = base_info;       \
        change;                                 \
        CHECK(asks_the_model(&problem, &info)); \
    } while (0)

#define CHECK_OPERAND_MATTERS(name)                \
    CHECK_MATTERS(problem.name.data = memory + 4); \
    CHECK_MATTERS(problem.name.dtype = TMM_F32);   \
    CHECK_MATTERS(problem.name.batch_stride = 1);  \
    CHECK_MATTERS(problem.name.row_stride = 1);    \
    CHECK_MATTERS(problem.name.column_stride = 1)

static void test_whatever_a_model_may_read_is_in_the_key(void) {
    CHECK_MATTERS(problem.batch++);
    CHECK_MATTERS(problem.m++);
    CHECK_MATTERS(problem.n++);
    CHECK_MATTERS(problem.k++);
    CHECK_OPERAND_MATTERS(x);
    CHECK_OPERAND_MATTERS(weight);
    CHECK_OPERAND_MATTERS(bias);
    CHECK_OPERAND_MATTERS(residual);
    CHECK_OPERAND_MATTERS(out);
    CHECK_MATTERS(problem.packed.format = TMM_FORMAT_FP8);
    CHECK_OPERAND_MATTERS(norm.weight);
    CHECK_MATTERS(problem.packed.group_size = 32);
    CHECK_MATTERS(problem.packed.scale_dtype = TMM_F16);
    CHECK_MATTERS(problem.packed.zero = TMM_ZERO_OFFSET);
    CHECK_MATTERS(problem.packed.flags = TMM_HAS_GROUP_INDEX);
    CHECK_MATTERS(problem.groups.table = (const void *)memory);
    CHECK_MATTERS(problem.groups.experts++);
    CHECK_MATTERS(problem.groups.rows++);
    CHECK_MATTERS(problem.packed.dtype = TMM_F16);
    CHECK_MATTERS(problem.packed.scaling = TMM_SCALE_PER_BLOCK);
    CHECK_MATTERS(problem.activation = TMM_RELU);
    CHECK_MATTERS(problem.gate = TMM_GATE_HALVES);
    CHECK_MATTERS(problem.flags = TMM_BATCH_INVARIANT);
    CHECK_MATTERS(info.device.type = TMM_CUDA);
    CHECK_MATTERS(info.device.index++);
    CHECK_MATTERS(info.cores++);
    CHECK_MATTERS(info.capability++);
}

static void test_the_same_shape_in_another_layer_is_remembered(void) {
    tmm_problem problem = base;
    problem.x.data = memory + 8;
    CHECK(!asks_the_model(&problem, &base_info));
}

static void test_a_decoders_few_shapes_all_stay(void) {
    tmm_problem problem = base;
    const int32_t before = questions;
    for (int32_t call = 0; call < 100; call++) {
        problem.n = 100 + call % 20;
        CHECK(tmm_modelled_tactic(&counter, &problem, &base_info) == before + 1 + call % 20);
    }
}

int main(void) {
    test_whatever_a_model_may_read_is_in_the_key();
    test_the_same_shape_in_another_layer_is_remembered();
    test_a_decoders_few_shapes_all_stay();
    return 0;
}
