/* The activations and gates as options: their names, and which go together. The arithmetic is in
 * activation.h. */
#ifndef TMM_BACKEND_ACTIVATION_OPTIONS_H
#define TMM_BACKEND_ACTIVATION_OPTIONS_H

#include <stdbool.h>

#include "thinmm/gemm.h"

TMM_BEGIN_DECLS

enum {
    TMM_ACTIVATION_COUNT = TMM_SITU + 1,
    TMM_GATE_COUNT = TMM_GATE_INTERLEAVED + 1,
    TMM_MAX_CONSTANTS = 2
};

/* As Python spells them. The first of each, which stands for none, is NULL. */
extern const char *const tmm_activation_names[TMM_ACTIVATION_COUNT];
extern const char *const tmm_gate_names[TMM_GATE_COUNT];

/* The defaults of the constants that an activation has, and 0 in the other places. */
extern const float tmm_usual_constants[TMM_ACTIVATION_COUNT][TMM_MAX_CONSTANTS];

/* Checks that the three go together and suit a product of n columns, and replaces each constant
 * that is 0 by its default. */
TMM_NODISCARD tmm_status tmm_check_activation(tmm_activation activation, tmm_gate gate, int64_t n,
                                              float constants[TMM_MAX_CONSTANTS], tmm_error *err);

TMM_END_DECLS

#endif
