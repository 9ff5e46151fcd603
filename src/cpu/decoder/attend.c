/* Attention of one new token.
 *
 * A task takes one key head of one sequence and one split of its context. It widens a few keys at a
 * time, once for all the query heads that share them, and keeps a running softmax. Splits depend on
 * the shapes and the length alone, so the bits do not depend on the number of threads.
 */
#include <float.h>

#include "cpu/decoder/decoder.h"
#include "cpu/decoder/softmax.h"
#include "cpu/machine.h"
#include "cpu/threads/threads.h"

enum {
    SHORTEST_SPLIT = 128,   /* Tokens that repay preparing the queries again. */
    ENOUGH_TASKS = 64,      /* For the threads of a large processor. */
    WORK_PER_THREAD = 16384 /* Multiplications that repay waking one. */
};

typedef struct job {
    const tmm_attend_problem *problem;
    tmm_ring cache;
    int32_t group; /* Query heads for each key head. */
    int32_t splits;
    partial *partials; /* [batch, heads, splits] */
    float *floats;     /* What those point to. */
} job;

static int32_t capacity_of(const job *work) { return (int32_t)max64(1, work->cache.capacity); }

static int32_t most_splits(tmm_head_shape shape) {
    return (int32_t)ceil_div(ENOUGH_TASKS, (int64_t)shape.batch * shape.kv_heads);
}

int64_t tmm_cpu_attend_workspace(tmm_head_shape shape, const tmm_device_info *info) {
    (void)info;
    return (int64_t)shape.batch * shape.heads * most_splits(shape) *
           (int64_t)(sizeof(partial) + 2 * sizeof(float) * shape.head_dim);
}

typedef struct rotation {
    float cos[SPAN / 2], sin[SPAN / 2];
} rotation;

static void find_rotation(rotation *turn, const tmm_attend_problem *p, float position) {
    for (int32_t i = 0; i < p->rotated_pairs; i++) {
        const float angle = position * p->frequencies[i];
        turn->cos[i] = cosf(angle) * p->rotary_scale;
        turn->sin[i] = sinf(angle) * p->rotary_scale;
    }
}

/* Writes one head of the queries or keys: normed, rotated and rounded. */
static void prepare_head(uint16_t *rounded, const tmm_attend_problem *p, const tmm_operand *source,
                         int64_t row, int64_t head, const tmm_norm *norm, const rotation *turn) {
    const int32_t width = p->shape.head_dim;
    float values[SPAN] = {0};
    load_floats(values, source, offset_of(source, 0, row, head * width), width);
    if (norm->weight.dtype) {
        apply_norm(values, 0, width, norm, sum_of_squares(values, width) / (float)width);
    }
    for (int32_t i = 0; i < p->rotated_pairs; i++) {
        const tmm_pair pair = tmm_pair_of(p, i);
        const float first = values[pair.first], second = values[pair.second];
        values[pair.first] = first * turn->cos[i] - second * turn->sin[i];
        values[pair.second] = second * turn->cos[i] + first * turn->sin[i];
    }
    const tmm_operand target = {.data = rounded, .dtype = source->dtype, .column_stride = 1};
    store_floats(&target, 0, values, width);
}

/* The processor's own prefetching does not reach across the work on a block. */
INLINE void prefetch_tokens(const uint16_t *first, int64_t count, int64_t width) {
    for (int64_t i = 0; i < count * width; i += 32) __builtin_prefetch(first + i);
}

INLINE void run_task(const job *work, int64_t task) {
    const tmm_attend_problem *p = work->problem;
    const int32_t width = p->shape.head_dim, capacity = capacity_of(work);
    const int64_t split = task % work->splits, key_head = task / work->splits;
    const int64_t row = key_head / p->shape.kv_heads, own_head = key_head % p->shape.kv_heads;
    const tmm_context context = tmm_context_of(p, (int32_t)row, capacity);
    uint16_t *keys = (uint16_t *)work->cache.keys + key_head * capacity * width;
    uint16_t *values = (uint16_t *)work->cache.values + key_head * capacity * width;

    rotation turn;
    find_rotation(&turn, p, context.position);
    const int64_t first_partial = key_head * work->group * work->splits + split;
    for (int64_t i = 0; i < work->group; i++) {
        const int64_t index = first_partial + i * work->splits;
        float *query = work->floats + 2 * index * width;
        uint16_t rounded[SPAN];
        prepare_head(rounded, p, &p->q, row, own_head * work->group + i, &p->q_norm, &turn);
        widen_all(query, rounded, width, p->q.dtype);
        memset(query + width, 0, sizeof(float) * width);
        work->partials[index] = (partial){-FLT_MAX, 0, query, query + width};
    }
    if (split == work->splits - 1) { /* The only one that reads the new token. */
        const int64_t slot = (int64_t)context.new_slot * width;
        prepare_head(keys + slot, p, &p->k, row, own_head, &p->k_norm, &turn);
        memcpy(values + slot, (uint16_t *)p->v.data + offset_of(&p->v, 0, row, own_head * width),
               sizeof(uint16_t) * width);
    }

    const int64_t seen = context.count + 1, end = seen * (split + 1) / work->splits;
    for (int64_t token = seen * split / work->splits; token < end;) {
        const int64_t slot = (context.first_slot + token) % capacity;
        const int32_t count = (int32_t)min64(min64(BLOCK, end - token), capacity - slot);
        _Alignas(64) float wide_keys[BLOCK * SPAN], wide_values[BLOCK * SPAN];
        widen_block(wide_keys, keys + slot * width, count, width, p->q.dtype);
        widen_block(wide_values, values + slot * width, count, width, p->q.dtype);
        const int64_t next = slot + count, coming = min64(BLOCK, capacity - next);
        prefetch_tokens(keys + next * width, coming, width);
        prefetch_tokens(values + next * width, coming, width);
        for (int64_t i = 0; i < work->group; i++) {
            add_block(&work->partials[first_partial + i * work->splits], p, wide_keys, wide_values,
                      count);
        }
        token += count;
    }
}

#define DEFINE_TASKS(name)                                                     \
    static void name(void *work, int64_t begin, int64_t end, int32_t worker) { \
        (void)worker;                                                          \
        for (int64_t task = begin; task < end; task++) run_task(work, task);   \
    }

DEFINE_TASKS(run_tasks)
#if defined(__x86_64__)
__attribute__((target("avx2"))) DEFINE_TASKS(run_tasks_avx2)
#endif

    static void merge_heads(void *argument, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const job *work = argument;
    const tmm_attend_problem *p = work->problem;
    const int32_t width = p->shape.head_dim;
    for (int64_t index = begin; index < end; index++) {
        const int64_t row = index / p->shape.heads, head = index % p->shape.heads;
        const partial *parts = work->partials + index * work->splits;
        const float sink = p->sinks.dtype ? load_float(&p->sinks, head) : -INFINITY;
        float highest = sink, sums[SPAN] = {0};
        for (int32_t s = 0; s < work->splits; s++) highest = fmaxf(highest, parts[s].highest);
        float total = expf(sink - highest);
        for (int32_t s = 0; s < work->splits; s++) {
            const float share = expf(parts[s].highest - highest);
            total += share * parts[s].total;
            for (int32_t i = 0; i < width; i++) sums[i] += share * parts[s].sums[i];
        }
        for (int32_t i = 0; i < width; i++) sums[i] /= total;
        store_floats(&p->out, offset_of(&p->out, 0, row, head * width), sums, width);
    }
}

tmm_status tmm_cpu_attend(const tmm_attend_problem *problem, const tmm_device_info *info,
                          void *stream, tmm_error *err) {
    (void)stream, (void)err;
    const tmm_head_shape shape = problem->shape;
    job work = {.problem = problem,
                .cache = problem->cache_on_device ? *problem->cache_on_device : problem->cache,
                .group = shape.heads / shape.kv_heads,
                .partials = problem->workspace};
    int64_t longest = 1; /* Of the contexts. */
    for (int32_t row = 0; row < shape.batch; row++) {
        longest = max64(longest, tmm_context_of(problem, row, capacity_of(&work)).count);
    }
    work.splits = (int32_t)max64(1, min64(most_splits(shape), ceil_div(longest, SHORTEST_SPLIT)));
    const int64_t heads = (int64_t)shape.batch * shape.heads;
    work.floats = (float *)(work.partials + heads * work.splits);

    tmm_loop_body *tasks = run_tasks;
#if defined(__x86_64__)
    if (info->capability >= TMM_LEVEL_AVX2) tasks = run_tasks_avx2;
#endif
    const int64_t task_work = ceil_div(longest, work.splits) * work.group * shape.head_dim;
    tmm_parallel_for(info->cores, heads / work.group * work.splits,
                     ceil_div(WORK_PER_THREAD, task_work), tasks, &work);
    tmm_parallel_for(info->cores, heads, ceil_div(WORK_PER_THREAD, work.splits * shape.head_dim),
                     merge_heads, &work);
    return TMM_OK;
}
