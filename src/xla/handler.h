/* The functions that XLA calls, one for each platform. Neither calls Python nor waits for a GPU. */
#ifndef TMM_XLA_HANDLER_H
#define TMM_XLA_HANDLER_H

#include "xla/abi.h"

/* They return NULL for success. The message of a failure starts with its code. */
tmm_xla_error *tmm_xla_cpu_handler(tmm_xla_frame *frame);
tmm_xla_error *tmm_xla_cuda_handler(tmm_xla_frame *frame);

#endif
