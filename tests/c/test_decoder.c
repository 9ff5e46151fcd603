/* The decoder's operations and step through the C interface, on memory of exactly their size. */
#include <math.h>
#include <string.h>

#include "check.h"
#include "thinmm/thinmm.h"

enum { HEADS = 2, HEAD_DIM = 8, WIDTH = HEADS * HEAD_DIM, ONE = 0x3F80, TWO = 0x4000 };

static const tmm_device cpu = {TMM_CPU, 0};
static void *blocks[32];
static size_t block_count;

static void *allocate(int64_t bytes) {
    CHECK(bytes > 0 && block_count < sizeof blocks / sizeof *blocks);
    void *block = blocks[block_count++] = calloc(1, (size_t)bytes);
    CHECK(block);
    return block;
}

static tmm_tensor filled(uint16_t bits, int32_t ndim, const int64_t *shape) {
    tmm_tensor tensor = {.device = cpu, .dtype = TMM_BF16, .ndim = ndim};
    int64_t count = 1;
    for (int32_t i = ndim - 1; i >= 0; count *= shape[i--]) {
        tensor.shape[i] = shape[i], tensor.strides[i] = count;
    }
    uint16_t *values = tensor.data = allocate(2 * count);
    for (int64_t i = 0; i < count; i++) values[i] = bits;
    return tensor;
}

static uint16_t bits_at(const tmm_tensor *tensor, int64_t index) {
    return ((const uint16_t *)tensor->data)[index];
}

static void test_attention_stays_inside_its_ring_and_its_workspace(void) {
    enum { CAPACITY = 300 };
    const tmm_tensor q = filled(0, 3, (int64_t[]){1, HEADS, HEAD_DIM});
    const tmm_tensor out = filled(0, 3, q.shape), k = filled(TWO, 3, (int64_t[]){1, 1, HEAD_DIM});
    const tmm_tensor keys = filled(ONE, 4, (int64_t[]){1, 1, CAPACITY, HEAD_DIM});
    const tmm_tensor values = filled(TWO, 4, keys.shape);
    int64_t length = 0;
    const tmm_tensor lengths = tmm_vector(&length, cpu, TMM_I64, 1);
    tmm_attend_options options = {
        .struct_size = sizeof options, .sequences.lengths = &lengths, .cache = {&keys, &values}};
    CHECK(tmm_attend(&out, &q, &k, &k, NULL, &options, NULL) == TMM_E_DECODER_WORKSPACE);
    CHECK(tmm_attend_workspace(&options.workspace_bytes, &q, &k, NULL) == TMM_OK);
    options.workspace = allocate(options.workspace_bytes);
    const int64_t cases[] = {0, 17, CAPACITY - 1, CAPACITY + 5, INT64_MAX, INT64_MIN};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        length = cases[i];
        memset(out.data, 0, sizeof(uint16_t) * WIDTH);
        CHECK(tmm_attend(&out, &q, &k, &k, NULL, &options, NULL) == TMM_OK);
        CHECK(bits_at(&out, 0) == TWO && bits_at(&out, WIDTH - 1) == TWO);
    }
    CHECK(bits_at(&keys, 5 * HEAD_DIM) == TWO && bits_at(&keys, 6 * HEAD_DIM) == ONE);
    options.workspace = out.data;
    CHECK(tmm_attend(&out, &q, &k, &k, NULL, &options, NULL) == TMM_E_DECODER_TARGET);
}

/* With weights of 1 / WIDTH, every multiplication takes a mean, and each sum is exact. */
static void test_a_step_computes_a_known_result(void) {
    enum { SIXTEENTH = 0x3D80, VOCABULARY = 3 };
    const tmm_tensor square = filled(SIXTEENTH, 2, (int64_t[]){WIDTH, WIDTH});
    const tmm_tensor tall = filled(SIXTEENTH, 2, (int64_t[]){2 * WIDTH, WIDTH});
    const tmm_tensor table = filled(ONE, 2, (int64_t[]){VOCABULARY, WIDTH});
    const tmm_layer layer = {.struct_size = sizeof layer,
                             .heads = HEADS,
                             .kv_heads = 1,
                             .head_dim = HEAD_DIM,
                             .qkv = {{.plain = &tall}},
                             .output.plain = &square,
                             .gate_up = {{.plain = &tall}},
                             .activation = TMM_RELU,
                             .down.plain = &square};
    const tmm_layer *const layers[] = {&layer};
    const tmm_decoder decoder = {.struct_size = sizeof decoder,
                                 .embedding.plain = &table,
                                 .layers = layers,
                                 .layer_count = 1,
                                 .head.plain = &table};
    int64_t token = 2, length = 0;
    float results[VOCABULARY] = {0};
    const tmm_tensor tokens = tmm_vector(&token, cpu, TMM_I64, 1);
    const tmm_tensor lengths = tmm_vector(&length, cpu, TMM_I64, 1);
    const tmm_tensor hidden = filled(0, 2, (int64_t[]){1, WIDTH});
    const tmm_tensor logits = tmm_matrix(results, cpu, TMM_F32, 1, VOCABULARY);
    tmm_step_buffers buffers = {sizeof buffers, &tokens, &hidden, &logits,
                                .sequences.lengths = &lengths};
    CHECK(tmm_step_workspace(&buffers.workspace_bytes, &decoder, &buffers, NULL) == TMM_OK);
    buffers.workspace = allocate(buffers.workspace_bytes);
    tmm_step *step = NULL;
    CHECK(tmm_step_create(&step, &decoder, &buffers, NULL) == TMM_OK);
    CHECK(tmm_step_run(step, NULL, NULL) == TMM_E_STEP_WITHOUT_CACHE);
    const tmm_tensor keys = filled(0, 4, (int64_t[]){1, 1, 2, HEAD_DIM});
    const tmm_tensor values = filled(0, 4, keys.shape);
    CHECK(tmm_step_attach(step, &(tmm_cache){&keys, &values}, NULL, NULL) == TMM_OK);
    for (; length < 3; length++) {
        results[2] = NAN;
        CHECK(tmm_step_run(step, NULL, NULL) == TMM_OK);
        CHECK(results[2] == WIDTH * (2 + 2 * 2)); /* Attention doubles x, and the MLP adds x * x. */
    }
    token = VOCABULARY;
    CHECK(tmm_step_run(step, NULL, NULL) == TMM_E_UNPACK_ROW);
    tmm_step_destroy(step);
}

static void test_null_arguments_are_refused(void) {
    const tmm_tensor x = filled(ONE, 2, (int64_t[]){1, WIDTH});
    const tmm_decoder decoder = {.struct_size = sizeof decoder, .layer_count = 1};
    const tmm_step_buffers buffers = {.struct_size = sizeof buffers, .hidden = &x};
    tmm_step *step = NULL;
    int64_t bytes = 0;
    const tmm_status statuses[] = {tmm_rescale(NULL, &x, NULL, NULL),
                                   tmm_rescale(&x, NULL, NULL, NULL),
                                   tmm_embed(&x, NULL, NULL, 0, NULL, NULL),
                                   tmm_embed(&x, &(tmm_projection){0}, NULL, 0, NULL, NULL),
                                   tmm_attend(NULL, NULL, NULL, NULL, NULL, NULL, NULL),
                                   tmm_attend_workspace(NULL, &x, &x, NULL),
                                   tmm_step_workspace(&bytes, NULL, &buffers, NULL),
                                   tmm_step_workspace(&bytes, &decoder, NULL, NULL),
                                   tmm_step_create(&step, &decoder, &buffers, NULL),
                                   tmm_step_attach(NULL, NULL, NULL, NULL),
                                   tmm_step_run(NULL, NULL, NULL)};
    for (size_t i = 0; i < sizeof statuses / sizeof *statuses; i++) {
        CHECK(statuses[i] == TMM_E_NULL_ARGUMENT);
    }
    tmm_step_destroy(step);
}

int main(void) {
    test_attention_stays_inside_its_ring_and_its_workspace();
    test_a_step_computes_a_known_result();
    test_null_arguments_are_refused();
    while (block_count) free(blocks[--block_count]);
    return 0;
}
