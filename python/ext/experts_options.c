#include <string.h>

#include "experts.h"
#include "options.h"
#include "tensor/layout.h"

static int add_flag(uint32_t *flags, const char *name, PyObject *value, uint32_t if_false,
                    uint32_t if_true) {
    const int truth = tmm_py_read_switch(name, value);
    if (truth >= 0) *flags |= truth ? if_true : if_false;
    return truth < 0 ? -1 : 0;
}

/* Returns the name's index, or -1. */
static int read_name(const char *option, PyObject *value, const char *const *names, int count) {
    const char *text = tmm_py_text_of(value);
    for (int i = 0; text && i < count; i++) {
        if (strcmp(text, names[i]) == 0) return i;
    }
    return tmm_py_refuse_option(option, value, tmm_choices_text(names, count, "'").text);
}

static int read_count(int32_t *count, const char *option, PyObject *value) {
    const long number = PyBool_Check(value) ? -1 : PyLong_AsLong(value);
    if (number < 1 || number > INT32_MAX) {
        return tmm_py_refuse_option(option, value,
                                    "a whole number from 1 to the number of experts");
    }
    *count = (int32_t)number;
    return 0;
}

int tmm_py_read_experts_options(tmm_experts_options *options, PyObject *const *arguments) {
    *options = (tmm_experts_options){.struct_size = sizeof *options};
    PyObject *tactic = arguments[TMM_PY_EXPERTS_TACTIC];
    options->tactic = tactic == Py_None ? NULL : tmm_py_text_of(tactic);
    if (tactic != Py_None && !options->tactic) {
        return tmm_py_refuse_option("tactic", tactic, "None or a tactic's name");
    }
    uint32_t *flags = &options->flags;
    const bool failed =
        tmm_py_read_activation(&options->activation, options->activation_constants,
                               arguments[TMM_PY_EXPERTS_ACTIVATION],
                               arguments[TMM_PY_EXPERTS_CONSTANTS]) ||
        tmm_py_read_gate(&options->gate, arguments[TMM_PY_EXPERTS_GATE]) ||
        add_flag(flags, "weight_on_input", arguments[TMM_PY_EXPERTS_WEIGHT_ON_INPUT], 0,
                 TMM_WEIGHT_ON_INPUT) ||
        add_flag(flags, "batch_invariant", arguments[TMM_PY_EXPERTS_BATCH_INVARIANT], 0,
                 TMM_BATCH_INVARIANT) ||
        add_flag(flags, "pdl", arguments[TMM_PY_EXPERTS_PDL], TMM_NO_PDL, 0);
    return failed ? -1 : 0;
}

int tmm_py_read_route_options(tmm_route_options *options, int32_t *top_k,
                              PyObject *const *arguments) {
    static const char *const scores[] = {"softmax", "sigmoid", "sqrt_softplus"};
    static const char *const group_scores[] = {"max", "top2_sum"};
    const int score = read_name("score", arguments[TMM_PY_ROUTE_SCORE], scores, 3);
    if (score < 0) return -1;
    const int group_score =
        read_name("group_score", arguments[TMM_PY_ROUTE_GROUP_SCORE], group_scores, 2);
    if (group_score < 0) return -1;
    *options = (tmm_route_options){.struct_size = sizeof *options,
                                   .score = (tmm_score)score,
                                   .group_score = (tmm_group_score)group_score};
    uint32_t *flags = &options->flags;
    PyObject *scale = arguments[TMM_PY_ROUTE_SCALE];
    if (read_count(top_k, "top_k", arguments[TMM_PY_ROUTE_TOP_K]) ||
        read_count(&options->groups, "groups", arguments[TMM_PY_ROUTE_GROUPS]) ||
        read_count(&options->top_groups, "top_groups", arguments[TMM_PY_ROUTE_TOP_GROUPS]) ||
        add_flag(flags, "renormalize", arguments[TMM_PY_ROUTE_RENORMALIZE], 0, TMM_RENORMALIZE) ||
        add_flag(flags, "pdl", arguments[TMM_PY_ROUTE_PDL], TMM_NO_PDL, 0) ||
        tmm_py_read_float(&options->scale, "scale", scale)) {
        return -1;
    }
    /* C would take 0 for the default. */
    return options->scale == 0 ? tmm_py_refuse_option("scale", scale, "a number that is not 0") : 0;
}
