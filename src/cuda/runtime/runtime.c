#include "cuda/runtime/runtime.h"

#include <cudaTypedefs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/plan/rates.h"
#include "cuda/plan/schedule.h"
#include "cuda/runtime/clusters.h"

enum { OLDEST_CAPABILITY = 80, FIRST_WITH_DEPENDENT_LAUNCH = 90 };

/* The runtime calls a driver that is missing too old. */
static tmm_status refuse_driver(cudaError_t result, tmm_error *err) {
    const char *reason = cudaGetErrorString(result);
    char too_old[64];
    int version = 0;
    if (result == cudaErrorInsufficientDriver && cudaDriverGetVersion(&version) == cudaSuccess) {
        (void)snprintf(too_old, sizeof too_old, "the driver is too old: it is for CUDA %d.%d",
                       version / 1000, version % 1000 / 10);
        reason = version ? too_old : "no driver is installed";
    }
    return TMM_FAIL(err, CUDA_DRIVER, reason, (int64_t)CUDART_VERSION / 1000);
}

tmm_status tmm_cuda_check(cudaError_t result, const char *action, tmm_error *err) {
    if (result == cudaSuccess) return TMM_OK;
    (void)cudaGetLastError(); /* Or the next caller would be told of it again. */
    if (result == cudaErrorInsufficientDriver || result == cudaErrorNoDevice ||
        result == cudaErrorStubLibrary || result == cudaErrorSystemDriverMismatch) {
        return refuse_driver(result, err);
    }
    if (result == cudaErrorUnsupportedPtxVersion || result == cudaErrorJitCompilerNotFound ||
        result == cudaErrorJitCompilationDisabled || result == cudaErrorInvalidPtx) {
        return TMM_FAIL(err, PTX_NOT_COMPILED, cudaGetErrorString(result),
                        (int64_t)CUDART_VERSION / 1000, (int64_t)CUDART_VERSION % 1000 / 10);
    }
    if (result == cudaErrorNoKernelImageForDevice)
        return TMM_FAIL(err, GPU_NOT_BUILT, TMM_CUDA_ARCHITECTURES);
    return TMM_FAIL(err, CUDA_FAILED, action, cudaGetErrorString(result));
}

int32_t tmm_cuda_device_count(void) {
    int count = 0;
    if (tmm_cuda_check(cudaGetDeviceCount(&count), "count the devices", NULL) != TMM_OK) return 0;
    return count < TMM_MAX_CUDA_DEVICES ? count : TMM_MAX_CUDA_DEVICES;
}

/* Facts that never change, looked up once. The driver is reached through the runtime, so that the
 * library loads where there is none. */
static pthread_mutex_t lookup_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool described[TMM_MAX_CUDA_DEVICES];
static tmm_device_info descriptions[TMM_MAX_CUDA_DEVICES];
static PFN_cuTensorMapEncodeTiled_v12000 encode_map;
static PFN_cuCtxGetCurrent_v4000 current_context;
static PFN_cuDevicePrimaryCtxGetState_v7000 state_of_context;
static _Atomic int64_t cluster_counts[TMM_MAX_CUDA_DEVICES]; /* As in TMM_INFO_CLUSTERS. */

static tmm_status find_in_driver(const char *name, void **function, tmm_error *err) {
    if (*function) return TMM_OK;
    const cudaError_t result =
        cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault, NULL);
    return tmm_cuda_check(
        result == cudaSuccess && !*function ? cudaErrorInsufficientDriver : result,
        "find a driver function", err);
}

/* Without it, a Hopper runs the PTX that is there for later GPUs. */
static bool has_wgmma_code(void) {
#ifdef TMM_WITHOUT_WGMMA
    return false;
#else
    const char *only_ptx = getenv("CUDA_FORCE_PTX_JIT");
    return !only_ptx || strcmp(only_ptx, "1") != 0;
#endif
}

/* So that the paths of other GPUs can be tested and timed on Hopper. */
static tmm_status imitate_if_asked(tmm_device_info *info, tmm_error *err) {
    const char *wanted = getenv("THINMM_GPU_PATH");
    if (!wanted || !*wanted) return TMM_OK;
    const bool ampere = strcmp(wanted, "ampere") == 0;
    if (!ampere && (strcmp(wanted, "tma") != 0 || info->capability < FIRST_WITH_DEPENDENT_LAUNCH))
        return TMM_FAIL(err, OPTION_VALUE, "THINMM_GPU_PATH", wanted,
                        "ampere or, on a GPU with TMA, tma");
    if (info->capability >= OLDEST_CAPABILITY) *info = tmm_cuda_imitation(*info, ampere);
    return TMM_OK;
}

static tmm_status look_up(int32_t index, tmm_error *err) {
    if (atomic_load(&described[index])) return TMM_OK;
    struct cudaDeviceProp device;
    TMM_TRY(tmm_cuda_check(cudaGetDeviceProperties(&device, index), "describe the device", err));
    TMM_TRY(find_in_driver("cuTensorMapEncodeTiled", (void **)&encode_map, err));
    TMM_TRY(find_in_driver("cuCtxGetCurrent", (void **)&current_context, err));
    TMM_TRY(find_in_driver("cuDevicePrimaryCtxGetState", (void **)&state_of_context, err));
    tmm_device_info *info = &descriptions[index];
    *info = (tmm_device_info){.device = {TMM_CUDA, index},
                              .cores = device.multiProcessorCount,
                              .capability = 10 * device.major + device.minor,
                              .shared_bytes_per_block = (int32_t)device.sharedMemPerBlockOptin,
                              .shared_bytes_per_core = (int32_t)device.sharedMemPerMultiprocessor,
                              .cache_bytes = device.l2CacheSize};
    int kilohertz = 0;
    if (cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, index) != cudaSuccess)
        (void)cudaGetLastError(); /* The plan then goes by the number of multiprocessors. */
    /* Two transfers a cycle. */
    info->reserved[TMM_INFO_PEAK_BYTES_A_MICROSECOND] =
        (int64_t)kilohertz * device.memoryBusWidth / 4000;
    if (info->capability == TMM_HOPPER && !has_wgmma_code())
        *info = tmm_cuda_imitation(*info, false);
    TMM_TRY(imitate_if_asked(info, err));
    (void)snprintf(info->name, sizeof info->name, "%.*s", (int)sizeof info->name - 1, device.name);
    (void)snprintf(info->isa, sizeof info->isa, "sm_%d", info->capability);
    atomic_store(&described[index], true);
    return TMM_OK;
}

/* A context that the caller made current, a green one for instance, is kept. */
static tmm_status make_current(int32_t index, int *previous, tmm_error *err) {
    CUcontext context = NULL;
    *previous = index;
    if (current_context(&context) == CUDA_SUCCESS && context) {
        TMM_TRY(tmm_cuda_check(cudaGetDevice(previous), "name the current device", err));
        if (*previous == index) return TMM_OK;
    }
    return tmm_cuda_check(cudaSetDevice(index), "select the device", err);
}

static bool has_context(int32_t index) {
    unsigned flags = 0;
    int active = 0;
    return state_of_context(index, &flags, &active) == CUDA_SUCCESS && active;
}

/* Counting needs a context, which takes memory, so a device that is only being listed goes without.
 * It has one by the time that it has arrays to plan for. */
static tmm_status add_clusters(tmm_device_info *info, tmm_error *err) {
    const int32_t index = info->device.index;
    int64_t *counts = &info->reserved[TMM_INFO_CLUSTERS];
    *counts = atomic_load(&cluster_counts[index]);
    if (*counts || info->capability < FIRST_WITH_DEPENDENT_LAUNCH || !has_context(index))
        return TMM_OK;
    int previous = 0;
    TMM_TRY(make_current(index, &previous, err));
    *counts = INT64_C(1) << 62; /* So that a driver with no answer is asked only once. */
    for (int32_t size = 2; size <= TMM_LARGEST_CLUSTER; size++)
        tmm_cuda_note_clusters(info, size, tmm_cuda_count_clusters(index, size));
    tmm_cuda_leave(index, previous);
    atomic_store(&cluster_counts[index], *counts);
    return TMM_OK;
}

tmm_status tmm_cuda_describe(tmm_device_info *info, int32_t index, tmm_error *err) {
    const bool in_range = index >= 0 && index < TMM_MAX_CUDA_DEVICES;
    if (!in_range || !atomic_load(&described[index])) {
        int count = 0;
        TMM_TRY(tmm_cuda_check(cudaGetDeviceCount(&count), "count the devices", err));
        if (!in_range || index >= count) {
            return TMM_FAIL(err, CUDA_DEVICE_INDEX, (int64_t)index,
                            (int64_t)tmm_cuda_device_count());
        }
        (void)pthread_mutex_lock(&lookup_lock);
        const tmm_status status = look_up(index, err);
        (void)pthread_mutex_unlock(&lookup_lock);
        TMM_TRY(status);
    }
    *info = descriptions[index];
    return add_clusters(info, err);
}

tmm_status tmm_cuda_enter(int32_t index, int *previous, tmm_error *err) {
    tmm_device_info info;
    TMM_TRY(tmm_cuda_describe(&info, index, err));
    if (info.capability < OLDEST_CAPABILITY) return TMM_FAIL(err, GPU_TOO_OLD, info.name, info.isa);
    return make_current(index, previous, err);
}

void tmm_cuda_leave(int32_t index, int previous) {
    if (previous != index) (void)tmm_cuda_check(cudaSetDevice(previous), "select the device", NULL);
}

tmm_status tmm_cuda_prepare_kernel(const void *kernel, const tmm_device_info *info,
                                   tmm_error *err) {
    struct cudaFuncAttributes loaded;
    TMM_TRY(tmm_cuda_check(cudaFuncGetAttributes(&loaded, kernel), "load a kernel", err));
    const int dynamic_bytes =
        descriptions[info->device.index].shared_bytes_per_block - (int)loaded.sharedSizeBytes;
    TMM_TRY(tmm_cuda_check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
        "load a kernel", err));
    return tmm_cuda_check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "load a kernel", err);
}

tmm_status tmm_cuda_start(const tmm_cuda_launch *launch, void **parameters,
                          const tmm_device_info *info, tmm_error *err) {
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {.gridDim = {launch->grid[0], launch->grid[1], launch->grid[2]},
                                 .blockDim = {launch->threads, 1, 1},
                                 .dynamicSmemBytes = (size_t)launch->shared_bytes,
                                 .stream = launch->stream,
                                 .attrs = attributes};
    /* From capability 9.0 on, the code that is loaded is always one that contains the wait. */
    if (launch->dependent && info->capability >= FIRST_WITH_DEPENDENT_LAUNCH) {
        cudaLaunchAttribute *early = &attributes[config.numAttrs++];
        early->id = cudaLaunchAttributeProgrammaticStreamSerialization;
        early->val.programmaticStreamSerializationAllowed = 1;
    }
    if (launch->cluster[0] * launch->cluster[1] > 1) {
        cudaLaunchAttribute *cluster = &attributes[config.numAttrs++];
        cluster->id = cudaLaunchAttributeClusterDimension;
        cluster->val.clusterDim.x = launch->cluster[0];
        cluster->val.clusterDim.y = launch->cluster[1];
        cluster->val.clusterDim.z = 1;
    }
    return tmm_cuda_check(cudaLaunchKernelExC(&config, launch->kernel, parameters),
                          "launch a kernel", err);
}

tmm_status tmm_cuda_encode_map(CUtensorMap *map, void *data, const tmm_cuda_map_axis *axes,
                               uint32_t rank, bool long_reads, tmm_error *err) {
    cuuint64_t extents[TMM_MAX_MAP_RANK];
    cuuint64_t strides[TMM_MAX_MAP_RANK];
    cuuint32_t box[TMM_MAX_MAP_RANK];
    cuuint32_t steps[TMM_MAX_MAP_RANK];
    for (uint32_t i = 0; i < rank; i++) {
        /* A broadcast axis has one entry. Its stride is never used, but must be a valid one. */
        const bool single = axes[i].extent == 1 || axes[i].stride == 0;
        extents[i] = single ? 1 : (cuuint64_t)axes[i].extent;
        strides[i] = single ? 16 : 2 * (cuuint64_t)axes[i].stride;
        box[i] = (cuuint32_t)axes[i].box;
        steps[i] = 1;
    }
    const CUresult result = encode_map(
        map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, extents, strides + 1, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        long_reads ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    /* The runtime numbers its errors as the driver does. */
    return tmm_cuda_check((cudaError_t)result, "describe an operand to the copy engine", err);
}
