// From a warp's total sums to the output, straight from the registers.
//
// Lane 4g + t holds four sums for each group of 8 tokens: tokens 2t and 2t + 1 of row g of the
// panel's first half, and the same of its second half. A branch costs as much as twenty other
// instructions here, so each option is tested once, for all the sums.
#pragma once

#include "backend/activation.h"
#include "cuda/common/tile.cuh"

namespace tmm {

template <typename T, tmm_encoding ENCODING, int GROUPS>
struct Epilogue {
    static constexpr bool SCALED = Traits<ENCODING>::HAS_FACTOR;
    static constexpr int COUNT = 4 * GROUPS;
    static constexpr bool EARLY_RESIDUAL = GROUPS == 1;  // Others have no registers to keep it in.
    static constexpr bool EARLY_ADDRESSES = GROUPS <= 4; // Likewise.

    int batch, expert;
    int token, column; // Of the lane's first sum.
    int tokens[2];     // How many there are from `token` on, in each half of the output.
    char *out[2];
    float2 factor;
    float bias[2];
    float residual[4];

    // `panel` and `first_token` are counted in the tile.
    TMM_DEVICE Epilogue(const Arguments &a, const Tile &tile, int panel, int first_token, bool used)
        : batch(tile.batch),
          expert(tile.expert),
          token(tile.first_token + first_token + threadIdx.x % 4 * 2),
          column(tile.first_row() + panel * TMM_HALF_PANEL + threadIdx.x % 32 / 4) {
        tokens[0] = used && column < min(a.half, a.n) ? tile.first_token + tile.tokens - token : 0;
        tokens[1] = column + a.half < a.n && !a.gate ? tokens[0] : 0;
        if (EARLY_ADDRESSES) locate(out, a, a.out), pin(out[0]), pin(out[1]);
        if (SCALED && (tokens[0] > 0 || Traits<ENCODING>::SECOND_GAIN > 1))
            factor = row_factors<ENCODING>(tile.packed(a), column);
        if (a.bias.dtype != TMM_DTYPE_NONE && tokens[0] > 0) {
            prefetch_line(address_in(a.bias, expert, 0, column));
            prefetch_line(address_in(a.bias, expert, 0, second_column(a)));
        }
    }

    // Only once the previous kernel has ended, since it may write these.
    TMM_DEVICE void load_terms(const Arguments &a) {
        bias[0] = bias[1] = 0.0F;
        if (a.bias.dtype != TMM_DTYPE_NONE && tokens[0] > 0) {
            const char *first = address_in(a.bias, expert, 0, column);
            const char *second = address_in(a.bias, expert, 0, second_column(a));
            if (a.bias.dtype == TMM_F32) {
                bias[0] = load<float>(first), bias[1] = load<float>(second);
            } else {
                bias[0] = load<T>(first), bias[1] = load<T>(second);
            }
        }
        if constexpr (EARLY_RESIDUAL) {
            residual[0] = residual[1] = residual[2] = residual[3] = 0.0F;
            add_residual(a, residual);
        }
    }

    TMM_DEVICE void finish(const Arguments &a, float (&sums)[COUNT]) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int half = i / 2 % 2;
            sums[i] = SCALED ? fmaf(sums[i], half ? factor.y : factor.x, bias[half])
                             : sums[i] + bias[half];
        }
        if (__builtin_expect(a.only_bias, true)) return;
        if (a.activation != TMM_ACTIVATION_NONE || a.gate || a.interleaved) activate(a, sums);
        if (a.interleaved && column % 2) tokens[0] = tokens[1] = 0;
        if constexpr (!EARLY_RESIDUAL) {
            add_residual(a, sums);
        } else if (a.residual.dtype != TMM_DTYPE_NONE) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) sums[i] = __fadd_rn(sums[i], residual[i]);
        }
    }

    TMM_DEVICE void write(const Arguments &a, const float (&sums)[COUNT]) {
        if (!EARLY_ADDRESSES) locate(out, a, a.out);
        if (__builtin_expect(a.only_bias || a.out.dtype != TMM_F32, true)) {
            store<T>(a, sums);
        } else {
            store<float>(a, sums);
        }
    }

   private:
    TMM_DEVICE int second_column(const Arguments &a) const { return min(column + a.half, a.n - 1); }

    static TMM_DEVICE char *address_in(const tmm_operand &operand, int batch, int row, int column) {
        const int64_t offset = batch * operand.batch_stride + row * operand.row_stride +
                               column * operand.column_stride;
        return static_cast<char *>(operand.data) + (offset << (operand.dtype == TMM_F32 ? 2 : 1));
    }

    template <typename Element>
    static TMM_DEVICE float load(const void *address) {
        return static_cast<float>(*static_cast<const Element *>(address));
    }

    // The addresses of the lane's first element in each half of an operand shaped as out.
    TMM_DEVICE void locate(char *(&at)[2], const Arguments &a, const tmm_operand &operand) const {
        at[0] = address_in(operand, batch, token, column >> a.interleaved);
        at[1] = at[0] + ((a.half >> a.interleaved) * operand.column_stride
                         << (operand.dtype == TMM_F32 ? 2 : 1));
    }

    // Calls visit(index of the sum, its element, whether that exists).
    template <typename Element, typename Visit>
    TMM_DEVICE void for_elements(char *const (&first)[2], int64_t row_stride, Visit visit) const {
        Element *at[2] = {reinterpret_cast<Element *>(first[0]),
                          reinterpret_cast<Element *>(first[1])};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int half = i / 2 % 2;
            visit(i, at[half], i / 4 * TMM_GROUP + i % 2 < tokens[half]);
            at[half] += i % 2 ? (TMM_GROUP - 1) * row_stride : row_stride;
            pin(at[half]);
        }
    }

    template <typename Element>
    TMM_DEVICE void store(const Arguments &a, const float (&sums)[COUNT]) const {
        for_elements<Element>(out, a.out.row_stride, [&](int i, Element *element, bool exists) {
            store_if(exists, element, static_cast<Element>(sums[i]));
        });
    }

    TMM_DEVICE void add_residual(const Arguments &a, float (&sums)[COUNT]) const {
        if (a.residual.dtype == TMM_DTYPE_NONE) return;
        char *first[2];
        locate(first, a, a.residual);
        const auto add = [&](int i, const auto *element, bool exists) {
            sums[i] = __fadd_rn(sums[i], static_cast<float>(load_or_zero(exists, element)));
        };
        if (a.residual.dtype == TMM_F32) {
            for_elements<float>(first, a.residual.row_stride, add);
        } else {
            for_elements<T>(first, a.residual.row_stride, add);
        }
    }

    template <tmm_activation ACTIVATION>
    static TMM_DEVICE void activate_group(float (&v)[4], bool gate) {
        v[0] = tmm_activate(ACTIVATION, v[0]), v[1] = tmm_activate(ACTIVATION, v[1]);
        if (!gate) v[2] = tmm_activate(ACTIVATION, v[2]), v[3] = tmm_activate(ACTIVATION, v[3]);
    }

    // For the rarer gates, whose code is long. With an interleaved one, the next row is 4 lanes on.
    static TMM_DEVICE void gate_one_by_one(const Arguments &a, float (&v)[4]) {
#pragma unroll 1
        for (int i = 0; i < 4; i++) {
            const float below = __shfl_down_sync(~0U, v[0], 4);
            const float result = i < 2 || a.interleaved
                                     ? tmm_activate_gated(a.activation, a.activation_constants,
                                                          v[0], a.interleaved ? below : v[2])
                                     : 0.0F;
            v[0] = v[1], v[1] = v[2], v[2] = v[3], v[3] = result;
        }
    }

    // The groups take turns in the first four registers, so that the long code is there only once.
    static TMM_DEVICE void activate(const Arguments &a, float (&sums)[COUNT]) {
#pragma unroll 1
        for (int j = 0; j < GROUPS; j++) {
            float v[4] = {sums[0], sums[1], sums[2], sums[3]};
            const bool is_rare = a.interleaved || a.activation > TMM_RELU2;
            if (is_rare) {
                gate_one_by_one(a, v);
            } else if (a.activation == TMM_SILU) {
                activate_group<TMM_SILU>(v, a.gate);
            } else if (a.activation == TMM_GELU_TANH) {
                activate_group<TMM_GELU_TANH>(v, a.gate);
            } else if (a.activation == TMM_GELU) {
                activate_group<TMM_GELU>(v, a.gate);
            } else if (a.activation == TMM_RELU) {
                activate_group<TMM_RELU>(v, a.gate);
            } else if (a.activation == TMM_RELU2) {
                activate_group<TMM_RELU2>(v, a.gate);
            }
            if (a.gate && !is_rare) v[0] = __fmul_rn(v[0], v[2]), v[1] = __fmul_rn(v[1], v[3]);
#pragma unroll
            for (int i = 0; i < COUNT; i++) sums[i] = i + 4 < COUNT ? sums[i + 4] : v[i % 4];
        }
    }
};

} // namespace tmm
