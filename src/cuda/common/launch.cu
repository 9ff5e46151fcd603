// From a schedule to the kernel of its family and encoding.
#include "cuda/common/launch.cuh"
#include "cuda/common/launch.h"

namespace tmm {

Arguments make_arguments(const Launch &launch) {
    const tmm_cuda_schedule &schedule = launch.schedule;
    const tmm_cuda_layout &layout = launch.layout;
    const tmm_problem &p = launch.problem;
    Arguments a = {};
    a.m = static_cast<int>(p.m), a.n = static_cast<int>(p.n), a.k = static_cast<int>(p.k);
    a.half = layout.half, a.panels = layout.panels;
    a.chunks_per_split = layout.chunks / schedule.splits;
    a.longer_splits = layout.chunks % schedule.splits;
    a.half_inverse_of_round =
        (1U << 31) / (schedule.splits * tmm_owned_run(schedule.family, schedule.splits));
    a.schedule = schedule;
    a.block = tmm_cuda_block_layout(&schedule, &layout, p.m);
    a.x_access = tmm_cuda_x_access(&p), a.weight_access = tmm_cuda_weight_access(&p);
    a.aligned_x = tmm_cuda_x_is_aligned(&p);
    // Rows that no token fills are left as they are: they reach only sums that are dropped.
    a.x_rows = schedule.sharers > 1 ? schedule.tokens : std::min(a.m, schedule.tokens);
    a.norm = p.norm;
    a.activation = p.activation;
    std::copy_n(p.activation_constants, 2, a.activation_constants);
    a.gate = p.gate == TMM_GATE_HALVES, a.interleaved = p.gate == TMM_GATE_INTERLEAVED;
    a.static_weight = p.flags & TMM_STATIC_WEIGHT;
    a.groups = p.groups.table, a.grouped = p.groups.table != nullptr;
    a.listed_rows = p.groups.listed_rows;
    a.whole_panels = schedule.family == TMM_FAMILY_WGMMA && a.weight_access == TMM_ACCESS_ROWS &&
                     p.n == TMM_PANEL * int64_t{layout.panels} &&
                     p.weight.row_stride < (int64_t{1} << 39) / p.n;
    a.only_bias = !a.activation && !p.gate && !p.residual.dtype && p.out.dtype != TMM_F32;
    a.vector_out =
        p.out.dtype != TMM_F32 && p.out.column_stride == 1 && !a.interleaved &&
        reinterpret_cast<uintptr_t>(p.out.data) % 16 == 0 &&
        (p.out.row_stride | p.out.batch_stride | p.n | layout.half) % TMM_HALF_PANEL == 0;
    a.x = p.x, a.weight = p.weight, a.bias = p.bias, a.residual = p.residual, a.out = p.out;
    if (layout.encoding != TMM_ENCODING_PLAIN) {
        a.matrix = PackedMatrix::at(p.packed.data, layout);
        a.weight.batch_stride = a.grouped ? p.packed.nbytes / p.groups.experts : 0;
    }
    return a;
}

} // namespace tmm

#ifdef TMM_WITHOUT_WGMMA // Then no device is described as a Hopper.
#define LAUNCH_WGMMA(encoding) nullptr
#else
#define LAUNCH_WGMMA(encoding) launch_wgmma<encoding>
#endif

tmm_status tmm_cuda_launch_schedule(const tmm_cuda_schedule *schedule, const tmm_problem *problem,
                                    const tmm_device_info *info, void *stream, tmm_error *err) {
    using namespace tmm;
    static constexpr tmm_status (*launchers[][TMM_FAMILY_ASYNC + 1])(const Launch &) = {
#define TMM_ENCODING(name, ...)                                          \
    {launch_mma<TMM_ENCODING_##name>, LAUNCH_WGMMA(TMM_ENCODING_##name), \
     launch_ring_mma<TMM_ENCODING_##name>, launch_ring_mma<TMM_ENCODING_##name>},
#include "cuda/plan/encodings.inc"
#undef TMM_ENCODING
    };
    const tmm_cuda_layout layout = tmm_cuda_weight_layout(problem);
    return launchers[layout.encoding][schedule->family](
        {*schedule, *problem, layout, *info, stream, err});
}
