/* Codes and their parts in every format, alone or stacked, with arguments right and wrong. What is
 * packed comes back. */
#include <string.h>

#include "input.h"
#include "pack/operand.h"
#include "tensor/layout.h"

enum { MOST_EXPERTS = 3, LONGEST = 200 };

typedef struct source {
    tmm_tensor weight, parts[TMM_PART_COUNT];
    tmm_pack_options options;
    int32_t groups[MOST_EXPERTS * LONGEST];
} source;

static tmm_tensor take_like(input *in, tmm_tensor outline) {
    return take_tensor(in, outline.dtype, outline.shape, outline.ndim);
}

static void take_group_index(source *s, input *in, const tmm_weight *wanted) {
    const int64_t count = tmm_matrix_count(wanted) * wanted->k;
    for (int64_t i = 0; i < count; i++) {
        s->groups[i] = (int32_t)((wanted->k - 1 - i % wanted->k) / wanted->group_size);
    }
    s->groups[take(in, LONGEST)] += spoiled(in, 0) % 1000;
    tmm_tensor *index = &s->parts[TMM_PART_GROUP_INDEX];
    *index = tmm_part_outline(wanted, TMM_PART_GROUP_INDEX);
    index->data = s->groups;
    tmm_set_contiguous_strides(index);
    s->options.group_index = index;
}

static void take_source(source *s, input *in, const tmm_weight *wanted) {
    const bool rounds = tmm_format_of(wanted->format)->is_lossy && take(in, 4) == 3;
    *s = (source){.options = {.struct_size = sizeof s->options,
                              .format = (tmm_format)spoiled(in, (int32_t)wanted->format),
                              .quantize = spoiled(in, rounds),
                              .group_size = wanted->group_size,
                              .k = wanted->k}};
    spoil(in, &s->options.group_size);
    spoil(in, &s->options.k);
    if (take(in, 4) == 3) s->options.group_size = s->options.k = 0;
    s->weight =
        take_like(in, tmm_rows_outline(wanted, wanted->n, rounds ? TMM_BF16 : wanted->dtype));
    const tmm_tensor **given[] = {&s->options.scale, &s->options.zero, &s->options.offset,
                                  &s->options.row_scale};
    for (tmm_part part = TMM_PART_SCALE; part <= TMM_PART_ROW_SCALE; part++) {
        tmm_tensor outline = tmm_part_outline(wanted, part);
        if (!spoiled(in, outline.dtype && !rounds)) continue;
        if (take(in, 8) == 7) outline.ndim = take(in, outline.ndim);
        const int32_t blocks = in->block_count;
        s->parts[part] = take_like(in, outline);
        *given[part] = &s->parts[part];
        if (part != TMM_PART_ZERO || in->block_count == blocks || take_rarely(in)) continue;
        for (size_t i = 0; i < in->blocks[blocks].size; i++) in->blocks[blocks].bytes[i] %= 17;
    }
    if (wanted->flags && !rounds) take_group_index(s, in, wanted);
}

static void check_codes_come_back(input *in, const tmm_weight *packed, const tmm_tensor *codes) {
    if (codes->dtype != packed->dtype) return;
    tmm_tensor out = tmm_rows_outline(packed, packed->n, packed->dtype);
    tmm_set_contiguous_strides(&out);
    out.data = take_memory(in, (size_t)tmm_byte_count(&out), 16);
    CHECK(tmm_weight_unpack(&out, packed, NULL, NULL, NULL) == TMM_OK);
    const int64_t item = (int64_t)tmm_dtype_size(out.dtype);
    const int64_t columns = out.shape[out.ndim - 1];
    const bool has_spare_nibble = packed->k * tmm_format_of(packed->format)->code_bits % 8;
    for (int64_t i = 0; i < tmm_element_count(&out); i++) {
        int64_t at = 0;
        for (int64_t axis = out.ndim - 1, rest = i; axis >= 0; rest /= out.shape[axis--]) {
            at += rest % out.shape[axis] * codes->strides[axis];
        }
        const int mask = has_spare_nibble && (i + 1) % columns == 0 ? 0x0F : 0xFF;
        CHECK(((uint8_t *)out.data)[i * item] ==
              (((const uint8_t *)codes->data)[at * item] & mask));
    }
}

static void use(input *in, const tmm_weight *packed) {
    const tmm_part part = (tmm_part)spoiled(in, take(in, TMM_PART_COUNT));
    const tmm_tensor of_part = take_like(in, tmm_part_outline(packed, part));
    (void)ACCEPTED(in, tmm_weight_part, &of_part, packed, part, NULL);

    const int64_t count = take(in, 9);
    int32_t indices[8];
    for (int64_t i = 0; i < count; i++) indices[i] = spoiled(in, take(in, (int32_t)packed->n + 1));
    const tmm_tensor rows = tmm_vector(indices, packed->device, TMM_I32, count);
    const tmm_dtype dtype = take(in, 2) ? TMM_F32 : packed->dtype;
    const tmm_tensor picked = take_like(in, tmm_rows_outline(packed, count, dtype));
    (void)ACCEPTED(in, tmm_weight_unpack, &picked, packed, &rows, NULL);

    tmm_weight matrix = *packed;
    (void)ACCEPTED(in, tmm_weight_expert, &matrix, packed, spoiled(in, take(in, MOST_EXPERTS)));
    const tmm_tensor x = take_tensor(in, TMM_BF16, (int64_t[]){count, packed->k}, 2);
    const tmm_tensor out = take_tensor(in, TMM_F32, (int64_t[]){count, packed->n}, 2);
    const tmm_gemm_options options = {.struct_size = sizeof options,
                                      .tactic = tmm_tactic_name(TMM_CPU, take(in, 32))};
    (void)ACCEPTED(in, tmm_linear_weight, &out, &x, &matrix, &options);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    CHECK(tmm_set_threads(1, NULL) == TMM_OK);
    input in = open_input(data, size);
    const int64_t n = (1 + take(&in, 256)) % 40;
    tmm_weight wanted = take_description(&in, TMM_BF16, n, (1 + take(&in, 256)) % LONGEST);
    wanted.experts = take(&in, MOST_EXPERTS + 1);
    source first, second;
    take_source(&first, &in, &wanted);
    tmm_weight packed = {.struct_size = sizeof packed};
    if (ACCEPTED(&in, tmm_weight_plan, &packed, &first.weight, &first.options) && packed.n < 256 &&
        packed.k < 256 && packed.experts < 256) {
        packed.data = take_memory(&in, (size_t)packed.nbytes, TMM_PACK_ALIGNMENT);
        if (ACCEPTED(&in, tmm_weight_pack, &packed, &first.weight, &first.options)) {
            check_codes_come_back(&in, &packed, &first.weight);
            take_source(&second, &in, &wanted);
            if (ACCEPTED(&in, tmm_weight_repack, &packed, &second.weight, &second.options)) {
                check_codes_come_back(&in, &packed, &second.weight);
            }
            use(&in, &packed);
        }
    }
    close_input(&in);
    return 0;
}
