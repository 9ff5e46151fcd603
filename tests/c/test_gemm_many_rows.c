#include "gemm/many_rows.h"
#include "gemm_fixture.h"

static bool is_handed_over(int64_t rows, const tmm_weight *packed, int32_t capability) {
    const tmm_tensor x = TENSOR(0, rows, 8), weight = TENSOR(0, 4, 8);
    const tmm_call call = {.x = &x, .weight = packed ? NULL : &weight, .packed = packed};
    const tmm_device_info gpu = {.device = {TMM_CUDA, 0}, .capability = capability};
    return tmm_has_many_rows(&call, &gpu);
}

static void check_limit(int64_t most, const tmm_weight *packed, int32_t capability) {
    CHECK(most >= TMM_FEW_ROWS);
    CHECK(!is_handed_over(most, packed, capability));
    CHECK(is_handed_over(most + 1, packed, capability));
}

static void test_gpus_that_were_not_measured_hand_over_sooner(void) {
    const tmm_weight packed = {.format = TMM_FORMAT_INT4, .scaling = TMM_SCALE_PER_GROUP};
    check_limit(128, NULL, 90);
    check_limit(768, &packed, 90);
    static const int32_t others[] = {80, 89, 100, 120};
    for (size_t i = 0; i < sizeof others / sizeof others[0]; i++) {
        check_limit(32, NULL, others[i]);
        check_limit(128, &packed, others[i]);
    }
}

int main(void) {
    test_gpus_that_were_not_measured_hand_over_sooner();
    return 0;
}
