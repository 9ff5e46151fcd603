/* The GPU's tactics and the choice among them. All of it is pure, so it is tested without a GPU. */
#ifndef TMM_CUDA_PLAN_H
#define TMM_CUDA_PLAN_H

#include "cuda/plan/tactic.h"

TMM_BEGIN_DECLS

enum {
    TMM_CUDA_TACTIC_COUNT = 0
#define TMM_TACTIC(...) +1 /* NOLINT(bugprone-macro-parentheses): one term of a sum. */
#include "cuda/plan/tactics.inc"
#undef TMM_TACTIC
};

const char *tmm_cuda_tactic_name(int32_t tactic);

/* Returns false if the tactic cannot run this problem on this device. */
bool tmm_cuda_make_schedule(tmm_cuda_schedule *schedule, int32_t tactic, const tmm_problem *problem,
                            const tmm_device_info *info);

bool tmm_cuda_tactic_fits(int32_t tactic, const tmm_problem *problem, const tmm_device_info *info);

int32_t tmm_cuda_choose_tactic(const tmm_problem *problem, const tmm_device_info *info);

TMM_END_DECLS

#endif
