/* The C interface of routed experts, on the CPU. */
#include <string.h>

#include "check.h"
#include "cpu/common/numbers.h"

enum { TOKENS = 3, EXPERTS = 4, TOP_K = 2, HIDDEN = 5, WIDTH = 3 };

static const tmm_device cpu = {TMM_CPU, 0};
static tmm_error err;

static uint16_t x_values[TOKENS][HIDDEN];
static uint16_t up_values[EXPERTS][WIDTH][HIDDEN];
static uint16_t down_values[EXPERTS][HIDDEN][WIDTH];
static int32_t id_values[TOKENS][TOP_K];
static float weight_values[TOKENS][TOP_K];
static float out_values[TOKENS][HIDDEN];

static void fill(uint16_t *values, size_t bytes, int period) {
    for (size_t i = 0; i < bytes / 2; i++) values[i] = narrow_bf16((float)((int)i % period - 2));
}

static tmm_tensor stack_of(void *values, int64_t n, int64_t k) {
    return (tmm_tensor){values, cpu, TMM_BF16, 3, 0, {EXPERTS, n, k}, {n * k, k, 1}};
}

static float expected(int token, int column) {
    float total = 0;
    for (int j = 0; j < TOP_K; j++) {
        const int e = id_values[token][j];
        for (int i = 0; i < WIDTH; i++) {
            float hidden = 0;
            for (int h = 0; h < HIDDEN; h++) {
                hidden += widen_bf16(x_values[token][h]) * widen_bf16(up_values[e][i][h]);
            }
            total +=
                weight_values[token][j] * fmaxf(hidden, 0) * widen_bf16(down_values[e][column][i]);
        }
    }
    return total;
}

static void test_route(const tmm_tensor *ids, const tmm_tensor *weights) {
    float values[TOKENS][EXPERTS] = {{0, 0, 0, 0}, {-9, 1, -9, 1}, {2, -9, 2, -9}};
    const tmm_tensor logits = tmm_matrix(values, cpu, TMM_F32, TOKENS, EXPERTS);
    CHECK(tmm_route(ids, weights, &logits, NULL, &err) == TMM_OK && weight_values[0][1] == 0.25F);
    tmm_route_options options = {.struct_size = sizeof options, .flags = TMM_RENORMALIZE};
    CHECK(tmm_route(ids, weights, &logits, &options, &err) == TMM_OK);
    CHECK(memcmp(id_values, (int32_t[]){0, 1, 1, 3, 0, 2}, sizeof id_values) == 0);
    CHECK(weight_values[1][0] == 0.5F && weight_values[2][1] == 0.5F);

    CHECK(tmm_route(NULL, weights, &logits, NULL, &err) == TMM_E_NULL_ARGUMENT);
    CHECK(tmm_route(weights, ids, &logits, NULL, &err) == TMM_E_ROUTING_DTYPE);
    const tmm_tensor over_ids = tmm_matrix(id_values, cpu, TMM_F32, TOKENS, TOP_K);
    CHECK(tmm_route(ids, &over_ids, &logits, NULL, &err) == TMM_E_OUT_OVERLAPS_INPUT);
    options.score = (tmm_score)3;
    CHECK(tmm_route(ids, weights, &logits, &options, &err) == TMM_E_OPTION_VALUE);
}

static void test_experts(const tmm_tensor *ids, const tmm_tensor *weights) {
    fill(x_values[0], sizeof x_values, 4);
    fill(up_values[0][0], sizeof up_values, 7);
    fill(down_values[0][0], sizeof down_values, 6);
    const tmm_tensor x = tmm_matrix(x_values, cpu, TMM_BF16, TOKENS, HIDDEN);
    const tmm_tensor out = tmm_matrix(out_values, cpu, TMM_F32, TOKENS, HIDDEN);
    const tmm_tensor up_stack = stack_of(up_values, WIDTH, HIDDEN);
    const tmm_tensor down_stack = stack_of(down_values, HIDDEN, WIDTH);
    const tmm_expert_layer up = {.plain = &up_stack};
    const tmm_expert_layer down = {.plain = &down_stack};
    tmm_experts_options options = {.struct_size = sizeof options, .activation = TMM_RELU};

    int64_t bytes = -1;
    CHECK(tmm_experts_workspace(&bytes, &x, &up, &down, ids, weights, &options, &err) == TMM_OK);
    CHECK(bytes == 0);
    CHECK(tmm_experts(&out, &x, &up, &down, ids, weights, &options, &err) == TMM_OK);
    for (int token = 0; token < TOKENS; token++) {
        for (int i = 0; i < HIDDEN; i++) CHECK(out_values[token][i] == expected(token, i));
    }

    const tmm_weight packed = {.struct_size = sizeof packed};
    const tmm_expert_layer neither = {0};
    const tmm_expert_layer both = {&up_stack, &packed, NULL};
    CHECK(tmm_experts(&out, &x, NULL, &down, ids, weights, NULL, &err) == TMM_E_NULL_ARGUMENT);
    CHECK(tmm_experts(&out, &x, &neither, &down, ids, weights, NULL, &err) == TMM_E_NULL_ARGUMENT);
    CHECK(tmm_experts(&out, &x, &both, &down, ids, weights, NULL, &err) == TMM_E_OPTION_VALUE);
    CHECK(tmm_experts(NULL, &x, &up, &down, ids, weights, NULL, &err) == TMM_E_NULL_ARGUMENT);
    options.flags = TMM_STATIC_WEIGHT;
    CHECK(tmm_experts(&out, &x, &up, &down, ids, weights, &options, &err) == TMM_E_OPTION_VALUE);
    options.struct_size = 8;
    CHECK(tmm_experts(&out, &x, &up, &down, ids, weights, &options, &err) == TMM_E_STRUCT_SIZE);
}

int main(void) {
    const tmm_tensor ids = tmm_matrix(id_values, cpu, TMM_I32, TOKENS, TOP_K);
    const tmm_tensor weights = tmm_matrix(weight_values, cpu, TMM_F32, TOKENS, TOP_K);
    test_route(&ids, &weights);
    test_experts(&ids, &weights);
    return 0;
}
