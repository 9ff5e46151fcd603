/* For a backend's entries, which leave the caller's current device as they found it. */
#ifndef TMM_CUDA_RUNTIME_ON_DEVICE_H
#define TMM_CUDA_RUNTIME_ON_DEVICE_H

#include "cuda/runtime/runtime.h"

/* Returns the status of `work`, which runs while the device of that index is current. */
#define RETURN_ON_DEVICE(index, work, err)          \
    int previous = 0;                               \
    TMM_TRY(tmm_cuda_enter(index, &previous, err)); \
    const tmm_status status = (work);               \
    tmm_cuda_leave(index, previous);                \
    return status

#endif
