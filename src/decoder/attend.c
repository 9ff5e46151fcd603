/* tmm_attend: its checks, and lowering to one problem. */
#include <math.h>

#include "backend/options.h"
#include "decoder/operations.h"

tmm_status tmm_read_attention(tmm_attention *attention, const tmm_attention *given,
                              tmm_error *err) {
    return tmm_read_options(attention, sizeof *attention, sizeof *attention, given, err);
}

tmm_status tmm_check_heads(tmm_head_shape *shape, int64_t batch, int64_t heads, int64_t kv_heads,
                           int64_t head_dim, tmm_error *err) {
    enum { MOST_HEADS = 4096 };
    const char *rule = NULL;
    if (batch > TMM_MAX_SEQUENCES) rule = "at most 65535 sequences";
    if (heads < 1 || heads > MOST_HEADS) rule = "from 1 to 4096 heads";
    if (kv_heads < 1 || heads % kv_heads) rule = "the same number of heads for each key head";
    if (head_dim < 1 || head_dim > TMM_MAX_HEAD_DIM || head_dim % 8) {
        rule = "a head size that is a multiple of 8, from 8 to 256";
    }
    if (rule) return TMM_FAIL(err, ATTENTION_HEADS, batch, heads, kv_heads, head_dim, rule);
    *shape = (tmm_head_shape){(int32_t)batch, (int32_t)heads, (int32_t)kv_heads, (int32_t)head_dim};
    return TMM_OK;
}

static tmm_status lower_counts(const int64_t **lowered, const tmm_checker *checker,
                               const tmm_tensor *counts, const char *name, int64_t batch) {
    TMM_TRY(tmm_check_array(checker, counts, name, TMM_I64, 1, &batch));
    *lowered = counts->data;
    return TMM_OK;
}

static tmm_status lower_rotation(tmm_attend_problem *problem, const tmm_checker *checker,
                                 const tmm_attention *attention) {
    const tmm_tensor *frequencies = attention->frequencies;
    TMM_TRY(tmm_check_number(checker, attention->rotary_scale, "rotary_scale", -INFINITY));
    if (!frequencies) return TMM_OK;
    TMM_TRY(tmm_check_array(checker, frequencies, "frequencies", TMM_F32, 1, (int64_t[]){-1}));
    if (2 * frequencies->shape[0] > problem->shape.head_dim) {
        return TMM_FAIL(checker->err, DIMENSION_COUNT, "frequencies",
                        tmm_shape_text(frequencies).text, "at most half as long as a head");
    }
    problem->frequencies = frequencies->data;
    problem->rotated_pairs = (int32_t)frequencies->shape[0];
    problem->adjacent_pairs = attention->adjacent_pairs;
    problem->rotary_scale = tmm_or_one(attention->rotary_scale);
    return TMM_OK;
}

tmm_status tmm_lower_attention(tmm_attend_problem *problem, const tmm_checker *checker,
                               const tmm_attention *attention, const tmm_sequences *sequences) {
    const tmm_head_shape shape = problem->shape;
    TMM_TRY(tmm_lower_rms(checker, &problem->q_norm, attention->q_norm, "q_norm", shape.head_dim));
    TMM_TRY(tmm_lower_rms(checker, &problem->k_norm, attention->k_norm, "k_norm", shape.head_dim));
    TMM_TRY(lower_rotation(problem, checker, attention));
    TMM_TRY(tmm_lower_vector(checker, &problem->sinks, attention->sinks, "sinks", shape.heads));
    TMM_TRY(tmm_check_number(checker, attention->scale, "scale", -INFINITY));
    TMM_TRY(tmm_check_number(checker, attention->cap, "cap", 0));
    TMM_TRY(tmm_check_number(checker, (double)attention->window, "window", 0));
    problem->scale = attention->scale != 0 ? attention->scale : 1 / sqrtf((float)shape.head_dim);
    problem->cap = attention->cap;
    problem->window = attention->window ? tmm_clamp_count(attention->window, INT32_MAX) : INT32_MAX;

    TMM_TRY(lower_counts(&problem->lengths, checker, sequences->lengths, "lengths", shape.batch));
    if (sequences->starts) {
        TMM_TRY(lower_counts(&problem->starts, checker, sequences->starts, "starts", shape.batch));
    }
    if (!sequences->positions) return TMM_OK;
    return lower_counts(&problem->positions, checker, sequences->positions, "positions",
                        shape.batch);
}

tmm_status tmm_lower_cache(tmm_ring *ring, const tmm_checker *checker, tmm_cache cache,
                           tmm_head_shape shape) {
    const tmm_named halves[] = {{cache.keys, "keys"}, {cache.values, "values"}};
    int64_t extents[] = {shape.batch, shape.kv_heads, -1, shape.head_dim};
    for (size_t i = 0; i < 2; i++) {
        const tmm_tensor *half = halves[i].tensor;
        TMM_TRY(tmm_check_array(checker, half, halves[i].name, checker->first->dtype, 4, extents));
        extents[2] = half->shape[2];
        if (!extents[2] || !tmm_is_contiguous(half) || (uintptr_t)half->data % 16) {
            return TMM_FAIL(checker->err, DECODER_LAYOUT, halves[i].name, tmm_shape_text(half).text,
                            tmm_strides_text(half).text,
                            "a cache is contiguous, aligned to 16 bytes, and has room for a token");
        }
        TMM_TRY(tmm_check_target(checker, halves[i], halves, i));
    }
    *ring = (tmm_ring){cache.keys->data, cache.values->data, extents[2]};
    return TMM_OK;
}

static tmm_status start_on_heads(tmm_checker *checker, tmm_head_shape *shape, const tmm_tensor *q,
                                 const tmm_tensor *k, tmm_error *err) {
    TMM_TRY(tmm_start_checking(checker, q, "q", 3, "[batch, heads, head_dim]", false, err));
    TMM_TRY(
        tmm_check_array(checker, k, "k", q->dtype, 3, (int64_t[]){q->shape[0], -1, q->shape[2]}));
    return tmm_check_heads(shape, q->shape[0], q->shape[1], k->shape[1], q->shape[2], err);
}

static int64_t workspace_of(const tmm_checker *checker, tmm_head_shape shape) {
    return shape.batch ? checker->backend->attend_workspace(shape, &checker->info) : 0;
}

tmm_status tmm_attend_workspace(int64_t *bytes, const tmm_tensor *q, const tmm_tensor *k,
                                tmm_error *err) {
    if (!bytes) return TMM_FAIL(err, NULL_ARGUMENT, "bytes");
    tmm_checker checker;
    tmm_head_shape shape;
    TMM_TRY(start_on_heads(&checker, &shape, q, k, err));
    *bytes = workspace_of(&checker, shape);
    return TMM_OK;
}

tmm_status tmm_attend(const tmm_tensor *out, const tmm_tensor *q, const tmm_tensor *k,
                      const tmm_tensor *v, const tmm_attention *attention,
                      const tmm_attend_options *options, tmm_error *err) {
    tmm_attention how;
    tmm_attend_options own;
    TMM_TRY(tmm_read_attention(&how, attention, err));
    TMM_TRY(tmm_read_options(&own, sizeof own, sizeof own, options, err));
    tmm_checker checker;
    tmm_attend_problem problem = {.workspace = own.workspace, .flags = own.flags};
    TMM_TRY(start_on_heads(&checker, &problem.shape, q, k, err));
    TMM_TRY(tmm_check_array(&checker, v, "v", q->dtype, 3, k->shape));
    TMM_TRY(tmm_check_array(&checker, out, "out", q->dtype, 3, q->shape));
    TMM_TRY(
        tmm_check_flags(&checker, own.flags, TMM_STATIC_CACHE | TMM_CLEAN_WORKSPACE | TMM_NO_PDL));
    TMM_TRY(tmm_lower_attention(&problem, &checker, &how, &own.sequences));
    TMM_TRY(tmm_lower_cache(&problem.cache, &checker, own.cache, problem.shape));
    const int64_t needed = workspace_of(&checker, problem.shape);
    tmm_tensor room;
    TMM_TRY(tmm_check_room(&checker, &room, own.workspace, own.workspace_bytes, needed));

    enum { WRITTEN = 4 };
    const tmm_named all[] = {{out, "out"},
                             {own.cache.keys, "keys"},
                             {own.cache.values, "values"},
                             {&room, "workspace"},
                             {q, "q"},
                             {k, "k"},
                             {v, "v"},
                             {own.sequences.lengths, "lengths"},
                             {own.sequences.starts, "starts"},
                             {own.sequences.positions, "positions"},
                             {how.q_norm.weight, "q_norm"},
                             {how.k_norm.weight, "k_norm"},
                             {how.frequencies, "frequencies"},
                             {how.sinks, "sinks"}};
    for (size_t i = 0; i < WRITTEN; i++) {
        TMM_TRY(tmm_check_target(&checker, all[i], all + i + 1, sizeof all / sizeof *all - i - 1));
    }
    if (!problem.shape.batch) return TMM_OK;

    problem.q = tmm_rows_of(q), problem.k = tmm_rows_of(k), problem.v = tmm_rows_of(v);
    problem.out = tmm_rows_of(out);
    if (needed && !(own.flags & TMM_CLEAN_WORKSPACE)) {
        TMM_TRY(
            checker.backend->upload(own.workspace, NULL, needed, q->device.index, own.stream, err));
    }
    return checker.backend->attend(&problem, &checker.info, own.stream, err);
}
