/* The cost model: how long a schedule takes, from the sizes of the problem and of the device.
 *
 * Bounds on the time come from first principles: memory, the L2 cache, one multiprocessor's intake,
 * and so on. How they combine, and what launches, clusters and idle multiprocessors add, is left to
 * a small network. tools/cost_model fits it to H100 timings of random shapes, as the geometric
 * mean of the chain and mixed protocols. Its say is limited, so that far from those shapes the
 * bounds decide.
 */
#ifndef TMM_CUDA_COST_H
#define TMM_CUDA_COST_H

#include "cuda/plan/schedule.h"

TMM_BEGIN_DECLS

enum { TMM_COST_FEATURES = 64 };

/* Fills in the network's inputs, and returns the logarithm of the estimate that it corrects. */
float tmm_cuda_cost_features(float features[TMM_COST_FEATURES], const tmm_cuda_schedule *schedule,
                             const tmm_problem *problem, const tmm_device_info *info);

/* The logarithm of the time in microseconds. Always finite. */
float tmm_cuda_log_time(const tmm_cuda_schedule *schedule, const tmm_problem *problem,
                        const tmm_device_info *info);

TMM_END_DECLS

#endif
