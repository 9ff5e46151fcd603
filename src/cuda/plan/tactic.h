/* A tactic is a way to cut up any problem; a schedule is that way, fitted to one problem. */
#ifndef TMM_CUDA_TACTIC_H
#define TMM_CUDA_TACTIC_H

#include "cuda/plan/schedule.h"

TMM_BEGIN_DECLS

typedef struct tmm_cuda_tactic {
    const char *name;
    tmm_cuda_family family;
    int32_t panels, most_tokens, splits, slices, sharers; /* As in a schedule. */
    int32_t per_core; /* Its ring leaves room for this many blocks on a multiprocessor. */
} tmm_cuda_tactic;

/* Returns false if the tactic cannot run this problem on this device. That depends on the weight
 * alone, never on x or m: batch-invariant calls rely on it. */
bool tmm_cuda_schedule_tactic(tmm_cuda_schedule *schedule, const tmm_cuda_tactic *tactic,
                              const tmm_problem *problem, const tmm_device_info *info);

TMM_END_DECLS

#endif
