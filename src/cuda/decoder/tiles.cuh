// A warp's running softmax over tiles of 16 past tokens, for up to 8 query heads of one key head.
//
// Keys and values go from global memory straight to the tensor cores' registers in 16-byte loads: a
// product does not care in which order its terms come, so a lane multiplies the dimensions that it
// happens to have loaded. Shared memory is thus left to the multiplications before and after, whose
// weights load meanwhile.
//
// As in mma.sync, lane = 4 g + t. It holds head g's scores of tokens 2 t, 2 t + 1, 2 t + 8 and
// 2 t + 9, and the sums of heads 2 t and 2 t + 1 for dimensions 64 c + 8 g to 64 c + 8 g + 7.
#pragma once

#include <cfloat>

#include "cuda/decoder/values.cuh"

namespace tmm {

constexpr int TILE_TOKENS = 16, TILE_HEADS = 8;
constexpr float LOG2_E = 1.4426950408889634F; // Scores and their cap are kept times this.

// exp2f spends three more instructions on results that are too small to matter here.
TMM_DEVICE float power_of_two(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}

TMM_DEVICE void load_16_if(bool wanted, uint4 &v, const void *global) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
        : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
        : "r"(int{wanted}), "l"(global)
        : "memory");
}

TMM_DEVICE void prefetch_span(const void *global, uint32_t bytes) {
    TMM_ON_HOPPER(
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes)));
}

// Volatile, or ptxas keeps the values in registers across a loop that has none to spare.
TMM_DEVICE uint4 load_shared_again(const void *shared) {
    uint4 v;
    asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(shared))
                 : "memory");
    return v;
}

// The past tokens of one block: `count` of them, from `first_slot` on around one head's ring.
template <typename T>
struct Past {
    T *keys, *values;
    int first_slot, count, capacity, head_dim;

    TMM_DEVICE int slot(int token) const {
        const int room = capacity - first_slot;
        return token < room ? first_slot + token : token - room;
    }
    // A token past the end is the last one again, whose share is then made zero.
    TMM_DEVICE int64_t offset(int token) const {
        return int64_t{slot(min(token, count - 1))} * head_dim;
    }

    // Into L2. A tile that wraps around the ring is fetched only up to there.
    TMM_DEVICE void prefetch_tile(int first) const {
        if (first >= count || threadIdx.x % 32) return;
        const int tokens = min(min(TILE_TOKENS, count - first), capacity - slot(first));
        prefetch_span(keys + offset(first), tokens * head_dim * sizeof(T));
        prefetch_span(values + offset(first), tokens * head_dim * sizeof(T));
    }
};

// D is head_dim, rounded up; the rest is zeros.
template <typename T, int D>
struct TileSoftmax {
    using Pair = std::conditional_t<is_bf16<T>, __nv_bfloat162, __half2>;
    static constexpr int QUERY_STRIDE = D + 32; // Puts neighbouring heads in different banks.

    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    uint4 keys[2][D / 32] = {}, values[4][D / 64] = {};
    float sums[D / 64][4][4] = {};
    float highest = -FLT_MAX, total = 0; // The total is of this lane's tokens.

    TMM_DEVICE void load_keys(const Past<T> &past, int first) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const T *row = past.keys + 8 * t + past.offset(first + g + 8 * i);
#pragma unroll
            for (int c = 0; c < D / 32; c++) {
                load_16_if(32 * c + 8 * t < past.head_dim, keys[i][c], row + 32 * c);
            }
        }
    }

    TMM_DEVICE void load_values(const Past<T> &past, int first) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const T *row = past.values + 8 * g + past.offset(first + 2 * t + i % 2 + 8 * (i / 2));
#pragma unroll
            for (int c = 0; c < D / 64; c++) {
                load_16_if(64 * c + 8 * g < past.head_dim, values[i][c], row + 64 * c);
            }
        }
    }

    // `queries` is [TILE_HEADS, QUERY_STRIDE], in shared memory. The upper 8 rows of an mma get the
    // first half of a lane's dimensions and the lower 8 the second, so keys are used as they lie.
    TMM_DEVICE void find_scores(float (&scores)[4], const T *queries) const {
        float upper[2][4] = {}, lower[2][4] = {};
#pragma unroll
        for (int c = 0; c < D / 32; c++) {
            const uint4 q = load_shared_again(queries + g * QUERY_STRIDE + 32 * c + 8 * t);
            const uint32_t a[4] = {q.x, q.z, q.y, q.w};
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t b[4] = {keys[i][c].x, keys[i][c].y, keys[i][c].z, keys[i][c].w};
                mma<T>(upper[i], a, b);
                mma<T>(lower[i], a, b + 2);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) scores[i] = upper[i / 2][i % 2] + lower[i / 2][2 + i % 2];
    }

    // Takes the scores of the loaded values, of which the first `count` exist.
    TMM_DEVICE void add_values(float (&scores)[4], int count, float scale, float cap) {
#pragma unroll
        for (float &score : scores) score *= scale;
        apply_cap(scores, cap);
        float top = highest;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (2 * t + i % 2 + 8 * (i / 2) >= count) scores[i] = -INFINITY;
            top = fmaxf(top, scores[i]);
        }
        top = fmaxf(top, __shfl_xor_sync(~0U, top, 1));
        top = fmaxf(top, __shfl_xor_sync(~0U, top, 2));
        const float own_fading = power_of_two(highest - top);
        const float fading[2] = {__shfl_sync(~0U, own_fading, 8 * t),
                                 __shfl_sync(~0U, own_fading, 8 * t + 4)};
        highest = top;
        total *= own_fading;
        uint32_t b[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            b[i] = round_pair<T>(power_of_two(scores[2 * i] - top),
                                 power_of_two(scores[2 * i + 1] - top));
            const Pair &shares = reinterpret_cast<const Pair &>(b[i]);
            total += float(shares.x) + float(shares.y);
        }
#pragma unroll
        for (int c = 0; c < D / 64; c++) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const auto word = [&](int i) { return (&values[i][c].x)[j]; };
                constexpr uint32_t LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
                const uint32_t a[4] = {permute_bytes(word(0), word(1), LOW_HALVES),
                                       permute_bytes(word(0), word(1), HIGH_HALVES),
                                       permute_bytes(word(2), word(3), LOW_HALVES),
                                       permute_bytes(word(2), word(3), HIGH_HALVES)};
#pragma unroll
                for (int i = 0; i < 4; i++) sums[c][j][i] *= fading[i % 2];
                mma<T>(sums[c][j], a, b);
            }
        }
    }
};

} // namespace tmm
