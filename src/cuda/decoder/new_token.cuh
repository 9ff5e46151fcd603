// A warp's work on the new token, for one query head: norms, rotation, and its own score and value.
// Each warp prepares the shared key too, which is quicker than waiting for another warp's.
#pragma once

#include "cuda/decoder/partials.cuh"

namespace tmm {

template <typename T, int D>
struct NewToken {
    static constexpr int PAIRS = D / 64; // For each lane.

    const tmm_attend_problem &p;
    float cos[PAIRS], sin[PAIRS], q_weights[PAIRS][2], k_weights[PAIRS][2], sink;

    TMM_DEVICE int pair_index(int i) const { return threadIdx.x % 32 + 32 * i; }
    TMM_DEVICE bool exists(int i) const { return 2 * pair_index(i) < p.shape.head_dim; }
    TMM_DEVICE int place(int i, int side) const {
        const tmm_pair pair = tmm_pair_of(&p, pair_index(i));
        return side ? pair.second : pair.first;
    }

    // Does all that does not depend on q, k and v.
    TMM_DEVICE NewToken(const tmm_attend_problem &problem, int head, float position) : p(problem) {
        sink = p.sinks.dtype ? load_parameter<T>(true, p.sinks, head) * LOG2_E : -INFINITY;
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
#pragma unroll
            for (int side = 0; side < 2; side++) {
                q_weights[i][side] = load_parameter<T>(exists(i), p.q_norm.weight, place(i, side));
                k_weights[i][side] = load_parameter<T>(exists(i), p.k_norm.weight, place(i, side));
            }
            const bool turns = pair_index(i) < p.rotated_pairs;
            const float angle = position * load_or_zero(turns, p.frequencies + pair_index(i));
            // Reduced in double precision: sincosf would use local memory for a large angle.
            const double circles = angle * 0.15915494309189535;
            sincospif(static_cast<float>(2 * (circles - rint(circles))), &sin[i], &cos[i]);
            if (turns) cos[i] *= p.rotary_scale, sin[i] *= p.rotary_scale;
        }
    }

    TMM_DEVICE void load(T (&values)[PAIRS][2], const tmm_operand &source, int row,
                         int head) const {
        const T *start = row_of<T>(source, row) + head * p.shape.head_dim;
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            values[i / 2][i % 2] = load_or_zero(exists(i / 2), start + place(i / 2, i % 2));
        }
    }

    TMM_DEVICE void store(T *target, const T (&values)[PAIRS][2]) const {
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            store_if(exists(i / 2), target + place(i / 2, i % 2), values[i / 2][i % 2]);
        }
    }

    TMM_DEVICE float dot(const T (&a)[PAIRS][2], const T (&b)[PAIRS][2]) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) sum += float(a[i / 2][i % 2]) * float(b[i / 2][i % 2]);
        return sum_over_lanes(sum);
    }

    TMM_DEVICE void norm_and_rotate(T (&values)[PAIRS][2], const tmm_norm &norm,
                                    const float (&weights)[PAIRS][2]) const {
        const bool norms = norm.weight.dtype;
        const float factor = norms ? rsqrtf(dot(values, values) / p.shape.head_dim + norm.eps) : 1;
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            float first = float(values[i][0]), second = float(values[i][1]);
            if (norms && exists(i)) {
                first *= factor * (weights[i][0] + norm.offset);
                second *= factor * (weights[i][1] + norm.offset);
            }
            values[i][0] = T(first * cos[i] - second * sin[i]);
            values[i][1] = T(second * cos[i] + first * sin[i]);
        }
    }

    // Leaves the query in `query`, and the softmax over the new token and the sink in `own`. The
    // cache is written only where key_slot is set.
    TMM_DEVICE void prepare(T *query, Partial<D> &own, int row, int head, int key_head, T *key_slot,
                            T *value_slot) const {
        T q[PAIRS][2], k[PAIRS][2], v[PAIRS][2];
        load(q, p.q, row, head);
        load(k, p.k, row, key_head);
        load(v, p.v, row, key_head);
        norm_and_rotate(q, p.q_norm, q_weights);
        norm_and_rotate(k, p.k_norm, k_weights);
        const float score = capped(dot(q, k) * p.scale, p.cap) * LOG2_E;
        const float highest = fmaxf(fmaxf(score, sink), -FLT_MAX), share = exp2f(score - highest);
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            query[place(i / 2, i % 2)] = q[i / 2][i % 2];
            own.sums[place(i / 2, i % 2)] = share * float(v[i / 2][i % 2]);
        }
        if (threadIdx.x % 32 == 0) own.highest = highest, own.total = share + exp2f(sink - highest);
        if (key_slot) store(key_slot, k), store(value_slot, v);
    }
};

} // namespace tmm
