/* Every GPU tactic against the CPU, on small integers, whose sums are exact in any order.
 *
 * `test_cuda SHAPE PATTERN` runs one shape, on the tactics whose names match: racecheck is slow. */
#include <regex.h>
#include <stdbool.h>
#include <string.h>

#include "check.h"
#include "thinmm/thinmm.h"

enum { SKIPPED = 77 };

#ifndef TMM_TEST_CUDA
int main(void) {
    (void)puts("skipped: built without CUDA");
    return SKIPPED;
}
#else
#include <cuda_runtime_api.h>

static const tmm_device cpu = {TMM_CPU, 0};
static const tmm_device gpu = {TMM_CUDA, 0};
static tmm_error err;
static int wrong;

#define CHECK_OK(call) CHECK((call) == TMM_OK || (puts(err.message), 0))

/* One for each way in which the kernels read a weight. */
typedef struct storage {
    const char *name;
    tmm_format format;
    tmm_dtype codes, scale; /* None for 16-bit values, and for scales of x's dtype. */
    int64_t group;          /* Columns, or -1 for a whole row. */
    tmm_zero zero;
} storage;

static const storage storages[] = {
    {.name = "rows"},
    {.name = "columns"},
    {.name = "tiled", .format = TMM_FORMAT_TILED},
    {.name = "lossless", .format = TMM_FORMAT_LOSSLESS},
    {"fp8", TMM_FORMAT_FP8, TMM_F8_E4M3FN, TMM_F32, -1, TMM_ZERO_FIXED},
    {"fp8 blocks", TMM_FORMAT_FP8, TMM_F8_E4M3FN, TMM_F32, TMM_SCALE_BLOCK, TMM_ZERO_FIXED},
    {"int4", TMM_FORMAT_INT4, TMM_U8, TMM_DTYPE_NONE, 128, TMM_ZERO_INTEGER},
    {"int4 by 32", TMM_FORMAT_INT4, TMM_U8, TMM_DTYPE_NONE, 32, TMM_ZERO_OFFSET},
    {"int4 by 96", TMM_FORMAT_INT4, TMM_U8, TMM_F32, 96, TMM_ZERO_FIXED},
    {"int8", TMM_FORMAT_INT8, TMM_I8, TMM_DTYPE_NONE, -1, TMM_ZERO_FIXED},
    {"int8 by 64", TMM_FORMAT_INT8, TMM_U8, TMM_F32, 64, TMM_ZERO_INTEGER},
    {"mxfp4", TMM_FORMAT_MXFP4, TMM_U8, TMM_F8_E8M0FNU, 32, TMM_ZERO_FIXED},
    {"nvfp4", TMM_FORMAT_NVFP4, TMM_U8, TMM_F8_E4M3FN, 16, TMM_ZERO_FIXED},
};

typedef struct shape {
    int64_t m, n, k;
    tmm_gate gate;
} shape;

/* One matrix, in both memories. */
typedef struct twin {
    tmm_tensor host, device;
    size_t bytes;
} twin;

static uint32_t next_random(void) {
    static uint32_t state = 1;
    state = state * 1664525U + 1013904223U;
    return state >> 16;
}

/* Values from -2 to 2, with so many zeros that a lossless table needs its free slot. */
static void fill(void *data, tmm_dtype dtype, int64_t count) {
    static const uint16_t bf16[] = {0, 0x3F80, 0xBF80, 0x4000, 0xC000};
    static const uint16_t f16[] = {0, 0x3C00, 0xBC00, 0x4000, 0xC000};
    static const uint8_t e4m3[] = {0, 0x38, 0xB8, 0x40, 0xC0};
    static const float f32[] = {0.5F, 1.0F, -1.0F, 2.0F, -2.0F};
    for (int64_t i = 0; i < count; i++) {
        const uint32_t pick = next_random() % 5;
        if (dtype == TMM_F32) {
            ((float *)data)[i] = f32[pick];
        } else if (dtype == TMM_F8_E4M3FN) {
            ((uint8_t *)data)[i] = e4m3[pick];
        } else if (dtype == TMM_F8_E8M0FNU) {
            ((uint8_t *)data)[i] = (uint8_t)(125 + pick);
        } else if (dtype == TMM_U8 || dtype == TMM_I8) {
            ((uint8_t *)data)[i] = (uint8_t)next_random();
        } else {
            ((uint16_t *)data)[i] = dtype == TMM_BF16 ? bf16[pick] : f16[pick];
        }
    }
}

static void upload(const twin *t) {
    CHECK(cudaMemcpy(t->device.data, t->host.data, t->bytes, cudaMemcpyHostToDevice) ==
          cudaSuccess);
}

static twin random_twin(tmm_dtype dtype, int64_t rows, int64_t columns) {
    twin t = {tmm_matrix(NULL, cpu, dtype, rows, columns),
              tmm_matrix(NULL, gpu, dtype, rows, columns),
              (size_t)(rows * columns) * tmm_dtype_size(dtype)};
    t.host.data = malloc(t.bytes);
    CHECK(t.host.data && cudaMalloc(&t.device.data, t.bytes) == cudaSuccess);
    fill(t.host.data, dtype, rows * columns);
    upload(&t);
    return t;
}

static void free_twin(const twin *t) {
    free(t->host.data);
    CHECK(cudaFree(t->device.data) == cudaSuccess);
}

static int twins_agree(const twin *t) {
    void *copy = malloc(t->bytes);
    CHECK(copy &&
          cudaMemcpy(copy, t->device.data, t->bytes, cudaMemcpyDeviceToHost) == cudaSuccess);
    int agree = 1;
    if (t->host.dtype == TMM_F32) {
        const float *ours = copy;
        const float *theirs = t->host.data;
        for (size_t i = 0; i < t->bytes / sizeof(float); i++) agree &= ours[i] == theirs[i];
    } else {
        agree = memcmp(copy, t->host.data, t->bytes) == 0;
    }
    free(copy);
    return agree;
}

static void *allocate(tmm_device device, int64_t bytes) {
    void *memory = device.type == TMM_CPU ? malloc((size_t)bytes) : NULL;
    if (device.type == TMM_CUDA) CHECK(cudaMalloc(&memory, (size_t)bytes) == cudaSuccess);
    return memory;
}

static tmm_weight pack(const tmm_tensor *weight, tmm_pack_options options) {
    static void *workspace;
    if (!workspace) workspace = allocate(gpu, TMM_PACK_WORKSPACE_BYTES);
    options.struct_size = sizeof options;
    options.workspace = workspace;
    tmm_weight packed = {.struct_size = sizeof packed};
    CHECK_OK(tmm_weight_plan(&packed, weight, &options, &err));
    packed.data = allocate(weight->device, packed.nbytes);
    CHECK_OK(tmm_weight_pack(&packed, weight, &options, &err));
    return packed;
}

static void check_round_trip(const twin *weight, const tmm_weight *packed) {
    CHECK(cudaMemset(weight->device.data, 0xFF, weight->bytes) == cudaSuccess);
    CHECK_OK(tmm_weight_unpack(&weight->device, packed, NULL, NULL, &err));
    CHECK(twins_agree(weight));
}

static bool has_nibbles(const storage *stored) {
    return stored->codes == TMM_U8 && stored->format != TMM_FORMAT_INT8;
}

static tmm_pack_options pack_options(const storage *stored, int64_t k, const tmm_tensor *scale,
                                     const tmm_tensor *zero) {
    const bool integers = stored->format == TMM_FORMAT_INT4 || stored->format == TMM_FORMAT_INT8;
    return (tmm_pack_options){.format = stored->format,
                              .scale = stored->codes ? scale : NULL,
                              .zero = stored->zero == TMM_ZERO_INTEGER ? zero : NULL,
                              .offset = stored->zero == TMM_ZERO_OFFSET ? zero : NULL,
                              .group_size = integers ? stored->group : 0,
                              .k = has_nibbles(stored) ? k : 0};
}

static twin random_weight(const storage *stored, tmm_dtype dtype, shape s) {
    if (!has_nibbles(stored)) return random_twin(stored->codes ? stored->codes : dtype, s.n, s.k);
    const twin codes = random_twin(TMM_U8, s.n, (s.k + 1) / 2);
    for (int64_t row = 1; s.k % 2 && row <= s.n; row++) /* The spare nibble comes back as 0. */
        ((uint8_t *)codes.host.data)[row * (s.k + 1) / 2 - 1] &= 15;
    upload(&codes);
    return codes;
}

static tmm_status multiply(const tmm_tensor *out, const tmm_tensor *x, tmm_tensor weight,
                           const tmm_weight *packed, const storage *stored,
                           const tmm_gemm_options *options) {
    if (stored->format) return tmm_linear_weight(out, x, packed, options, &err);
    if (strcmp(stored->name, "columns") == 0)
        weight.strides[0] = 1, weight.strides[1] = weight.shape[0];
    return tmm_linear(out, x, &weight, options, &err);
}

static int check_tactics(shape s, const storage *stored, tmm_dtype dtype, tmm_dtype out_dtype,
                         const regex_t *wanted) {
    const bool blocks = stored->format == TMM_FORMAT_FP8 && stored->group > 0;
    const int64_t groups = stored->group > 0 ? (s.k + stored->group - 1) / stored->group : 1;
    const twin x = random_twin(dtype, s.m, s.k);
    const twin weight = random_weight(stored, dtype, s);
    const twin scale = random_twin(stored->scale ? stored->scale : dtype,
                                   blocks ? (s.n + 127) / 128 : s.n, groups);
    const twin zero = random_twin(
        stored->zero == TMM_ZERO_INTEGER ? stored->codes : scale.host.dtype, s.n, groups);
    for (size_t i = 0; stored->zero == TMM_ZERO_INTEGER && has_nibbles(stored) && i < zero.bytes;
         i++)
        ((uint8_t *)zero.host.data)[i] %= 17;
    upload(&zero);
    const twin bias = random_twin(dtype, 1, s.n);
    const twin residual = random_twin(dtype, s.m, s.gate ? s.n / 2 : s.n);
    const twin out = random_twin(out_dtype, s.m, s.gate ? s.n / 2 : s.n);
    tmm_weight on_host = {0};
    tmm_weight on_device = {0};
    if (stored->format) {
        on_host = pack(&weight.host, pack_options(stored, s.k, &scale.host, &zero.host));
        on_device = pack(&weight.device, pack_options(stored, s.k, &scale.device, &zero.device));
        check_round_trip(&weight, &on_device);
    }

    tmm_tensor bias_view = tmm_vector(bias.host.data, cpu, dtype, s.n);
    tmm_gemm_options options = {.struct_size = sizeof options,
                                .bias = &bias_view,
                                .residual = &residual.host,
                                .activation = s.gate ? TMM_RELU : TMM_ACTIVATION_NONE,
                                .gate = s.gate};
    CHECK_OK(multiply(&out.host, &x.host, weight.host, &on_host, stored, &options));
    bias_view = tmm_vector(bias.device.data, gpu, dtype, s.n);
    options.residual = &residual.device;
    int ran = 0;
    for (int t = 0; (options.tactic = tmm_tactic_name(TMM_CUDA, t)); t++) {
        if (regexec(wanted, options.tactic, 0, NULL, 0) != 0) continue;
        options.flags = next_random() % 2 ? TMM_STATIC_WEIGHT : 0;
        CHECK(cudaMemset(out.device.data, 0xFF, out.bytes) == cudaSuccess);
        const tmm_status status =
            multiply(&out.device, &x.device, weight.device, &on_device, stored, &options);
        if (status == TMM_E_TACTIC_DOES_NOT_FIT) continue;
        CHECK_OK(status);
        const int agree = twins_agree(&out);
        if (!agree)
            (void)printf("%s, %s, m=%d n=%d k=%d\n", options.tactic, stored->name, (int)s.m,
                         (int)s.n, (int)s.k);
        wrong += !agree;
        ran++;
    }

    const twin *twins[] = {&x, &weight, &scale, &zero, &bias, &residual, &out};
    for (size_t i = 0; i < sizeof twins / sizeof twins[0]; i++) free_twin(twins[i]);
    free(on_host.data);
    CHECK(cudaFree(on_device.data) == cudaSuccess);
    return ran;
}

/* Tiny values beside a 1: some units get a few patches, and some so many that they spill. */
static void check_patches_survive(void) {
    const twin weight = random_twin(TMM_BF16, 40, 2048);
    uint16_t *bits = weight.host.data;
    for (int i = 0; i < 40 * 2048; i++) {
        if (next_random() % (i % 2048 < 128 ? 20 : 500) == 0) bits[i] = (uint16_t)next_random();
    }
    upload(&weight);
    const tmm_weight packed =
        pack(&weight.device, (tmm_pack_options){.format = TMM_FORMAT_LOSSLESS});
    CHECK(packed.format == TMM_FORMAT_LOSSLESS);
    check_round_trip(&weight, &packed);
    CHECK(cudaFree(packed.data) == cudaSuccess);
    free_twin(&weight);
}

int main(int argc, char **argv) {
    if (tmm_device_count(TMM_CUDA) == 0) {
        tmm_device_info info;
        CHECK(tmm_describe_device(&info, gpu, &err) == TMM_E_CUDA_DRIVER);
        (void)printf("skipped: %s\n", err.message);
        return SKIPPED;
    }
    regex_t wanted;
    CHECK(regcomp(&wanted, argc > 2 ? argv[2] : ".", REG_EXTENDED | REG_NOSUB) == 0);
    static const shape shapes[] = {{3, 48, 1096, 0},   {13, 41, 841, 0},  {64, 48, 520, 1},
                                   {1, 16, 64, 0},     {3, 136, 2880, 0}, {13, 301, 1001, 0},
                                   {31, 270, 1224, 1}, {64, 272, 840, 2}, {131, 264, 1096, 0}};
    int ran = 0;
    for (size_t i = 0; i < sizeof shapes / sizeof shapes[0]; i++) {
        if (argc > 1 && strtoul(argv[1], NULL, 10) != i) continue;
        for (size_t j = 0; j < sizeof storages / sizeof storages[0]; j++) {
            const storage *stored = &storages[j];
            const int half = stored->format != TMM_FORMAT_LOSSLESS && (i + j) % 2;
            const tmm_dtype dtype = half ? TMM_F16 : TMM_BF16;
            /* An fp32 output shows the exact sums; only a 16-bit one goes through shared memory. */
            ran += check_tactics(shapes[i], stored, dtype, TMM_F32, &wanted);
            ran += check_tactics(shapes[i], stored, dtype, dtype, &wanted);
        }
    }
    regfree(&wanted);
    check_patches_survive();
    CHECK(ran > 0 && wrong == 0);
    (void)printf("%d multiplications agree with the CPU\n", ran);
    return 0;
}
#endif
