/* The router on the CPU: threads share out the tokens. */
#include <stdlib.h>

#include "backend/scores.h"
#include "cpu/experts/experts.h"
#include "cpu/threads/threads.h"
#include "error/fail.h"

#define LOGITS_PER_RANGE 4096

/* A thread's memory: each array has a place for every expert. */
typedef struct token_scores {
    float *scores, *merits; /* Experts are chosen by merit, and weighted by score. */
    uint32_t *ranks, *group_ranks;
} token_scores;

enum { ARRAYS = 4 };

typedef struct router {
    const tmm_route_problem *problem;
    float *memory;
} router;

static void find_scores(const tmm_route_problem *p, int64_t token, const token_scores *found) {
    float *const logits = found->merits;
    load_floats(logits, &p->logits, offset_of(&p->logits, 0, token, 0), p->experts);
    float largest = -INFINITY;
    float total = 0.0F;
    if (p->score == TMM_SCORE_SOFTMAX) {
        for (int32_t e = 0; e < p->experts; e++) largest = fmaxf(largest, logits[e]);
        for (int32_t e = 0; e < p->experts; e++) total += expf(logits[e] - largest);
    }
    for (int32_t e = 0; e < p->experts; e++) {
        found->scores[e] = tmm_score_of(p->score, logits[e], largest, total);
        if (!tmm_ranks_by_logit(p)) found->merits[e] = found->scores[e];
        if (p->correction.dtype) found->merits[e] += number_at(&p->correction, 0, e);
        found->ranks[e] = tmm_rank_of(found->merits[e]);
    }
}

static void drop_groups(const tmm_route_problem *p, const token_scores *found) {
    const int32_t size = p->experts / p->groups;
    for (int64_t g = 0; g < p->groups; g++) {
        found->group_ranks[g] = tmm_group_rank(p->group_score, found->merits + g * size, size);
    }
    for (int32_t g = 0; g < p->groups; g++) {
        if (tmm_group_competes(p, found->group_ranks, g)) continue;
        for (int32_t e = g * size; e < (g + 1) * size; e++) found->ranks[e] = TMM_NO_RANK;
    }
}

static int32_t take_best(uint32_t *ranks, int32_t count) {
    int32_t best = 0;
    for (int32_t e = 1; e < count; e++) best = ranks[e] > ranks[best] ? e : best;
    ranks[best] = TMM_NO_RANK;
    return best;
}

static void route_token(const tmm_route_problem *p, int64_t token, const token_scores *found) {
    find_scores(p, token, found);
    if (p->groups > 1) drop_groups(p, found);
    int32_t ids[TMM_MAX_TOP_K];
    float total = 0.0F;
    for (int32_t j = 0; j < p->top_k; j++) {
        ids[j] = p->chosen.dtype ? expert_at(&p->chosen, token, j, p->experts)
                                 : take_best(found->ranks, p->experts);
        if (ids[j] >= 0) total += found->scores[ids[j]];
    }
    for (int32_t j = 0; j < p->top_k; j++) {
        float weight = ids[j] < 0 ? 0.0F : tmm_weight_of(p, found->scores[ids[j]], total);
        if (ids[j] >= 0 && p->expert_scale.dtype) weight *= number_at(&p->expert_scale, 0, ids[j]);
        ((int32_t *)p->ids.data)[offset_of(&p->ids, 0, token, j)] = ids[j];
        store_float(&p->weights, offset_of(&p->weights, 0, token, j), weight);
    }
}

static void route_tokens(void *context, int64_t begin, int64_t end, int32_t worker) {
    const router *const self = context;
    const int64_t experts = self->problem->experts;
    float *const own = self->memory + worker * (ARRAYS * experts);
    const token_scores found = {own, own + experts, (uint32_t *)(own + 2 * experts),
                                (uint32_t *)(own + 3 * experts)};
    for (int64_t token = begin; token < end; token++) route_token(self->problem, token, &found);
}

tmm_status tmm_cpu_route(const tmm_route_problem *problem, const tmm_device_info *info,
                         tmm_error *err) {
    const int64_t bytes = (int64_t)sizeof(float) * ARRAYS * problem->experts * info->cores;
    router self = {problem, malloc((size_t)bytes)};
    if (!self.memory) return TMM_FAIL(err, OUT_OF_MEMORY, bytes, "the router's scores");
    tmm_parallel_for(info->cores, problem->tokens, ceil_div(LOGITS_PER_RANGE, problem->experts),
                     route_tokens, &self);
    free(self.memory);
    return TMM_OK;
}
