/* Gives fit.py the library's own view of a tactic on an H100, whether or not it is in the table. */
#include <math.h>

#include "cuda/plan/cost.h"
#include "trial.h"

static const tmm_device_info h100 = {.cores = 132,
                                     .capability = TMM_HOPPER,
                                     .shared_bytes_per_block = 227 * 1024,
                                     .shared_bytes_per_core = 228 * 1024,
                                     .cache_bytes = 50 << 20};

/* For each row of `trials`: the features, and then the estimate, which is infinite where the tactic
 * cannot run. */
void describe_trials(float (*out)[TMM_COST_FEATURES + 1], const trial *trials, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const tmm_problem problem = problem_of(&trials[i]);
        const tmm_device_info info = device_of(&trials[i], h100);
        tmm_cuda_schedule schedule;
        float *estimate = out[i] + TMM_COST_FEATURES;
        *estimate = INFINITY;
        if (!schedule_trial(&schedule, &trials[i], &problem, &info)) continue;
        *estimate = tmm_cuda_cost_features(out[i], &schedule, &problem, &info);
    }
}
