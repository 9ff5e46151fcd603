// The kernels that move pairs' rows around the multiplications: sort, gather and combine.
// The last two each have a quick form for sorted rows in whole pieces.
#include "cuda/experts/launches.h"
#include "cuda/experts/slots.cuh"
#include "cuda/runtime/start.cuh"

namespace tmm {
namespace {

constexpr int SORT_THREADS = 1024, ROW_THREADS = 256;
static_assert(TMM_MAX_TOP_K <= ROW_THREADS);

// Calls use(pair, load(pair)) for a thread's pairs, with several loads in flight.
template <typename Load, typename Use>
TMM_DEVICE void for_pairs(uint32_t pairs, Load load, Use use) {
    constexpr uint32_t IN_FLIGHT = 4;
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < pairs; first += IN_FLIGHT * SORT_THREADS) {
        decltype(load(0)) loaded[IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            loaded[i] = load(min(first + i * SORT_THREADS, pairs - 1));
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++) {
            if (first + i * SORT_THREADS < pairs) use(first + i * SORT_THREADS, loaded[i]);
        }
    }
}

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
    const auto fetch_id = [&](uint32_t pair) {
        return fetch_element(choices.ids, offset_in(choices.ids, 0, pair / top_k, pair % top_k));
    };
    for_pairs(pairs, fetch_id, [&](uint32_t pair, Fetched id) {
        const int expert = sorting.rows[pair] = as_expert(id, choices.experts);
        if (expert >= 0) atomicAdd(tallies + expert, 1);
    });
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
    const auto expert_of = [&](uint32_t pair) { return sorting.rows[pair]; };
    for_pairs(pairs, expert_of, [&](uint32_t pair, int expert) {
        if (expert < 0) return;
        const int place = sorting.rows[pair] = atomicAdd(tallies + expert, 1);
        if (sorting.tokens) sorting.tokens[place] = pair / top_k;
    });
}

// A row of blocks for each token, which is read once for all its pairs.
__global__ void __launch_bounds__(ROW_THREADS)
    gather_pieces_kernel(const __grid_constant__ tmm_gathering g, const int top_k) {
    __shared__ int rows[TMM_MAX_TOP_K];
    let_next_kernel_start();
    const int token = blockIdx.x, piece = blockIdx.y * ROW_THREADS + threadIdx.x;
    const auto *source = static_cast<const uint16_t *>(g.source.data) + token * g.source.row_stride;
    const bool exists = piece < g.k / 8;
    wait_for_previous_kernel();
    const uint4 values = exists ? __ldcg(reinterpret_cast<const uint4 *>(source) + piece) : uint4{};
    if (threadIdx.x < top_k) rows[threadIdx.x] = __ldcg(g.rows + token * top_k + threadIdx.x);
    __syncthreads();
#pragma unroll 2
    for (int slot = 0; exists && slot < top_k; slot++) {
        char *target = g.target.data + int64_t{rows[slot]} * g.target.row_bytes;
        if (rows[slot] >= 0) reinterpret_cast<uint4 *>(target)[piece] = values;
    }
}

// A block for each pair.
__global__ void __launch_bounds__(ROW_THREADS)
    gather_kernel(const __grid_constant__ Choices choices,
                  const __grid_constant__ tmm_gathering g) {
    let_next_kernel_start();
    const int pair = blockIdx.x, token = pair / choices.top_k, slot = pair % choices.top_k;
    wait_for_previous_kernel();
    const int expert = choices.expert(token, slot), row = g.rows ? __ldcg(g.rows + pair) : pair;
    if (expert < 0) return;
    const int64_t source = offset_in(g.source, 0, g.source_by_pair ? pair : token, 0);
    char *target = g.target.data + int64_t{row} * g.target.row_bytes;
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
    const int second = column + sums.distance;
    output.finish(token, choices.top_k, column, second, output.residual_of(token, column, second),
                  sums_of, [&](int j) { return weights[j]; });
}

// The same sums as above, for four neighbouring columns and an output and a residual of type T.
template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
    combine_pieces_kernel(const __grid_constant__ Choices choices,
                          const __grid_constant__ tmm_slot_sums sums,
                          const __grid_constant__ Output output, const bool weighted) {
    struct alignas(8) Four {
        T values[4];
    };
    constexpr int IN_FLIGHT = 4;
    __shared__ int rows[TMM_MAX_TOP_K];
    __shared__ float weights[TMM_MAX_TOP_K];
    let_next_kernel_start();
    const int token = blockIdx.x, top_k = choices.top_k, own = threadIdx.x;
    const int column = 4 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    const auto four_of = [&](const tmm_operand &operand) {
        return reinterpret_cast<Four *>(static_cast<T *>(operand.data) +
                                        token * operand.row_stride + column);
    };
    wait_for_previous_kernel();
    if (own < top_k) {
        const int row = __ldcg(sums.rows + token * top_k + own);
        weights[own] = weighted ? choices.weight(token, own) : 1.0F, rows[own] = row;
    }
    __syncthreads();
    if (column >= output.width) return;
    Four four = output.residual.dtype ? *four_of(output.residual) : Four{};
    float totals[4] = {};
#pragma unroll 1
    for (int first = 0; first < top_k; first += IN_FLIGHT) {
        float4 parts[IN_FLIGHT];
        const auto exists = [&](int i) { return first + i < top_k && rows[first + i] >= 0; };
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const float *part = sums.data + int64_t{rows[first + i]} * sums.row_floats + column;
            parts[i] = exists(i) ? __ldcs(reinterpret_cast<const float4 *>(part)) : float4{};
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const float weight = exists(i) ? weights[first + i] : 0.0F;
            const float part[] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
#pragma unroll
            for (int j = 0; j < 4; j++) totals[j] = fmaf(part[j], weight, totals[j]);
        }
    }
#pragma unroll
    for (int j = 0; j < 4; j++) four.values[j] = T(totals[j] + float(four.values[j]));
    *four_of(output.out) = four;
}

bool is_in_pieces(const tmm_operand &operand, const tmm_experts_problem &p) {
    return operand.dtype == p.x.dtype && tmm_has_whole_pieces(&operand, p.down.n);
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
    tmm_cuda_launch launch = tmm_simple_launch(p->tokens, ROW_THREADS, 0, p->flags, p->stream);
    if (g->rows && !g->weighted && tmm_has_whole_pieces(&g->source, g->k)) {
        launch.grid[1] = tmm_ceil_div(g->k, 8 * ROW_THREADS);
        return start_kernel<gather_pieces_kernel>(launch, *info, err, *g,
                                                  static_cast<int>(p->top_k));
    }
    launch.grid[0] *= p->top_k;
    return start_kernel<gather_kernel>(launch, *info, err, Choices::of(*p), *g);
}

tmm_status tmm_cuda_launch_combine(const tmm_experts_problem *p, const tmm_slot_sums *sums,
                                   const tmm_device_info *info, tmm_error *err) {
    const Choices choices = Choices::of(*p);
    const Output output = Output::of(*p);
    const bool weighted = sums->rows && !(p->flags & TMM_WEIGHT_ON_INPUT);
    tmm_cuda_launch launch = tmm_simple_launch(p->tokens, ROW_THREADS, 0, p->flags, p->stream);
    if (sums->rows && is_in_pieces(p->out, *p) &&
        (!p->residual.dtype || is_in_pieces(p->residual, *p))) {
        launch.grid[1] = tmm_ceil_div(p->down.n, 4 * ROW_THREADS);
        const auto start =
            p->x.dtype == TMM_BF16
                ? start_kernel<combine_pieces_kernel<__nv_bfloat16>, Choices, tmm_slot_sums, Output,
                               bool>
                : start_kernel<combine_pieces_kernel<__half>, Choices, tmm_slot_sums, Output, bool>;
        return start(launch, *info, err, choices, *sums, output, weighted);
    }
    launch.grid[1] = tmm_ceil_div(sums->row_floats, 2 * ROW_THREADS);
    launch.shared_bytes = 8 * p->top_k;
    return start_kernel<combine_kernel>(launch, *info, err, choices, *sums, output, weighted);
}
