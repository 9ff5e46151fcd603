/* Packs and multiplies with the structs of 0.1.0, whose options are shorter than today's. */
#include <thinmm/thinmm.h>

#include "check.h"

#ifdef THINMM_WEIGHT_H
#error "These are today's headers."
#endif

enum { N = 16, K = 64, BF16_ONE = 0x3F80, E4M3_TWO = 0x40 };

int main(void) {
    static uint8_t codes[N * K];
    static uint16_t ones[K];
    static _Alignas(128) char storage[1 << 14];
    float scale = 0.25F, kept = 0, product[N];
    for (int i = 0; i < N * K; i++) codes[i] = E4M3_TWO, ones[i % K] = BF16_ONE;

    const tmm_device cpu = {TMM_CPU, 0};
    const tmm_tensor weight = tmm_matrix(codes, cpu, TMM_F8_E4M3FN, N, K);
    const tmm_tensor given = tmm_matrix(&scale, cpu, TMM_F32, 1, 1);
    const tmm_pack_options packing = {sizeof packing, TMM_FORMAT_FP8, .scale = &given};
    tmm_packed packed;
    CHECK(tmm_pack_plan(&packed, &weight, &packing, NULL) == TMM_OK);
    CHECK(packed.nbytes <= (int64_t)sizeof storage);
    packed.data = storage;
    CHECK(tmm_pack(&packed, &weight, &packing, NULL) == TMM_OK);

    const tmm_tensor x = tmm_vector(ones, cpu, TMM_BF16, K);
    const tmm_tensor out = tmm_vector(product, cpu, TMM_F32, N);
    const tmm_gemm_options options = {.struct_size = sizeof options, .activation = TMM_RELU};
    CHECK(tmm_linear_packed(&out, &x, &packed, &options, NULL) == TMM_OK && product[N - 1] == 32);
    const tmm_tensor back = tmm_matrix(&kept, cpu, TMM_F32, 1, 1);
    CHECK(tmm_unpack_scale(&back, &packed, NULL, NULL) == TMM_OK && kept == scale);
    return 0;
}
