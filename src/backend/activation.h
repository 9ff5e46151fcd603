/* The activations, in fp32, for C and for device code. Each passes NaN through. */
#ifndef TMM_BACKEND_ACTIVATION_H
#define TMM_BACKEND_ACTIVATION_H

#include <math.h>

#include "format/portable.h"
#include "thinmm/gemm.h"

/* erfc and the logistic form keep their relative accuracy for negative v; 1 + erf and 1 + tanh
 * would cancel there. */
TMM_PORTABLE float tmm_activate(tmm_activation activation, float v) {
    switch (activation) {
        case TMM_RELU:
            return v < 0.0F ? 0.0F : v;
        case TMM_GELU:
            return 0.5F * v * erfcf(-0.70710678F * v);
        case TMM_GELU_TANH:
            return v / (1.0F + expf(-1.59576912F * v * fmaf(0.044715F * v, v, 1.0F)));
        case TMM_SILU:
            return v / (1.0F + expf(-v));
        case TMM_RELU2:
            return v < 0.0F ? 0.0F : v * v;
        default:
            return v;
    }
}

TMM_PORTABLE float tmm_at_most(float v, float limit) { return v > limit ? limit : v; }

TMM_PORTABLE float tmm_within(float v, float limit) {
    return v < -limit ? -limit : tmm_at_most(v, limit);
}

/* The result for a gate's value and its partner's. `constants` has the defaults filled in. */
TMM_PORTABLE float tmm_activate_gated(tmm_activation activation, const float constants[2],
                                      float gate, float up) {
    const float first = constants[0];
    const float second = constants[1];
    switch (activation) {
        case TMM_SWIGLU_OAI:
            gate = tmm_at_most(gate, first);
            return gate / (1.0F + expf(-second * gate)) * (tmm_within(up, first) + 1.0F);
        case TMM_SWIGLU_CLAMP:
            return tmm_activate(TMM_SILU, tmm_at_most(gate, first)) * tmm_within(up, first);
        case TMM_SITU:
            return first * tanhf(gate / first) / (1.0F + expf(-gate)) *
                   (second * tanhf(up / second));
        default:
            return tmm_activate(activation, gate) * up;
    }
}

#endif
