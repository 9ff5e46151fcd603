// The kernels that move pairs' rows around the multiplications: sort, gather and combine.
#include "cuda/experts/launches.h"
#include "cuda/experts/slots.cuh"
#include "cuda/runtime/start.cuh"

namespace tmm {
namespace {

constexpr int SORT_THREADS = 1024, ROW_THREADS = 256;

// One block. A row's place among its expert's differs from run to run, but changes none of its
// sums.
__global__ void __launch_bounds__(SORT_THREADS)
    sort_kernel(const __grid_constant__ Choices choices, const tmm_sorting sorting) {
    extern __shared__ uint32_t counters[];
    uint32_t *const warp_totals = counters;  // Two for each warp.
    uint32_t *const tallies = counters + 64; // For each expert: its pairs, and later its next row.
    let_next_kernel_start();
    const uint32_t pairs = choices.pairs(), top_k = choices.top_k, most = sorting.group_rows;
    for (int e = threadIdx.x; e < choices.experts; e += SORT_THREADS) tallies[e] = 0;
    __syncthreads();
    wait_for_previous_kernel();
#pragma unroll 4
    for (uint32_t pair = threadIdx.x; pair < pairs; pair += SORT_THREADS) {
        const int expert = choices.expert(pair / top_k, pair % top_k);
        sorting.rows[pair] = expert;
        if (expert >= 0) atomicAdd(tallies + expert, 1);
    }
    __syncthreads();

    const int each = (choices.experts + SORT_THREADS - 1) / SORT_THREADS;
    const int begin = threadIdx.x * each, end = min(begin + each, choices.experts);
    uint32_t own_rows = 0, own_groups = 0, all_rows, all_groups;
    for (int e = begin; e < end; e++)
        own_rows += tallies[e], own_groups += (tallies[e] + most - 1) / most;
    int row = sum_of_earlier(own_rows, warp_totals, all_rows);
    int group = sum_of_earlier(own_groups, warp_totals + 32, all_groups);
    for (int e = begin; e < end; e++) {
        const int last = row + tallies[e];
        for (int first = tallies[e] = row; first < last; first += most)
            sorting.groups[group++] = {e, first, min(sorting.group_rows, last - first), 0};
        row = last;
    }
    for (int g = all_groups + threadIdx.x; g < sorting.group_count; g += SORT_THREADS)
        sorting.groups[g] = {};
    __syncthreads();
#pragma unroll 4
    for (uint32_t pair = threadIdx.x; pair < pairs; pair += SORT_THREADS) {
        const int expert = sorting.rows[pair];
        if (expert >= 0) sorting.rows[pair] = atomicAdd(tallies + expert, 1);
    }
}

// A block for each pair.
__global__ void __launch_bounds__(ROW_THREADS)
    gather_kernel(const __grid_constant__ Choices choices, const __grid_constant__ tmm_gathering g,
                  const bool in_pieces) {
    let_next_kernel_start();
    const int pair = blockIdx.x, token = pair / choices.top_k, slot = pair % choices.top_k;
    wait_for_previous_kernel();
    const int expert = choices.expert(token, slot), row = g.rows ? __ldcg(g.rows + pair) : pair;
    if (expert < 0) return;
    const int64_t source = offset_in(g.source, 0, g.source_by_pair ? pair : token, 0);
    char *target = g.target.data + int64_t{row} * g.target.row_bytes;
    if (in_pieces) {
        const uint4 *pieces =
            reinterpret_cast<const uint4 *>(static_cast<const uint16_t *>(g.source.data) + source);
#pragma unroll 4
        for (int i = threadIdx.x; i < g.k / 8; i += ROW_THREADS)
            reinterpret_cast<uint4 *>(target)[i] = __ldcg(pieces + i);
        return;
    }
    const float weight = g.weighted ? choices.weight(token, slot) : 1.0F;
    const int *places = reinterpret_cast<const int *>(g.places + expert * g.expert_bytes);
    const tmm_operand values = {target, g.source.dtype};
#pragma unroll 4
    for (int i = threadIdx.x; i < g.target.row_bytes / 2; i += ROW_THREADS) {
        const float value =
            i < g.k ? weight * load_number(g.source, source + i * g.source.column_stride) : 0.0F;
        store_number(values, g.places && i < g.k ? __ldcg(places + i) : i, value);
    }
}

// A row of blocks for each token. Sums that are not sorted follow a streaming kernel, which starts
// this one only when the ids are ready.
__global__ void __launch_bounds__(ROW_THREADS)
    combine_kernel(const __grid_constant__ Choices choices,
                   const __grid_constant__ tmm_slot_sums sums,
                   const __grid_constant__ Output output, const bool weighted) {
    extern __shared__ int rows[];
    float *const weights = reinterpret_cast<float *>(rows + choices.top_k);
    static_assert(TMM_MAX_TOP_K <= ROW_THREADS);
    let_next_kernel_start();
    const int token = blockIdx.x, slot = threadIdx.x, pair = token * choices.top_k + slot;
    if (sums.rows) wait_for_previous_kernel();
    if (slot < choices.top_k) {
        const float weight = weighted ? choices.weight(token, slot) : 1.0F;
        rows[slot] = sums.rows                         ? __ldcg(sums.rows + pair)
                     : choices.expert(token, slot) < 0 ? -1
                                                       : pair;
        weights[slot] = rows[slot] < 0 ? 0.0F : weight;
    }
    __syncthreads();
    wait_for_previous_kernel();
    const int place = blockIdx.y * ROW_THREADS + threadIdx.x, column = place * sums.step;
    if (2 * place >= sums.row_floats || (sums.step == 1 && place >= sums.distance)) return;
    const auto sums_of = [&](int j, bool wanted) {
        const float *row = sums.data + int64_t{rows[j]} * sums.row_floats;
        return load_sums(wanted & (rows[j] >= 0), reinterpret_cast<const float2 *>(row) + place);
    };
    output.finish(token, choices.top_k, column, column + sums.distance, sums_of,
                  [&](int j) { return weights[j]; });
}

} // namespace
} // namespace tmm

using namespace tmm;

tmm_status tmm_cuda_launch_sort(const tmm_experts_problem *p, const tmm_sorting *sorting,
                                const tmm_device_info *info, tmm_error *err) {
    return start_kernel<sort_kernel>(
        tmm_simple_launch(1, SORT_THREADS, 4 * (64 + p->experts), p->flags, p->stream), *info, err,
        Choices::of(*p), *sorting);
}

tmm_status tmm_cuda_launch_gather(const tmm_experts_problem *p, const tmm_gathering *g,
                                  const tmm_device_info *info, tmm_error *err) {
    const bool in_pieces = !g->weighted && !g->places && tmm_has_whole_pieces(&g->source, g->k);
    return start_kernel<gather_kernel>(
        tmm_simple_launch(p->tokens * p->top_k, ROW_THREADS, 0, p->flags, p->stream), *info, err,
        Choices::of(*p), *g, in_pieces);
}

tmm_status tmm_cuda_launch_combine(const tmm_experts_problem *p, const tmm_slot_sums *sums,
                                   const tmm_device_info *info, tmm_error *err) {
    tmm_cuda_launch launch =
        tmm_simple_launch(p->tokens, ROW_THREADS, 8 * p->top_k, p->flags, p->stream);
    launch.grid[1] = tmm_ceil_div(sums->row_floats, 2 * ROW_THREADS);
    const bool weighted = sums->rows && !(p->flags & TMM_WEIGHT_ON_INPUT);
    return start_kernel<combine_kernel>(launch, *info, err, Choices::of(*p), *sums, Output::of(*p),
                                        weighted);
}
