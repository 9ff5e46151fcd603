// A warp's running softmax over tiles of 16 past tokens, for up to 8 query heads of one key head.
//
// Tokens are the large operand of the tensor cores and heads the small one. Keys and values go from
// global memory straight to registers in 16-byte loads: a product does not care in which order its
// terms come, so a lane multiplies the dimensions that it happens to have loaded. Shared memory is
// thus left to the multiplications before and after, whose weights load meanwhile.
//
// As in mma.sync, lane = 4 * g + t. It holds scores of tokens g and g + 8, and sums of dimensions
// 64 c + 8 g to 64 c + 8 g + 7, each for heads 2 t and 2 t + 1.
#pragma once

#include <cfloat>

#include "cuda/decoder/values.cuh"

namespace tmm {

constexpr int TILE_TOKENS = 16, TILE_HEADS = 8;
constexpr float LOG2_E = 1.4426950408889634F; // Scores are kept times this, for exp2.

TMM_DEVICE uint4 load_16_or_zero(bool wanted, const void *global) {
    uint4 v = {};
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
        : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
        : "r"(int{wanted}), "l"(global)
        : "memory");
    return v;
}

TMM_DEVICE void prefetch_span(const void *global, uint32_t bytes) {
    TMM_ON_HOPPER(
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes)));
}

// Of an 8 x 8 matrix that is spread over the warp.
TMM_DEVICE uint32_t transposed(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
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
    TMM_DEVICE int64_t offset(int token) const { return int64_t{slot(token)} * head_dim; }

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
    uint4 keys[2][D / 32], values[4][D / 64];
    float sums[D / 64][4][4] = {};
    float highest[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {};

    TMM_DEVICE void load_keys(const Past<T> &past, int first) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int token = first + g + 8 * i;
            const T *row = past.keys + past.offset(token) + 8 * t;
#pragma unroll
            for (int c = 0; c < D / 32; c++) {
                const bool exists = token < past.count && 32 * c + 8 * t < past.head_dim;
                keys[i][c] = load_16_or_zero(exists, row + 32 * c);
            }
        }
    }

    TMM_DEVICE void load_values(const Past<T> &past, int first) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int token = first + 2 * t + i % 2 + 8 * (i / 2);
            const T *row = past.values + past.offset(token) + 8 * g;
#pragma unroll
            for (int c = 0; c < D / 64; c++) {
                const bool exists = token < past.count && 64 * c + 8 * g < past.head_dim;
                values[i][c] = load_16_or_zero(exists, row + 64 * c);
            }
        }
    }

    // `queries` is [TILE_HEADS, QUERY_STRIDE], in shared memory.
    TMM_DEVICE void find_scores(float (&scores)[4], const T *queries) const {
        float even[4] = {}, odd[4] = {};
#pragma unroll
        for (int c = 0; c < D / 32; c++) {
            const uint4 q =
                load_shared_16(shared_address(queries + g * QUERY_STRIDE + 32 * c + 8 * t));
            const uint4 &upper = keys[0][c], &lower = keys[1][c];
            const uint32_t a[8] = {upper.x, lower.x, upper.y, lower.y,
                                   upper.z, lower.z, upper.w, lower.w};
            const uint32_t b[4] = {q.x, q.y, q.z, q.w};
            mma<T>(even, a, b);
            mma<T>(odd, a + 4, b + 2);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) scores[i] = even[i] + odd[i];
    }

    // Takes the scores of the loaded values, of which the first `count` exist.
    TMM_DEVICE void add_values(float (&scores)[4], int count, float scale, float cap) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float score = capped(scores[i] * scale, cap) * LOG2_E;
            scores[i] = g + 8 * (i / 2) < count ? score : -INFINITY;
        }
        float fading[2];
        T shares[4];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float top = fmaxf(highest[h], fmaxf(scores[h], scores[h + 2]));
#pragma unroll
            for (int bit = 4; bit < 32; bit *= 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, bit));
            fading[h] = exp2f(highest[h] - top);
            highest[h] = top;
            shares[h] = T(exp2f(scores[h] - top));
            shares[h + 2] = T(exp2f(scores[h + 2] - top));
            total[h] = total[h] * fading[h] + (float(shares[h]) + float(shares[h + 2]));
        }
        const Pair pairs[2] = {{shares[0], shares[1]}, {shares[2], shares[3]}};
        const uint32_t b[2] = {transposed(reinterpret_cast<const uint32_t &>(pairs[0])),
                               transposed(reinterpret_cast<const uint32_t &>(pairs[1]))};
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
