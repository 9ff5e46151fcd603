/* The arguments of thinmm.experts and thinmm.route, which reach the extension by position. They are
 * in the order of ExpertsCall and RouteCall in thinmm._expert_calls. */
#ifndef TMM_PY_EXPERTS_H
#define TMM_PY_EXPERTS_H

#include "module.h"

enum {
    TMM_PY_EXPERTS_X,
    TMM_PY_EXPERTS_GATE_UP,
    TMM_PY_EXPERTS_DOWN,
    TMM_PY_EXPERTS_IDS,
    TMM_PY_EXPERTS_WEIGHTS,
    TMM_PY_EXPERTS_GATE_UP_BIAS,
    TMM_PY_EXPERTS_DOWN_BIAS,
    TMM_PY_EXPERTS_RESIDUAL,
    TMM_PY_EXPERTS_OUT,
    TMM_PY_EXPERTS_OUT_DTYPE,
    TMM_PY_EXPERTS_ACTIVATION,
    TMM_PY_EXPERTS_CONSTANTS,
    TMM_PY_EXPERTS_GATE,
    TMM_PY_EXPERTS_WEIGHT_ON_INPUT,
    TMM_PY_EXPERTS_BATCH_INVARIANT,
    TMM_PY_EXPERTS_PDL,
    TMM_PY_EXPERTS_TACTIC,
    TMM_PY_EXPERTS_ARGUMENTS
};

enum {
    TMM_PY_ROUTE_LOGITS,
    TMM_PY_ROUTE_CORRECTION,
    TMM_PY_ROUTE_EXPERT_SCALE,
    TMM_PY_ROUTE_CHOSEN,
    TMM_PY_ROUTE_TOP_K,
    TMM_PY_ROUTE_SCORE,
    TMM_PY_ROUTE_RENORMALIZE,
    TMM_PY_ROUTE_GROUPS,
    TMM_PY_ROUTE_TOP_GROUPS,
    TMM_PY_ROUTE_GROUP_SCORE,
    TMM_PY_ROUTE_SCALE,
    TMM_PY_ROUTE_PDL,
    TMM_PY_ROUTE_ARGUMENTS
};

/* These read all that is no array and no dtype. They return 0, or -1 with an exception set. */
int tmm_py_read_experts_options(tmm_experts_options *options, PyObject *const *arguments);
int tmm_py_read_route_options(tmm_route_options *options, int32_t *top_k,
                              PyObject *const *arguments);

#endif
