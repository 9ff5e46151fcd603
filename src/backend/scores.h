/* A router's arithmetic, in fp32, for C and for device code. */
#ifndef TMM_BACKEND_SCORES_H
#define TMM_BACKEND_SCORES_H

#include <math.h>
#include <string.h>

#include "backend/experts.h"
#include "format/portable.h"

/* The rank of an expert that is taken, or whose group is out. Every value's is higher. */
#define TMM_NO_RANK 0U

/* Orders as the values do, with NaN last and both zeros alike. */
TMM_PORTABLE uint32_t tmm_rank_of(float value) {
    if (isnan(value)) return TMM_NO_RANK + 1;
    if (value == 0.0F) return 0x80000000U;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

/* `largest` is the token's largest logit, and `total` the sum of exp(logit - largest). */
TMM_PORTABLE float tmm_score_of(tmm_score score, float logit, float largest, float total) {
    switch (score) {
        case TMM_SCORE_SIGMOID:
            return 1.0F / (1.0F + expf(-logit));
        case TMM_SCORE_SQRT_SOFTPLUS:
            return sqrtf(logit > 20.0F ? logit : log1pf(expf(logit)));
        default:
            return expf(logit - largest) / total;
    }
}

/* Every score rises with its logit, but rounds logits that differ to one value. So logits decide,
 * unless the choice needs sums of scores. */
TMM_PORTABLE bool tmm_ranks_by_logit(const tmm_route_problem *problem) {
    return !problem->correction.dtype &&
           (problem->groups == 1 || problem->group_score == TMM_GROUP_MAX);
}

TMM_PORTABLE uint32_t tmm_group_rank(tmm_group_score score, const float *values, int32_t count) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int32_t i = 0; i < count; i++) {
        if (isnan(values[i])) continue;
        second = fmaxf(second, fminf(best, values[i]));
        best = fmaxf(best, values[i]);
    }
    return tmm_rank_of(score == TMM_GROUP_MAX || count == 1 ? best : best + second);
}

TMM_PORTABLE bool tmm_group_competes(const tmm_route_problem *problem, const uint32_t *group_ranks,
                                     int32_t group) {
    int32_t ahead = 0;
    for (int32_t other = 0; other < problem->groups; other++) {
        ahead += group_ranks[other] > group_ranks[group] ||
                 (group_ranks[other] == group_ranks[group] && other < group);
    }
    return ahead < problem->top_groups;
}

/* `total` is the sum of the chosen scores. The small term is DeepSeek's, and keeps 0 / 0 away. */
TMM_PORTABLE float tmm_weight_of(const tmm_route_problem *problem, float score, float total) {
    return (problem->flags & TMM_RENORMALIZE ? score / (total + 1e-20F) : score) * problem->scale;
}

#endif
