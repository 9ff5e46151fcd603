// One head's softmax over some of its tokens, and merging those. Warps leave theirs in shared
// memory and blocks in the workspace. They are merged in a fixed order, so the bits repeat.
#pragma once

#include "cuda/decoder/tiles.cuh"

namespace tmm {

// The sums and their total are relative to the highest score.
template <int D>
struct alignas(16) Partial {
    float sums[D];
    float highest, total;
};

template <typename T, int D>
TMM_DEVICE void store_partials(Partial<D> *partials, int heads, const TileSoftmax<T, D> &softmax) {
    float total = softmax.total + __shfl_xor_sync(~0U, softmax.total, 1);
    total += __shfl_xor_sync(~0U, total, 2);
    if (softmax.t == 0 && softmax.g < heads) {
        partials[softmax.g].highest = softmax.highest, partials[softmax.g].total = total;
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
        if (2 * softmax.t + h >= heads) continue;
        Partial<D> &partial = partials[2 * softmax.t + h];
#pragma unroll
        for (int c = 0; c < D / 64; c++) {
            const auto &s = softmax.sums[c];
            float4 *target = reinterpret_cast<float4 *>(partial.sums + 64 * c + 8 * softmax.g);
            target[0] = {s[0][h], s[0][h + 2], s[1][h], s[1][h + 2]};
            target[1] = {s[2][h], s[2][h + 2], s[3][h], s[3][h + 2]};
        }
    }
}

// Four dimensions of one head.
struct Merged {
    float4 sums = {};
    float highest = -FLT_MAX, total = 0;

    // Adds from FEWEST to MOST partials, `stride` apart, loading all before it uses any.
    template <int MOST, int FEWEST, int D>
    TMM_DEVICE void add(const Partial<D> *partials, int count, int stride, int dimension) {
        float4 parts[MOST];
        float2 scores[MOST];
        float top = highest;
#pragma unroll
        for (int i = 0; i < MOST; i++) {
            const Partial<D> &partial = partials[(i < FEWEST ? i : min(i, count - 1)) * stride];
            parts[i] = *reinterpret_cast<const float4 *>(partial.sums + dimension);
            scores[i] = *reinterpret_cast<const float2 *>(&partial.highest);
        }
#pragma unroll
        for (int i = 0; i < MOST; i++) top = fmaxf(top, scores[i].x);
        const float fading = power_of_two(highest - top);
        highest = top;
        total *= fading;
        sums = {sums.x * fading, sums.y * fading, sums.z * fading, sums.w * fading};
#pragma unroll
        for (int i = 0; i < MOST; i++) {
            const float share = i < FEWEST || i < count ? power_of_two(scores[i].x - top) : 0;
            total += share * scores[i].y;
            sums.x += share * parts[i].x, sums.y += share * parts[i].y;
            sums.z += share * parts[i].z, sums.w += share * parts[i].w;
        }
    }

    template <int D>
    TMM_DEVICE void store(Partial<D> &partial, int dimension) const {
        *reinterpret_cast<float4 *>(partial.sums + dimension) = sums;
        if (dimension == 0) partial.highest = highest, partial.total = total;
    }

    template <typename T>
    TMM_DEVICE void finish(T *out) const {
        const float factor = __fdividef(1, total);
        out[0] = T(sums.x * factor), out[1] = T(sums.y * factor);
        out[2] = T(sums.z * factor), out[3] = T(sums.w * factor);
    }
};

} // namespace tmm
