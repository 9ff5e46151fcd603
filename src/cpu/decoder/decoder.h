/* The CPU's entries of a tmm_decoder_backend. */
#ifndef TMM_CPU_DECODER_H
#define TMM_CPU_DECODER_H

#include "backend/decoder.h"

int64_t tmm_cpu_attend_workspace(tmm_head_shape shape, const tmm_device_info *info);
tmm_status tmm_cpu_attend(const tmm_attend_problem *problem, const tmm_device_info *info,
                          void *stream, tmm_error *err);
tmm_status tmm_cpu_rescale(const tmm_rescale_problem *problem, const tmm_device_info *info,
                           void *stream, tmm_error *err);

#endif
