// From a warp's sums at the end of an item to hidden values, or to the sums of a token's slot.
#pragma once

#include "backend/activation.h"
#include "cuda/experts/crew.cuh"

namespace tmm {

// Not inlined, so that the long code is there only once.
inline __device__ __noinline__ float activate_hidden(tmm_activation activation, float2 constants,
                                                     bool gated, float2 v) {
    const float both[] = {constants.x, constants.y};
    return gated ? tmm_activate_gated(activation, both, v.x, v.y) : tmm_activate(activation, v.x);
}

// A lane has four sums for each panel and 8 tokens (formats/multiply.cuh).
template <typename T, int PANELS>
struct Finisher {
    const StreamArguments &a;
    const Crew &crew;
    const Groups &found;
    char *shared;
    Group group;
    int first_panel;

    TMM_DEVICE void prefetch_bias() const {
        if (!a.bias.dtype) return;
        const int size = a.bias.dtype == TMM_F32 ? 4 : 2;
        const int64_t offset = bias_offset(lane_index() / 2 % PANELS, lane_index() % 2);
        prefetch_line(static_cast<const char *>(a.bias.data) + size * offset);
    }

    // Uses up `sums`. Each 8 tokens take their turn in the first registers, so the code is there
    // once.
    template <int COUNT>
    TMM_DEVICE void finish(float (&sums)[PANELS][COUNT], const float2 (&factors)[PANELS]) const {
        float2 bias[PANELS] = {};
        if (a.bias.dtype && crew.slice == 0) {
#pragma unroll
            for (int p = 0; p < PANELS; p++)
                bias[p] = {load_number(a.bias, bias_offset(p, 0)),
                           load_number(a.bias, bias_offset(p, 1))};
        }
#pragma unroll 1
        for (int first = 0; first < 2 * COUNT; first += TMM_STREAM_TOKEN_GROUP) {
            if (crew.slices > 1) add_slices(sums);
            if (crew.slice == 0) write(sums, factors, bias, first + lane_index() % 4 * 2);
            if (first + TMM_STREAM_TOKEN_GROUP >= group.tokens()) return;
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
#pragma unroll
                for (int i = 4; i < COUNT; i++) sums[p][i - 4] = sums[p][i];
            }
        }
    }

   private:
    TMM_DEVICE int64_t bias_offset(int p, int half) const {
        const int column = half_row(first_panel + p) + half * a.half;
        return offset_in(a.bias, group.expert(), 0, min(column, a.n - 1));
    }

    template <int COUNT>
    TMM_DEVICE void add_slices(float (&sums)[PANELS][COUNT]) const {
        float4 *part = reinterpret_cast<float4 *>(shared + a.plan.exchange) +
                       crew.warp * PANELS * 32 + lane_index();
        crew.meet_crew(); // The sums before these have been read.
#pragma unroll
        for (int p = 0; p < PANELS; p++)
            part[32 * p] = {sums[p][0], sums[p][1], sums[p][2], sums[p][3]};
        crew.meet_crew();
        if (crew.slice > 0) return;
#pragma unroll 4
        for (int slice = 1; slice < crew.slices; slice++) {
            part += PANELS * crew.team_threads;
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
                const float4 v = part[32 * p];
                sums[p][0] += v.x, sums[p][1] += v.y, sums[p][2] += v.z, sums[p][3] += v.w;
            }
        }
    }

    template <int COUNT>
    TMM_DEVICE void write(const float (&sums)[PANELS][COUNT], const float2 (&factors)[PANELS],
                          const float2 (&bias)[PANELS], int first_token) const {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (i > 0 && group.tokens() == 1) return;
            const bool exists = first_token + i < group.tokens();
            const Member member = found.members[group.first() + (exists ? first_token + i : 0)];
            const float on_input = a.is_down ? 1.0F : member.weight;
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
                const float2 v = {
                    fmaf(__fmul_rn(sums[p][i], on_input), factors[p].x, bias[p].x),
                    fmaf(__fmul_rn(sums[p][i + 2], on_input), factors[p].y, bias[p].y)};
                if (a.is_down) {
                    write_slot(v, member, first_panel + p, exists);
                } else {
                    write_hidden(v, member, half_row(first_panel + p), exists);
                }
            }
        }
    }

    TMM_DEVICE void write_slot(float2 v, Member member, int panel, bool exists) const {
        if (!exists || panel >= a.panels) return;
        v = {__fmul_rn(v.x, member.weight), __fmul_rn(v.y, member.weight)};
        if (a.plan.adds_slots) {
            const int run_rows = PANELS * TMM_HALF_PANEL << crew.shape.team_shift;
            reinterpret_cast<float2 *>(
                shared +
                a.plan.slots)[member.pair * run_rows + (half_row(panel) & (run_rows - 1))] = v;
        } else {
            reinterpret_cast<float2 *>(
                a.sums.data)[uint32_t{member.pair} * (a.sums.row_floats / 2) + half_row(panel)] = v;
        }
    }

    TMM_DEVICE void write_hidden(float2 v, Member member, int row, bool exists) const {
        T *hidden = reinterpret_cast<T *>(a.hidden.data + member.pair * a.hidden.row_bytes);
        exists &= row < a.half;
        if (a.gate == TMM_GATE_INTERLEAVED) {
            // A gate and its partner are in neighbouring rows. Of two such lanes, the even one
            // takes the panel's first half and the odd one its second.
            const bool odd = row % 2;
            const float given = __shfl_xor_sync(~0U, odd ? v.x : v.y, 4);
            v = odd ? float2{given, v.y} : float2{v.x, given};
            row += odd * a.half;
            exists &= row < a.n;
            row /= 2;
        }
        if (!exists || row >= a.n) return;
        if (a.gate && a.activation == TMM_SILU) {
            hidden[row] = static_cast<T>(tmm_activate(TMM_SILU, v.x) * v.y);
            return;
        }
        hidden[row] =
            static_cast<T>(activate_hidden(a.activation, a.activation_constants, a.gate, v));
        if (!a.gate && row + a.half < a.n)
            hidden[row + a.half] =
                static_cast<T>(activate_hidden(a.activation, {}, false, {v.y, 0.0F}));
    }
};

// For a block that has one run of every group. The slots of absent pairs stay zero.
template <int PANELS>
struct BlockSlots {
    const StreamArguments &a;
    float2 *sums;
    int shift; // A run has 1 << shift half rows.

    TMM_DEVICE BlockSlots(const StreamArguments &arguments, char *shared)
        : a(arguments),
          sums(reinterpret_cast<float2 *>(shared + a.plan.slots)),
          shift(a.plan.crews[0].team_shift + (PANELS == 1 ? 3 : 4)) {}

    TMM_DEVICE void clear() const {
        for (int i = threadIdx.x; i < a.choices.pairs() << shift; i += blockDim.x) sums[i] = {};
    }

    TMM_DEVICE void add_up() const {
        const int top_k = a.choices.top_k;
#pragma unroll 1
        for (int i = threadIdx.x; i < a.choices.tokens << shift; i += blockDim.x) {
            const int token = i >> shift, within = i - (token << shift);
            const int row = (blockIdx.x << shift) + within;
            if (row >= a.half) continue;
            a.output.finish(token, top_k, row, row + a.half, [&](int slot) {
                return sums[((token * top_k + slot) << shift) + within];
            });
        }
    }
};

} // namespace tmm
