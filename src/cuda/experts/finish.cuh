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

TMM_DEVICE float activate_logistic(const Logistic &f, float2 v) {
    const float gate = tmm_at_most(v.x, f.limit), up = tmm_within(v.y, f.limit) + f.up_offset;
    const float slope = f.cubic == 0.0F ? f.linear : fmaf(f.cubic * gate, gate, f.linear);
    return __fdividef(gate, 1.0F + __expf(-gate * slope)) * up;
}

// Where down's sums go: two for each pair and half row, in shared or in global memory.
struct SlotTarget {
    float2 *first;
    uint32_t pitch;

    template <int PANELS>
    static TMM_DEVICE SlotTarget of(const StreamArguments &a, char *shared) {
        if (!a.plan.adds_slots)
            return {reinterpret_cast<float2 *>(a.sums.data), a.sums.row_floats / 2U};
        const uint32_t run_rows = PANELS * TMM_HALF_PANEL << a.plan.crews[0].team_shift;
        return {reinterpret_cast<float2 *>(shared + a.plan.slots) - blockIdx.x * run_rows,
                run_rows};
    }
};

// A lane has four sums for each panel and 8 tokens (formats/multiply.cuh). A short k makes this a
// large part of a warp's time, and a branch costs as much as ten other instructions: so each option
// is tested once, for all the sums.
template <typename T, int PANELS>
struct Finisher {
    const StreamArguments &a;
    const Crew &crew;
    const Groups &found;
    const SlotTarget &slots;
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
#pragma unroll 1
        for (int first = 0; first < 2 * COUNT; first += TMM_STREAM_TOKEN_GROUP) {
            if (crew.slices > 1) add_slices(sums);
            if (crew.slice == 0) write(sums, factors, first + lane_index() % 4 * 2);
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

    // For each panel and each of the lane's two tokens: a row and its partner.
    using Values = float2[PANELS][2];

    template <typename Visit>
    static TMM_DEVICE void for_values(Visit visit) {
#pragma unroll
        for (int i = 0; i < 2 * PANELS; i++) visit(i / 2, i % 2);
    }

    template <int COUNT>
    TMM_DEVICE void write(const float (&sums)[PANELS][COUNT], const float2 (&factors)[PANELS],
                          int first_token) const {
        // Members that do not exist are read too, which is harmless: more shared memory follows.
        const Member *own = found.members + group.first() + first_token;
        const Member members[2] = {own[0], own[1]};
        const int tokens = group.tokens() - first_token;
        Values v;
        for_values([&](int p, int i) {
            const float weight = a.is_down ? 1.0F : members[i].weight;
            v[p][i] = {__fmul_rn(sums[p][i] * factors[p].x, weight),
                       __fmul_rn(sums[p][i + 2] * factors[p].y, weight)};
        });
        if (a.bias.dtype) add_bias(v);
        if (!a.is_down) return write_hidden(v, members, tokens);
        for_values([&](int p, int i) {
            const float2 sum = {v[p][i].x * members[i].weight, v[p][i].y * members[i].weight};
            float2 *target =
                slots.first + (members[i].pair * slots.pitch + half_row(first_panel + p));
            store_sums(i < tokens && first_panel + p < a.panels, a.plan.adds_slots, target, sum);
        });
    }

    TMM_DEVICE void add_bias(Values &v) const {
        const auto add = [&](const auto *bias) {
            float terms[PANELS][2];
            for_values(
                [&](int p, int half) { terms[p][half] = __ldcg(bias + bias_offset(p, half)); });
            for_values([&](int p, int i) { v[p][i].x += terms[p][0], v[p][i].y += terms[p][1]; });
        };
        if (a.bias.dtype == TMM_F32) {
            add(static_cast<const float *>(a.bias.data));
        } else {
            add(static_cast<const T *>(a.bias.data));
        }
    }

    TMM_DEVICE void write_hidden(Values &v, const Member (&members)[2], int tokens) const {
        int columns[PANELS];
#pragma unroll
        for (int p = 0; p < PANELS; p++) {
            const int row = half_row(first_panel + p);
            columns[p] = row < a.half ? row : a.n;
        }
        if (a.gate == TMM_GATE_INTERLEAVED) pair_up(v, columns);
        const auto store = [&](int p, int i, int column, float value) {
            T *row = reinterpret_cast<T *>(a.hidden.data + members[i].pair * a.hidden.row_bytes);
            store_if(i < tokens && column < a.hidden_width, row + column, static_cast<T>(value));
        };
        if (a.logistic.linear != 0.0F) {
            for_values([&](int p, int i) {
                store(p, i, columns[p], activate_logistic(a.logistic, v[p][i]));
            });
            return;
        }
        for_values([&](int p, int i) {
            if (i >= tokens) return;
            store(p, i, columns[p],
                  activate_hidden(a.activation, a.activation_constants, a.gate, v[p][i]));
            if (a.gate) return;
            store(p, i, columns[p] + a.half,
                  activate_hidden(a.activation, {}, false, {v[p][i].y, 0.0F}));
        });
    }

    // An interleaved gate and its partner are in neighbouring rows. Of two such lanes, the even one
    // takes the panel's first half and the odd one its second.
    TMM_DEVICE void pair_up(Values &v, int (&columns)[PANELS]) const {
        const bool odd = lane_index() & 4;
        for_values([&](int p, int i) {
            const float given = __shfl_xor_sync(~0U, odd ? v[p][i].x : v[p][i].y, 4);
            v[p][i] = odd ? float2{given, v[p][i].y} : float2{v[p][i].x, given};
        });
#pragma unroll
        for (int &column : columns) column = (column + odd * a.half) >> 1;
    }
};

// For a block that has one run of every group. The slots of absent pairs stay zero. The
// residual follows the slots.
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

    // While the first x is on its way. The same thread will add it.
    TMM_DEVICE void load_residual() const {
        for_outputs([&](int token, int /*within*/, int row, float2 &rest) {
            rest = a.output.residual_of(token, row, row + a.half);
        });
    }

    TMM_DEVICE void add_up() const {
        const int top_k = a.choices.top_k;
        for_outputs([&](int token, int within, int row, float2 rest) {
            const auto sums_of = [&](int slot, bool wanted) {
                return wanted ? sums[((token * top_k + slot) << shift) + within] : float2{};
            };
            a.output.finish(token, top_k, row, row + a.half, rest, sums_of,
                            [](int) { return 1.0F; });
        });
    }

   private:
    template <typename Visit>
    TMM_DEVICE void for_outputs(Visit visit) const {
        share_in_block(a.choices.tokens << shift, [&](int i) {
            const int token = i >> shift, within = i - (token << shift);
            const int row = (blockIdx.x << shift) + within;
            if (row < a.half) visit(token, within, row, sums[(a.choices.pairs() << shift) + i]);
        });
    }
};

} // namespace tmm
