#ifndef TMM_CPU_WALKS_MULTIPLY_H
#define TMM_CPU_WALKS_MULTIPLY_H

#include "cpu/walks/walk.h"

/* With one thread, everything runs on the caller's. */
tmm_status tmm_multiply_panels(const tmm_problem *problem, const tmm_kernels *kernels,
                               tmm_walk walk, int32_t threads, tmm_error *err);

#endif
