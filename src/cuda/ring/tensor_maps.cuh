// Describes x and a plain weight to the TMA, in the boxes that the producers ask for.
#pragma once

#include "cuda/common/launch.cuh"

namespace tmm {

// Fetching 256 bytes of a row at a time gets 3% more out of the memory, but wastes some at the
// start of a kernel, and more after a prefetch.
inline bool gains_by_long_reads(const Arguments &a, const Launch &launch) {
    const int64_t bytes = int64_t{2} * a.n * a.k;
    return a.weight.row_stride % 128 == 0 &&
           bytes > (a.static_weight ? 2 : 4) * launch.info.cache_bytes;
}

inline tmm_status map_x(CUtensorMap &map, const Arguments &a, const Launch &launch) {
    const int64_t rows = a.grouped ? launch.problem.groups.rows : a.m;
    const tmm_cuda_map_axis axes[] = {{a.k, 1, TMM_LINE},
                                      {rows, a.x.row_stride, a.x_rows / a.schedule.sharers},
                                      {launch.problem.batch, a.x.batch_stride, 1}};
    return tmm_cuda_encode_map(&map, a.x.data, axes, 3, false, launch.err);
}

inline tmm_status map_weight(CUtensorMap &map, const Arguments &a, const Launch &launch) {
    const auto encode = [&](std::initializer_list<tmm_cuda_map_axis> axes, bool long_reads) {
        return tmm_cuda_encode_map(&map, a.weight.data, axes.begin(), axes.size(), long_reads,
                                   launch.err);
    };
    const int64_t row = a.weight.row_stride;
    const tmm_cuda_map_axis k = {a.k, 1, TMM_LINE};
    const int64_t matrices = a.grouped ? launch.problem.groups.experts : launch.problem.batch;
    const tmm_cuda_map_axis batch = {matrices, a.weight.batch_stride, 1};
    if (a.weight_access == TMM_ACCESS_COLUMNS) {
        return encode({{a.n, 1, TMM_LINE}, {a.k, a.weight.column_stride, TMM_LINE}, batch}, false);
    }
    const bool long_reads = gains_by_long_reads(a, launch);
    if (!a.whole_panels) {
        return encode({k, {a.n, row, a.schedule.panels * TMM_HALF_PANEL}, batch}, long_reads);
    }
    const tmm_cuda_map_axis rows = {TMM_HALF_PANEL, row, TMM_HALF_PANEL};
    const tmm_cuda_map_axis halves = {2, a.half * row, 2};
    const tmm_cuda_map_axis panels = {a.panels, TMM_HALF_PANEL * row, a.schedule.panels};
    return encode({k, rows, halves, panels, batch}, long_reads);
}

} // namespace tmm
