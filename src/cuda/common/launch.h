/* Queues work on the current device. */
#ifndef TMM_CUDA_LAUNCH_H
#define TMM_CUDA_LAUNCH_H

#include "cuda/plan/schedule.h"

TMM_BEGIN_DECLS

/* x is as the weight needs it, but for a norm that the schedule fuses. */
tmm_status tmm_cuda_launch_schedule(const tmm_cuda_schedule *schedule, const tmm_problem *problem,
                                    const tmm_device_info *info, void *stream, tmm_error *err);

/* Writes x, after its norm and in the order of the weight's columns, to `prepared`. */
tmm_status tmm_cuda_prepare_x(const tmm_operand *prepared, const tmm_problem *problem,
                              const tmm_device_info *info, void *stream, tmm_error *err);

TMM_END_DECLS

#endif
