// A token's slots: where its choices come from, and how their sums are added up.
#pragma once

#include "cuda/experts/operands.cuh"

namespace tmm {

struct Choices {
    tmm_operand ids, weights;
    int tokens, top_k, experts;

    static Choices of(const tmm_experts_problem &p) {
        return {p.ids, p.weights, static_cast<int>(p.tokens), static_cast<int>(p.top_k),
                static_cast<int>(p.experts)};
    }

    TMM_DEVICE int pairs() const { return tokens * top_k; }

    TMM_DEVICE int expert(int token, int slot) const {
        return load_expert(ids, token, slot, experts);
    }

    TMM_DEVICE float weight(int token, int slot) const {
        return load_number(weights, offset_in(weights, 0, token, slot));
    }
};

struct Output {
    tmm_operand residual, out;
    int width;

    static Output of(const tmm_experts_problem &p) {
        return {p.residual, p.out, static_cast<int>(p.down.n)};
    }

    // Finishes two columns, of which either may be past the end. Every way of adding slots comes
    // here, so all give the same bits.
    template <typename Slot>
    TMM_DEVICE void finish(int token, int top_k, int first, int second, Slot sums_of_slot) const {
        float2 total = {}, rest = {};
        if (residual.dtype && first < width)
            rest.x = load_number(residual, offset_in(residual, 0, token, first));
        if (residual.dtype && second < width)
            rest.y = load_number(residual, offset_in(residual, 0, token, second));
        constexpr int IN_FLIGHT = 8;
#pragma unroll 1
        for (int slot = 0; slot < top_k; slot += IN_FLIGHT) {
            float2 sums[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                sums[i] = slot + i < top_k ? sums_of_slot(slot + i) : float2{};
#pragma unroll
            for (const float2 &sum : sums)
                total = {__fadd_rn(total.x, sum.x), __fadd_rn(total.y, sum.y)};
        }
        if (first < width) store_number(out, offset_in(out, 0, token, first), total.x + rest.x);
        if (second < width) store_number(out, offset_in(out, 0, token, second), total.y + rest.y);
    }
};

} // namespace tmm
