// The router: a block for each token. All of its threads fetch the inputs, so that memory is waited
// for once, and one warp then takes the best expert that is left, top_k times.
#include "backend/scores.h"
#include "cuda/common/arguments.cuh"
#include "cuda/experts/launches.h"
#include "cuda/experts/operands.cuh"
#include "cuda/runtime/start.cuh"

namespace tmm {
namespace {

constexpr int MOST_THREADS = 256;

// In shared memory. Experts are chosen by merit, and weighted by score.
struct Scores {
    float *scores, *merits, *corrections, *scales;
    uint32_t *ranks, *group_ranks;
    int *ids;

    static int bytes(const tmm_route_problem &p) {
        return 4 * (5 * p.experts + p.groups + p.top_k);
    }

    TMM_DEVICE Scores(const tmm_route_problem &p, float *shared)
        : scores(shared),
          merits(scores + p.experts),
          corrections(merits + p.experts),
          scales(corrections + p.experts),
          ranks(reinterpret_cast<uint32_t *>(scales + p.experts)),
          group_ranks(ranks + p.experts),
          ids(reinterpret_cast<int *>(group_ranks + p.groups)) {}
};

TMM_DEVICE float warp_max(float value) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(~0U, value, distance));
    return value;
}

TMM_DEVICE float number_or(float absent, const tmm_operand &vector, int index) {
    return vector.dtype ? load_number(vector, offset_in(vector, 0, 0, index)) : absent;
}

TMM_DEVICE void find_scores(const tmm_route_problem &p, const Scores &s) {
    for (int e = threadIdx.x; e < p.experts; e += blockDim.x) {
        const float logit = load_number(p.logits, offset_in(p.logits, 0, blockIdx.x, e));
        const float correction = number_or(0.0F, p.correction, e);
        const float scale = number_or(1.0F, p.expert_scale, e);
        s.merits[e] = logit, s.corrections[e] = correction, s.scales[e] = scale;
    }
    float largest = -INFINITY, total = 0.0F;
    if (p.score == TMM_SCORE_SOFTMAX) { // Each warp finds both for itself.
        __syncthreads();
        for (int e = threadIdx.x % 32; e < p.experts; e += 32)
            largest = fmaxf(largest, s.merits[e]);
        largest = warp_max(largest);
        for (int e = threadIdx.x % 32; e < p.experts; e += 32) total += expf(s.merits[e] - largest);
        total = warp_sum(total);
        __syncthreads();
    }
    for (int e = threadIdx.x; e < p.experts; e += blockDim.x) {
        const float score = tmm_score_of(p.score, s.merits[e], largest, total);
        const float merit = tmm_ranks_by_logit(&p) ? s.merits[e] : score + s.corrections[e];
        s.scores[e] = score, s.merits[e] = merit, s.ranks[e] = tmm_rank_of(merit);
    }
    __syncthreads();
}

TMM_DEVICE void drop_groups(const tmm_route_problem &p, const Scores &s) {
    const int size = p.experts / p.groups;
    for (int g = threadIdx.x; g < p.groups; g += blockDim.x)
        s.group_ranks[g] = tmm_group_rank(p.group_score, s.merits + g * size, size);
    __syncthreads();
    for (int e = threadIdx.x; e < p.experts; e += blockDim.x) {
        if (!tmm_group_competes(&p, s.group_ranks, e / size)) s.ranks[e] = TMM_NO_RANK;
    }
    __syncthreads();
}

// Each lane looks after every 32nd expert.
TMM_DEVICE void choose(const tmm_route_problem &p, const Scores &s) {
#pragma unroll 1
    for (int slot = 0; slot < p.top_k; slot++) {
        uint32_t rank = TMM_NO_RANK;
        int best = INT_MAX;
#pragma unroll 4
        for (int e = threadIdx.x; e < p.experts; e += 32) {
            if (s.ranks[e] > rank) rank = s.ranks[e], best = e;
        }
        const uint32_t highest = __reduce_max_sync(~0U, rank);
        if (best == __reduce_min_sync(~0U, rank == highest ? best : INT_MAX)) {
            s.ranks[best] = TMM_NO_RANK, s.ids[slot] = best;
        }
    }
}

__global__ void __launch_bounds__(MOST_THREADS)
    route_kernel(const __grid_constant__ tmm_route_problem p) {
    extern __shared__ float numbers[];
    let_next_kernel_start();
    const Scores s(p, numbers);
    wait_for_previous_kernel();
    find_scores(p, s);
    if (p.groups > 1) drop_groups(p, s);
    if (threadIdx.x >= 32) return;
    if (p.chosen.dtype) {
        for (int j = threadIdx.x; j < p.top_k; j += 32)
            s.ids[j] = load_expert(p.chosen, blockIdx.x, j, p.experts);
    } else {
        choose(p, s);
    }
    __syncwarp();
    float total = 0.0F;
    for (int j = threadIdx.x; j < p.top_k; j += 32)
        total += s.ids[j] < 0 ? 0.0F : s.scores[s.ids[j]];
    total = warp_sum(total);
    for (int j = threadIdx.x; j < p.top_k; j += 32) {
        const int id = s.ids[j];
        static_cast<int *>(p.ids.data)[offset_in(p.ids, 0, blockIdx.x, j)] = id;
        static_cast<float *>(p.weights.data)[offset_in(p.weights, 0, blockIdx.x, j)] =
            id < 0 ? 0.0F : tmm_weight_of(&p, s.scores[id], total) * s.scales[id];
    }
}

} // namespace
} // namespace tmm

tmm_status tmm_cuda_launch_route(const tmm_route_problem *problem, const tmm_device_info *info,
                                 tmm_error *err) {
    const int warps = (problem->experts + 31) / 32;
    const tmm_cuda_launch launch =
        tmm_simple_launch(problem->tokens, min(32 * warps, tmm::MOST_THREADS),
                          tmm::Scores::bytes(*problem), problem->flags, problem->stream);
    return tmm::start_kernel<tmm::route_kernel>(launch, *info, err, *problem);
}
