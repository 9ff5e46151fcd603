/* Running a GPU's cost model takes about as long as launching the kernel, and a decoder asks about
 * the same few shapes in every layer. The model is pure, so each thread keeps its last answers. The
 * key holds all that a model may read; of a pointer, that is its alignment.
 */
#include "gemm/memo.h"

#include <string.h>

enum { ENTRIES = 32, ALIGNMENT_THAT_MATTERS = 16 };

typedef struct operand_key {
    int64_t batch_stride, row_stride, column_stride;
    int32_t dtype, misalignment;
} operand_key;

/* Has no padding, so that it can be hashed and compared as words. */
typedef struct plan_key {
    int64_t batch, m, n, k, group_size, grouped_experts, grouped_rows;
    operand_key x, weight, bias, residual, out, norm;
    int32_t format, packed_dtype, scaling, scale_dtype, zero, packed_flags;
    int32_t group_tables, activation, gate, flags;
    int32_t device_type, device_index, cores, capability;
} plan_key;

enum { KEY_WORDS = sizeof(plan_key) / sizeof(uint64_t) };
_Static_assert(sizeof(plan_key) == 7 * 8 + 6 * 32 + 14 * 4, "the key must have no padding");

typedef struct memo {
    uint64_t hashes[ENTRIES];
    plan_key keys[ENTRIES]; /* m is at least 1, so no call matches an unused one. */
    int32_t tactics[ENTRIES];
    uint32_t next;
} memo;

static operand_key key_of_operand(const tmm_operand *operand) {
    return (operand_key){operand->batch_stride, operand->row_stride, operand->column_stride,
                         operand->dtype,
                         (int32_t)((uintptr_t)operand->data % ALIGNMENT_THAT_MATTERS)};
}

static plan_key key_of(const tmm_problem *problem, const tmm_device_info *info) {
    return (plan_key){
        .batch = problem->batch,
        .m = problem->m,
        .n = problem->n,
        .k = problem->k,
        .group_size = problem->packed.group_size,
        .grouped_experts = problem->groups.experts,
        .grouped_rows = problem->groups.rows,
        .x = key_of_operand(&problem->x),
        .weight = key_of_operand(&problem->weight),
        .bias = key_of_operand(&problem->bias),
        .residual = key_of_operand(&problem->residual),
        .out = key_of_operand(&problem->out),
        .norm = key_of_operand(&problem->norm.weight),
        .format = problem->packed.format,
        .packed_dtype = problem->packed.dtype,
        .scaling = problem->packed.scaling,
        .scale_dtype = problem->packed.scale_dtype,
        .zero = problem->packed.zero,
        .packed_flags = (int32_t)problem->packed.flags,
        .group_tables = !!problem->groups.table + !!problem->groups.listed_rows,
        .activation = problem->activation,
        .gate = problem->gate,
        .flags = (int32_t)problem->flags,
        .device_type = info->device.type,
        .device_index = info->device.index,
        .cores = info->cores,
        .capability = info->capability,
    };
}

static uint64_t hash_of(const plan_key *key) {
    uint64_t words[KEY_WORDS];
    memcpy(words, key, sizeof words);
    uint64_t hash = 0;
    /* No term waits for the one before it. */
    for (int32_t i = 0; i < KEY_WORDS; i++) hash += words[i] * (uint64_t)(2 * i * i + 1);
    return hash;
}

int32_t tmm_modelled_tactic(const tmm_backend *backend, const tmm_problem *problem,
                            const tmm_device_info *info) {
    static _Thread_local memo of_this_thread;
    memo *recent = &of_this_thread;
    const plan_key key = key_of(problem, info);
    const uint64_t hash = hash_of(&key);
    for (int32_t i = 0; i < ENTRIES; i++) {
        if (recent->hashes[i] == hash && memcmp(&recent->keys[i], &key, sizeof key) == 0) {
            return recent->tactics[i];
        }
    }
    const uint32_t oldest = recent->next++ % ENTRIES;
    recent->hashes[oldest] = hash;
    recent->keys[oldest] = key;
    recent->tactics[oldest] = backend->choose_tactic(problem, info);
    return recent->tactics[oldest];
}
