/* One tactic on one problem, as the cost model's tools pass it to each other. */
#ifndef TMM_TOOLS_TRIAL_H
#define TMM_TOOLS_TRIAL_H

#include <string.h>

#include "cuda/plan/rates.h"
#include "cuda/plan/tactic.h"

/* `kind` is one of the weights below. `path` is 0 for Hopper's, 1 for TMA alone and 2 for Ampere's.
 */
typedef struct trial {
    int32_t n, k, kind, m, static_weight, path;
    int32_t family, panels, most_tokens, splits, slices, sharers, per_core;
} trial;

typedef struct trial_kind {
    tmm_format format;
    tmm_dtype dtype, scale_dtype;
    tmm_scaling scaling;
    int32_t group_size;
} trial_kind;

/* Stored timings name these by their number, so a new one goes at the end. */
static const trial_kind trial_kinds[] = {
    {TMM_FORMAT_PLAIN, TMM_BF16, TMM_DTYPE_NONE, TMM_SCALE_NONE, 0},
    {TMM_FORMAT_TILED, TMM_BF16, TMM_DTYPE_NONE, TMM_SCALE_NONE, 0},
    {TMM_FORMAT_LOSSLESS, TMM_BF16, TMM_DTYPE_NONE, TMM_SCALE_NONE, 0},
    {TMM_FORMAT_FP8, TMM_F8_E4M3FN, TMM_F32, TMM_SCALE_PER_CHANNEL, 0},
    {TMM_FORMAT_INT4, TMM_U8, TMM_BF16, TMM_SCALE_PER_GROUP, 128},
    {TMM_FORMAT_INT8, TMM_I8, TMM_BF16, TMM_SCALE_PER_GROUP, 128},
    {TMM_FORMAT_MXFP4, TMM_U8, TMM_F8_E8M0FNU, TMM_SCALE_PER_GROUP, 32},
    {TMM_FORMAT_NVFP4, TMM_U8, TMM_F8_E4M3FN, TMM_SCALE_PER_GROUP, 16},
    {TMM_FORMAT_INT4, TMM_U8, TMM_BF16, TMM_SCALE_PER_GROUP, 32},
};

/* Contiguous bf16 operands, whose addresses are still to be filled in. */
static inline tmm_problem problem_of(const trial *t) {
    const trial_kind kind = trial_kinds[t->kind];
    tmm_problem p;
    memset(&p, 0, sizeof p);
    p.batch = 1, p.m = t->m, p.n = t->n, p.k = t->k;
    p.x.dtype = p.out.dtype = TMM_BF16;
    p.x.row_stride = t->k, p.out.row_stride = t->n;
    p.x.column_stride = p.out.column_stride = 1;
    p.flags = t->static_weight ? TMM_STATIC_WEIGHT : 0;
    if (kind.format == TMM_FORMAT_PLAIN) p.weight = p.x;
    p.packed.n = t->n, p.packed.k = t->k;
    p.packed.format = kind.format, p.packed.dtype = kind.dtype;
    p.packed.scaling = kind.scaling, p.packed.scale_dtype = kind.scale_dtype;
    p.packed.group_size = kind.group_size;
    return p;
}

static inline tmm_device_info device_of(const trial *t, tmm_device_info real) {
    return t->path ? tmm_cuda_imitation(real, t->path == 2) : real;
}

static inline bool schedule_trial(tmm_cuda_schedule *schedule, const trial *t, const tmm_problem *p,
                                  const tmm_device_info *info) {
    const tmm_cuda_tactic tactic = {"",         (tmm_cuda_family)t->family,
                                    t->panels,  t->most_tokens,
                                    t->splits,  t->slices,
                                    t->sharers, t->per_core};
    return tmm_cuda_schedule_tactic(schedule, &tactic, p, info);
}

#endif
