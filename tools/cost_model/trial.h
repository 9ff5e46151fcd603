/* One tactic on one problem, as the cost model's tools pass it to each other. */
#ifndef TMM_TOOLS_TRIAL_H
#define TMM_TOOLS_TRIAL_H

#include <string.h>

#include "cuda/plan/tactic.h"

typedef struct trial {
    int32_t n, k, format, m, static_weight;
    int32_t family, panels, most_tokens, splits, slices, sharers, per_core;
} trial;

/* Contiguous bf16 operands, whose addresses are still to be filled in. */
static inline tmm_problem problem_of(const trial *t) {
    tmm_problem p;
    memset(&p, 0, sizeof p);
    p.batch = 1, p.m = t->m, p.n = t->n, p.k = t->k;
    p.x.dtype = p.out.dtype = TMM_BF16;
    p.x.row_stride = t->k, p.out.row_stride = t->n;
    p.x.column_stride = p.out.column_stride = 1;
    p.flags = t->static_weight ? TMM_STATIC_WEIGHT : 0;
    p.packed.format = (tmm_format)t->format;
    if (t->format == TMM_FORMAT_PLAIN) p.weight = p.x;
    p.packed.n = t->n, p.packed.k = t->k;
    p.packed.dtype = t->format == TMM_FORMAT_FP8 ? TMM_F8_E4M3FN : TMM_BF16;
    p.packed.scaling = t->format == TMM_FORMAT_FP8 ? TMM_SCALE_PER_CHANNEL : TMM_SCALE_NONE;
    return p;
}

/* Unlike the table's tactics, a candidate may be too large for the device. */
static inline bool schedule_trial(tmm_cuda_schedule *schedule, const trial *t, const tmm_problem *p,
                                  const tmm_device_info *info) {
    const tmm_cuda_tactic tactic = {"",         (tmm_cuda_family)t->family,
                                    t->panels,  t->most_tokens,
                                    t->splits,  t->slices,
                                    t->sharers, t->per_core};
    return tmm_cuda_schedule_tactic(schedule, &tactic, p, info) &&
           tmm_cuda_resident_blocks(schedule, tmm_cuda_weight_layout(p).encoding, p->m, info) > 0;
}

#endif
