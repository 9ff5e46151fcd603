// Starts a multiplication kernel: its arguments and its grid.
#pragma once

#include <algorithm>

#include "cuda/common/arguments.cuh"
#include "cuda/runtime/start.cuh"

namespace tmm {

struct Launch {
    const tmm_cuda_schedule &schedule;
    const tmm_problem &problem;
    const tmm_cuda_layout &layout;
    const tmm_device_info &info;
    void *stream;
    tmm_error *err;
};

// Each is defined by a file that is built once for every encoding.
template <tmm_encoding ENCODING>
tmm_status launch_mma(const Launch &launch);
template <tmm_encoding ENCODING>
tmm_status launch_wgmma(const Launch &launch);
template <tmm_encoding ENCODING>
tmm_status launch_ring_mma(const Launch &launch);

Arguments make_arguments(const Launch &launch);

template <auto KERNEL, typename... Extra>
tmm_status launch_grids(const Launch &launch, Arguments &a, const Extra &...extra) {
    constexpr int64_t GRID_LIMIT = 65536 - 8; // Whole clusters.
    const tmm_cuda_schedule &s = launch.schedule;
    tmm_cuda_launch grid = {};
    grid.cluster[0] = s.splits, grid.cluster[1] = s.sharers;
    grid.threads = 32 * a.block.warps, grid.shared_bytes = a.block.shared_bytes;
    grid.dependent = !(launch.problem.flags & TMM_NO_PDL), grid.stream = launch.stream;
    grid.grid[0] = tmm_ceil_div(a.m, s.tokens) * s.splits;
    const int64_t row_tiles = tmm_round_up(tmm_ceil_div(a.panels, s.panels), s.sharers),
                  batch = launch.problem.batch;
    for (int64_t b = 0; b < batch; b += GRID_LIMIT) {
        for (int64_t r = 0; r < row_tiles; r += GRID_LIMIT) {
            a.first_batch = static_cast<int>(b), a.first_row_tile = static_cast<int>(r);
            grid.grid[1] = std::min(GRID_LIMIT, row_tiles - r);
            grid.grid[2] = std::min(GRID_LIMIT, batch - b);
            TMM_TRY(start_kernel<KERNEL>(grid, launch.info, launch.err, a, extra...));
        }
    }
    return TMM_OK;
}

// Calls Family<T, ENCODING>::start for the type of x, where the encoding is built for it.
template <template <typename, tmm_encoding> class Family, tmm_encoding ENCODING>
tmm_status launch_for_dtype(const Launch &launch) {
    constexpr int DTYPES = tmm_traits_of(ENCODING).x_dtypes;
    if constexpr (DTYPES == TMM_X_EITHER) {
        if (launch.problem.x.dtype == TMM_F16) return Family<__half, ENCODING>::start(launch);
    }
    using T = std::conditional_t<DTYPES == TMM_X_F16, __half, __nv_bfloat16>;
    return Family<T, ENCODING>::start(launch);
}

} // namespace tmm
