/* The functions of pack.h, with arguments right and wrong. What is packed comes back. */
#include <string.h>

#include "input.h"

typedef struct source {
    tmm_tensor weight, scale;
    tmm_pack_options options;
} source;

static int64_t take_extent(input *in) { return (1 + take(in, 256)) % 160; }

/* Random bits do not compress, so most exponents are drawn together. */
static void narrow_exponents(input *in, block memory) {
    const int32_t period = 1 + take(in, 256);
    for (size_t i = 1; period > 1 && i < memory.size; i += 2) {
        if (i / 2 % (size_t)period) memory.bytes[i] = (memory.bytes[i] & 0x81) | 0x3C;
    }
}

static void take_source(source *s, input *in, tmm_dtype dtype, tmm_format format,
                        const int64_t *shape) {
    s->weight = take_tensor(in, dtype, shape, 2);
    if (in->block_count) narrow_exponents(in, in->blocks[in->block_count - 1]);
    s->options = (tmm_pack_options){.struct_size = sizeof s->options, .format = format};
    s->options.quantize = spoiled(in, format == TMM_FORMAT_FP8 && dtype != TMM_F8_E4M3FN);
    if (spoiled(in, dtype == TMM_F8_E4M3FN)) {
        static const tmm_dtype dtypes[] = {TMM_F32, TMM_BF16, TMM_F16, TMM_F8_E8M0FNU};
        const int64_t shapes[][2] = {
            {1, 1}, {shape[0], 1}, {(shape[0] + 127) / 128, (shape[1] + 127) / 128}};
        const tmm_dtype scale_dtype = dtypes[take(in, 4)];
        s->scale = take_tensor(in, scale_dtype, shapes[take(in, 3)], 2);
        s->options.scale = &s->scale;
    }
}

static void check_round_trip(input *in, const tmm_packed *packed, const tmm_tensor *weight) {
    if (weight->dtype != packed->dtype) return; /* Quantised. */
    const int64_t item = (int64_t)tmm_dtype_size(packed->dtype);
    uint8_t *bytes = take_memory(in, (size_t)(packed->n * packed->k * item), 16);
    const tmm_tensor out = tmm_matrix(bytes, packed->device, packed->dtype, packed->n, packed->k);
    CHECK(tmm_unpack(&out, packed, NULL, NULL, NULL) == TMM_OK);
    for (int64_t i = 0; i < packed->n * packed->k; i++) {
        const int64_t at = i / packed->k * weight->strides[0] + i % packed->k * weight->strides[1];
        const uint8_t *expected = (const uint8_t *)weight->data + at * item;
        CHECK(bytes[i * item] == expected[0] && bytes[i * item + item - 1] == expected[item - 1]);
    }
}

static void use(input *in, const tmm_packed *packed) {
    const int64_t count = take(in, 9);
    int32_t indices[8];
    for (int64_t i = 0; i < count; i++) indices[i] = spoiled(in, take(in, (int32_t)packed->n + 1));
    const tmm_tensor rows = tmm_vector(indices, packed->device, TMM_I32, count);
    const tmm_dtype dtype = take(in, 2) ? TMM_F32 : packed->dtype;
    const tmm_tensor picked = take_tensor(in, dtype, (int64_t[]){count, packed->k}, 2);
    (void)ACCEPTED(in, tmm_unpack, &picked, packed, &rows, NULL);

    const int64_t scale_rows = take(in, 2) ? packed->n : 1 + take(in, 2);
    const tmm_tensor scale = take_tensor(in, TMM_F32, (int64_t[]){scale_rows, 1 + take(in, 2)}, 2);
    (void)ACCEPTED(in, tmm_unpack_scale, &scale, packed, NULL);

    const tmm_tensor x = take_tensor(in, TMM_BF16, (int64_t[]){count, packed->k}, 2);
    const tmm_tensor out = take_tensor(in, TMM_F32, (int64_t[]){count, packed->n}, 2);
    const tmm_gemm_options options = {.struct_size = sizeof options,
                                      .tactic = tmm_tactic_name(TMM_CPU, take(in, 16))};
    (void)ACCEPTED(in, tmm_linear_packed, &out, &x, packed, &options);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    CHECK(tmm_set_threads(1, NULL) == TMM_OK);
    input in = open_input(data, size);
    const tmm_format format = (tmm_format)spoiled(&in, TMM_FORMAT_TILED + take(&in, 3));
    const tmm_dtype dtype = (tmm_dtype[]){TMM_BF16, TMM_F16, TMM_F8_E4M3FN}[take(&in, 3)];
    int64_t shape[2];
    for (int32_t i = 0; i < 2; i++) shape[i] = take_extent(&in);
    source first, second;
    take_source(&first, &in, dtype, format, shape);
    tmm_packed packed;
    if (ACCEPTED(&in, tmm_pack_plan, &packed, &first.weight, &first.options) && packed.n < 256 &&
        packed.k < 256) {
        packed.data = take_memory(&in, (size_t)packed.nbytes, TMM_PACK_ALIGNMENT);
        CHECK(tmm_pack(&packed, &first.weight, &first.options, NULL) == TMM_OK);
        check_round_trip(&in, &packed, &first.weight);
        take_source(&second, &in, dtype, format, shape);
        if (ACCEPTED(&in, tmm_repack, &packed, &second.weight, &second.options)) {
            check_round_trip(&in, &packed, &second.weight);
        }
        use(&in, &packed);
    }
    close_input(&in);
    return 0;
}
