/* The library's use of the CUDA runtime: devices, and failures as catalog errors. */
#ifndef TMM_CUDA_RUNTIME_H
#define TMM_CUDA_RUNTIME_H

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "backend/backend.h"
#include "error/fail.h"

TMM_BEGIN_DECLS

enum { TMM_MAX_CUDA_DEVICES = 64, TMM_MAX_MAP_RANK = 5 };

/* `action` completes "CUDA failed to ...". */
tmm_status tmm_cuda_check(cudaError_t result, const char *action, tmm_error *err);

int32_t tmm_cuda_device_count(void);
tmm_status tmm_cuda_describe(tmm_device_info *info, int32_t index, tmm_error *err);

/* Makes a device current until tmm_cuda_leave, which must follow a success. */
tmm_status tmm_cuda_enter(int32_t index, int *previous, tmm_error *err);
void tmm_cuda_leave(int32_t index, int previous);

typedef struct tmm_cuda_map_axis {
    int64_t extent, stride; /* In elements. */
    int32_t box;
} tmm_cuda_map_axis;

/* Describes 16-bit values to the TMA, innermost axis first, for swizzled boxes. With `long_reads`,
 * L2 fetches 256 bytes at a time. */
tmm_status tmm_cuda_encode_map(CUtensorMap *map, void *data, const tmm_cuda_map_axis *axes,
                               uint32_t rank, bool long_reads, tmm_error *err);

/* A launch that may start before the kernel ahead of it has ended. Such a kernel calls
 * wait_for_previous_kernel before it writes global memory or reads what that one may write. */
typedef struct tmm_cuda_launch {
    const void *kernel;
    uint32_t grid[3];
    uint32_t cluster[2]; /* Zeros for none. */
    uint32_t threads;
    int32_t shared_bytes; /* Over 48 KB, the kernel needs tmm_cuda_prepare_kernel first. */
    bool dependent;       /* Ignored on a GPU that lacks dependent launch. */
    void *stream;
} tmm_cuda_launch;

/* Lets a kernel have all of a block's shared memory, on the current device. Every kernel asks for
 * the same, largest, split of L1 into shared memory: kernels that differ in that cannot share a
 * multiprocessor, and the next one could not start early. */
tmm_status tmm_cuda_prepare_kernel(const void *kernel, const tmm_device_info *info, tmm_error *err);

tmm_status tmm_cuda_start(const tmm_cuda_launch *launch, void **parameters,
                          const tmm_device_info *info, tmm_error *err);

TMM_END_DECLS

#endif
