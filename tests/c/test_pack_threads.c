/* Multiplying and unpacking on some threads while another repacks. */
#include <pthread.h>
#include <stdatomic.h>

#include "gemm_fixture.h"

enum { N = 64, K = 1024, READERS = 2, ROUNDS = 100 };

static uint16_t versions[2][N * K];
static float products[2][N];
static tmm_weight packed = {.struct_size = sizeof packed};
static atomic_int readers_left = READERS;

static tmm_tensor version(int32_t which) {
    return tmm_matrix(versions[which], cpu, TMM_BF16, N, K);
}

static void multiply(float product[N]) {
    const tmm_tensor x = TENSOR(0, K), out = tmm_vector(product, cpu, TMM_F32, N);
    CHECK(tmm_linear_weight(&out, &x, &packed, NULL, NULL) == TMM_OK);
}

static void repack(int32_t which) {
    const tmm_tensor values = version(which);
    CHECK(tmm_weight_repack(&packed, &values, NULL, NULL) == TMM_OK);
}

static bool is_either(const void *found, const void *both, size_t size) {
    return memcmp(found, both, size) == 0 || memcmp(found, (const char *)both + size, size) == 0;
}

static void *read_whole_versions(void *values) {
    const tmm_tensor out = tmm_matrix(values, cpu, TMM_BF16, N, K);
    for (int32_t round = 0; round < ROUNDS; round++) {
        float product[N];
        multiply(product);
        CHECK(is_either(product, products, sizeof product));
        CHECK(tmm_weight_unpack(&out, &packed, NULL, NULL, NULL) == TMM_OK);
        CHECK(is_either(values, versions, sizeof versions[0]));
    }
    readers_left--;
    return NULL;
}

/* Their outliers lie in different rows, so the lossless format's list of them moves. */
static void make_versions(void) {
    for (int32_t i = 0; i < K; i++) memory[i] = 0x3F80;
    for (int32_t which = 0; which < 2; which++) {
        for (int32_t i = 0; i < N * K; i++) {
            const bool is_outlier = i / K == which * (N - 1) && i % 32 == 0;
            versions[which][i] =
                (uint16_t)(is_outlier ? 0x0800 + i % K * 8 : 0x3F80 + which + i % 97);
        }
    }
    const tmm_tensor first = version(0);
    const tmm_pack_options options = {.struct_size = sizeof options, .format = TMM_FORMAT_LOSSLESS};
    CHECK(tmm_weight_plan(&packed, &first, &options, NULL) == TMM_OK);
    CHECK(packed.format == TMM_FORMAT_LOSSLESS);
    packed.data = malloc((size_t)packed.nbytes);
    CHECK(tmm_weight_pack(&packed, &first, &options, NULL) == TMM_OK);
    for (int32_t which = 0; which < 2; which++) {
        repack(which);
        multiply(products[which]);
    }
}

int main(void) {
    static uint16_t unpacked[READERS][N * K];
    make_versions();
    pthread_t readers[READERS];
    for (int32_t i = 0; i < READERS; i++) {
        CHECK(pthread_create(&readers[i], NULL, read_whole_versions, unpacked[i]) == 0);
    }
    for (int32_t turn = 0; readers_left; turn++) repack(turn % 2);
    for (int32_t i = 0; i < READERS; i++) CHECK(pthread_join(readers[i], NULL) == 0);
    free(packed.data);
    return 0;
}
