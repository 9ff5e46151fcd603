#include "backend/activation_options.h"

#include <math.h>

#include "error/fail.h"
#include "tensor/layout.h"

const char *const tmm_activation_names[TMM_ACTIVATION_COUNT] = {
    [TMM_RELU] = "relu",
    [TMM_GELU] = "gelu",
    [TMM_GELU_TANH] = "gelu_tanh",
    [TMM_SILU] = "silu",
    [TMM_RELU2] = "relu2",
    [TMM_SWIGLU_OAI] = "swiglu_oai",
    [TMM_SWIGLU_CLAMP] = "swiglu_clamp",
    [TMM_SITU] = "situ",
};

const char *const tmm_gate_names[TMM_GATE_COUNT] = {
    [TMM_GATE_HALVES] = "halves",
    [TMM_GATE_INTERLEAVED] = "interleaved",
};

const float tmm_usual_constants[TMM_ACTIVATION_COUNT][TMM_MAX_CONSTANTS] = {
    [TMM_SWIGLU_OAI] = {7.0F, 1.702F},
    [TMM_SWIGLU_CLAMP] = {10.0F},
    [TMM_SITU] = {4.0F, 25.0F},
};

static tmm_status fill_constants(tmm_activation activation, float constants[TMM_MAX_CONSTANTS],
                                 tmm_error *err) {
    for (int32_t i = 0; i < TMM_MAX_CONSTANTS; i++) {
        const float usual = tmm_usual_constants[activation][i];
        if (constants[i] == 0) {
            constants[i] = usual;
        } else if (usual == 0 || !isfinite(constants[i]) || constants[i] < 0) {
            return TMM_FAIL(err, OPTION_VALUE, "an activation constant",
                            tmm_real_text(constants[i]).text,
                            usual == 0 ? "no more constants than the activation has"
                                       : "a finite number above 0");
        }
    }
    return TMM_OK;
}

tmm_status tmm_check_activation(tmm_activation activation, tmm_gate gate, int64_t n,
                                float constants[TMM_MAX_CONSTANTS], tmm_error *err) {
    if ((uint32_t)activation >= TMM_ACTIVATION_COUNT) {
        return TMM_FAIL(err, OPTION_VALUE, "activation", tmm_number_text(activation).text,
                        "a tmm_activation");
    }
    if ((uint32_t)gate >= TMM_GATE_COUNT) {
        return TMM_FAIL(err, OPTION_VALUE, "gate", tmm_number_text(gate).text, "a tmm_gate");
    }
    if (activation >= TMM_SWIGLU_OAI && !gate) {
        return TMM_FAIL(err, ACTIVATION_NEEDS_GATE, tmm_activation_names[activation]);
    }
    if (gate == TMM_GATE_INTERLEAVED && n % 4) return TMM_FAIL(err, INTERLEAVED_WIDTH, n);
    if (gate && n % 2) return TMM_FAIL(err, GATE_ODD_WIDTH, n);
    return fill_constants(activation, constants, err);
}
