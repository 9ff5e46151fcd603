// Starts a multiplication kernel: its arguments, its grid and the choice of its instance.
#pragma once

#include <algorithm>
#include <atomic>

#include "cuda/common/arguments.cuh"
#include "cuda/runtime/runtime.h"

namespace tmm {

struct Launch {
    const tmm_cuda_schedule &schedule;
    const tmm_problem &problem;
    const tmm_device_info &info;
    void *stream;
    tmm_error *err;
};

inline Arguments make_arguments(const tmm_cuda_schedule &schedule, const tmm_problem &p) {
    const tmm_cuda_layout layout = tmm_cuda_weight_layout(&p);
    Arguments a = {};
    a.m = static_cast<int>(p.m), a.n = static_cast<int>(p.n), a.k = static_cast<int>(p.k);
    a.half = layout.half, a.panels = layout.panels;
    a.chunks_per_split = layout.chunks / schedule.splits;
    a.longer_splits = layout.chunks % schedule.splits;
    a.half_inverse_of_round =
        (1U << 31) / (schedule.splits * TMM_OWNED_RUN(schedule.family, schedule.splits));
    a.schedule = schedule;
    a.block = tmm_cuda_block_layout(&schedule, layout.encoding, p.m);
    a.x_access = tmm_cuda_x_access(&p), a.weight_access = tmm_cuda_weight_access(&p);
    a.activation = p.activation;
    a.gate = p.gate != TMM_GATE_NONE, a.static_weight = p.flags & TMM_STATIC_WEIGHT;
    a.whole_panels = a.weight_access == TMM_ACCESS_ROWS &&
                     p.n == 2 * TMM_HALF_PANEL * int64_t{layout.panels} &&
                     p.weight.row_stride < (int64_t{1} << 39) / p.n;
    a.only_bias = !a.activation && !a.gate && !p.residual.dtype && p.out.dtype != TMM_F32;
    a.vector_out =
        p.out.dtype != TMM_F32 && p.out.column_stride == 1 &&
        reinterpret_cast<uintptr_t>(p.out.data) % 16 == 0 &&
        (p.out.row_stride | p.out.batch_stride | p.n | layout.half) % TMM_HALF_PANEL == 0;
    a.x = p.x, a.weight = p.weight, a.bias = p.bias, a.residual = p.residual, a.out = p.out;
    if (layout.encoding != TMM_ENCODING_PLAIN) {
        char *packed = static_cast<char *>(p.packed.data);
        a.weight.data = packed + layout.units;
        a.row_info = packed + layout.row_info;
        a.spill = reinterpret_cast<const uint32_t *>(packed + layout.spill);
    }
    return a;
}

// Every instance asks for the same, largest, split of L1 into shared memory: kernels that differ in
// that cannot share a multiprocessor, and the next one could not start early.
template <auto KERNEL>
tmm_status allow_shared_memory(const Launch &launch) {
    static std::atomic<uint64_t> prepared_devices;
    const uint64_t device = uint64_t{1} << launch.info.device.index;
    if (prepared_devices.load() & device) return TMM_OK;
    const void *kernel = reinterpret_cast<const void *>(KERNEL);
    TMM_TRY(tmm_cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                launch.info.shared_bytes_per_block),
                           "load a kernel", launch.err));
    TMM_TRY(
        tmm_cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                            cudaSharedmemCarveoutMaxShared),
                       "load a kernel", launch.err));
    prepared_devices |= device;
    return TMM_OK;
}

// `parameters` starts with the address of `a`.
inline tmm_status launch_grids(const void *kernel, const Launch &launch, Arguments &a,
                               void **parameters) {
    constexpr int64_t GRID_LIMIT = 65536 - 8; // Whole clusters.
    const tmm_cuda_schedule &s = launch.schedule;
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {};
    config.blockDim = 32 * a.block.warps;
    config.dynamicSmemBytes = a.block.shared_bytes;
    config.stream = static_cast<cudaStream_t>(launch.stream);
    config.attrs = attributes;
    // From capability 9.0 on, the code that is loaded is always one that contains the wait.
    if (launch.info.capability >= TMM_HOPPER && !(launch.problem.flags & TMM_NO_PDL)) {
        cudaLaunchAttribute &early = attributes[config.numAttrs++];
        early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        early.val.programmaticStreamSerializationAllowed = 1;
    }
    if (s.splits * s.sharers > 1) {
        cudaLaunchAttribute &cluster = attributes[config.numAttrs++];
        cluster.id = cudaLaunchAttributeClusterDimension;
        cluster.val.clusterDim = {static_cast<unsigned>(s.splits), static_cast<unsigned>(s.sharers),
                                  1};
    }
    const int64_t columns = tmm_ceil_div(a.m, s.tokens) * s.splits;
    const int64_t row_tiles = tmm_round_up(tmm_ceil_div(a.panels, s.panels), s.sharers),
                  batch = launch.problem.batch;
    for (int64_t b = 0; b < batch; b += GRID_LIMIT) {
        for (int64_t r = 0; r < row_tiles; r += GRID_LIMIT) {
            a.first_batch = static_cast<int>(b), a.first_row_tile = static_cast<int>(r);
            config.gridDim =
                dim3(columns, std::min(GRID_LIMIT, row_tiles - r), std::min(GRID_LIMIT, batch - b));
            TMM_TRY(tmm_cuda_check(cudaLaunchKernelExC(&config, kernel, parameters),
                                   "launch the multiplication", launch.err));
        }
    }
    return TMM_OK;
}

template <auto KERNEL, typename... Extra>
tmm_status launch_kernel(const Launch &launch, Arguments &a, Extra &...extra) {
    TMM_TRY(allow_shared_memory<KERNEL>(launch));
    void *parameters[] = {&a, &extra...};
    return launch_grids(reinterpret_cast<const void *>(KERNEL), launch, a, parameters);
}

template <template <typename, tmm_encoding> class Family, typename T>
tmm_status launch_for_encoding(const Launch &launch) {
    switch (tmm_cuda_weight_layout(&launch.problem).encoding) {
        case TMM_ENCODING_PLAIN:
            return Family<T, TMM_ENCODING_PLAIN>::start(launch);
        case TMM_ENCODING_TILED:
            return Family<T, TMM_ENCODING_TILED>::start(launch);
        case TMM_ENCODING_FP8_BLOCKS:
            return Family<T, TMM_ENCODING_FP8_BLOCKS>::start(launch);
        case TMM_ENCODING_LOSSLESS:
            return Family<__nv_bfloat16, TMM_ENCODING_LOSSLESS>::start(launch);
        default:
            return Family<T, TMM_ENCODING_FP8>::start(launch);
    }
}

template <template <typename, tmm_encoding> class Family>
tmm_status launch_family(const Launch &launch) {
    return launch.problem.x.dtype == TMM_BF16 ? launch_for_encoding<Family, __nv_bfloat16>(launch)
                                              : launch_for_encoding<Family, __half>(launch);
}

} // namespace tmm
