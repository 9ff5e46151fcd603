/* experts and route: borrows the arrays, allocates results and the workspace, and calls C. */
#include "experts.h"

#include <string.h>

#include "experts/common.h"
#include "packed.h"
#include "torch_state.h"

/* Returns whether it failed, as do the next. None leaves an optional tensor NULL. */
static bool borrow(tmm_py_operands *operands, const tmm_tensor **tensor, PyObject *object,
                   const char *name) {
    const tmm_py_array *array = tmm_py_add_operand(operands, object, name);
    if (array) *tensor = &array->tensor;
    return !array;
}

static bool borrow_optional(tmm_py_operands *operands, const tmm_tensor **tensor, PyObject *object,
                            const char *name) {
    return object != Py_None && borrow(operands, tensor, object, name);
}

static bool borrow_stack(tmm_py_operands *operands, tmm_expert_layer *layer, tmm_weight *packed,
                         PyObject *object, const char *name) {
    if (!tmm_py_is_packed(object)) return borrow(operands, &layer->plain, object, name);
    layer->packed = packed;
    return !tmm_py_add_packed(operands, packed, object, name);
}

typedef struct experts_call {
    const tmm_tensor *x, *ids, *weights;
    tmm_expert_layer up, down;
    tmm_weight packed_up, packed_down;
    tmm_experts_options options;
} experts_call;

static bool borrow_inputs(tmm_py_operands *operands, experts_call *c, PyObject *const *given) {
    return borrow(operands, &c->x, given[TMM_PY_EXPERTS_X], "x") ||
           borrow_stack(operands, &c->up, &c->packed_up, given[TMM_PY_EXPERTS_GATE_UP],
                        "gate_up") ||
           borrow_stack(operands, &c->down, &c->packed_down, given[TMM_PY_EXPERTS_DOWN], "down") ||
           borrow(operands, &c->ids, given[TMM_PY_EXPERTS_IDS], "ids") ||
           borrow(operands, &c->weights, given[TMM_PY_EXPERTS_WEIGHTS], "weights") ||
           borrow_optional(operands, &c->up.bias, given[TMM_PY_EXPERTS_GATE_UP_BIAS],
                           "gate_up_bias") ||
           borrow_optional(operands, &c->down.bias, given[TMM_PY_EXPERTS_DOWN_BIAS], "down_bias") ||
           borrow_optional(operands, &c->options.residual, given[TMM_PY_EXPERTS_RESIDUAL],
                           "residual");
}

static const tmm_py_array *add_out(tmm_py_operands *operands, const tmm_tensor *x, PyObject *out,
                                   PyObject *out_dtype) {
    const tmm_dtype dtype = out_dtype == Py_None ? x->dtype : tmm_py_dtype(out_dtype, "out_dtype");
    if (!dtype) return NULL;
    tmm_error err;
    if (tmm_check_wide((tmm_leader){x, "x"}, dtype, "out_dtype", &err) != TMM_OK) {
        tmm_py_raise(&err);
        return NULL;
    }
    if (out == Py_None) return tmm_py_add_result(operands, dtype, x->ndim, x->shape);
    const tmm_py_array *array = tmm_py_add_operand(operands, out, "out");
    if (!array || out_dtype == Py_None || array->tensor.dtype == dtype) return array;
    TMM_PY_FAIL(OUT_DTYPE_CONFLICT, tmm_dtype_name(array->tensor.dtype), tmm_dtype_name(dtype));
    return NULL;
}

static PyObject *run_experts(tmm_py_operands *operands, PyObject *const *arguments) {
    experts_call c = {0};
    tmm_experts_options *options = &c.options;
    if (tmm_py_read_experts_options(options, arguments) || borrow_inputs(operands, &c, arguments)) {
        return NULL;
    }
    tmm_error err;
    if (tmm_experts_workspace(&options->workspace_bytes, c.x, &c.up, &c.down, c.ids, c.weights,
                              options, &err) != TMM_OK) {
        return tmm_py_raise(&err);
    }
    PyObject *given_out = arguments[TMM_PY_EXPERTS_OUT];
    const tmm_py_array *out =
        add_out(operands, c.x, given_out, arguments[TMM_PY_EXPERTS_OUT_DTYPE]);
    if (!out) return NULL;
    options->stream = operands->stream;
    if (options->workspace_bytes) {
        options->workspace = tmm_py_add_workspace(operands, options->workspace_bytes);
        if (!options->workspace) return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    const tmm_status status =
        tmm_experts(&out->tensor, c.x, &c.up, &c.down, c.ids, c.weights, options, &err);
    PyEval_RestoreThread(thread);
    if (status != TMM_OK) return tmm_py_raise(&err);
    if (tmm_py_settle(operands) < 0) return NULL;
    const bool wrote_a_tensor = given_out != Py_None && out->framework == TMM_PY_TORCH;
    return wrote_a_tensor && tmm_py_note_torch_write(out->object) < 0 ? NULL : tmm_py_finish(out);
}

static PyObject *run_route(tmm_py_operands *operands, PyObject *const *given) {
    tmm_route_options options;
    const tmm_tensor *logits = NULL;
    int32_t top_k = 0;
    if (tmm_py_read_route_options(&options, &top_k, given) ||
        borrow(operands, &logits, given[TMM_PY_ROUTE_LOGITS], "logits") ||
        borrow_optional(operands, &options.correction, given[TMM_PY_ROUTE_CORRECTION],
                        "correction") ||
        borrow_optional(operands, &options.expert_scale, given[TMM_PY_ROUTE_EXPERT_SCALE],
                        "expert_scale") ||
        borrow_optional(operands, &options.chosen, given[TMM_PY_ROUTE_CHOSEN], "chosen")) {
        return NULL;
    }
    tmm_error err;
    if (tmm_check_route_inputs(logits, top_k, &options, &err) != TMM_OK) return tmm_py_raise(&err);
    int64_t shape[TMM_MAX_DIMS];
    memcpy(shape, logits->shape, (size_t)logits->ndim * sizeof *shape);
    shape[logits->ndim - 1] = top_k;
    const tmm_py_array *ids = tmm_py_add_result(operands, TMM_I32, logits->ndim, shape);
    const tmm_py_array *weights =
        ids ? tmm_py_add_result(operands, TMM_F32, logits->ndim, shape) : NULL;
    if (!weights) return NULL;
    options.stream = operands->stream;
    PyThreadState *thread = PyEval_SaveThread();
    const tmm_status status = tmm_route(&ids->tensor, &weights->tensor, logits, &options, &err);
    PyEval_RestoreThread(thread);
    if (status != TMM_OK) return tmm_py_raise(&err);
    PyObject *first = tmm_py_settle(operands) < 0 ? NULL : tmm_py_finish(ids);
    return first ? Py_BuildValue("NN", first, tmm_py_finish(weights)) : NULL;
}

/* For a traced call, whose arrays cannot be borrowed. */

static PyObject *check_experts(tmm_py_operands *Py_UNUSED(operands), PyObject *const *given) {
    tmm_experts_options options;
    return tmm_py_read_experts_options(&options, given) ? NULL : Py_NewRef(Py_None);
}

static PyObject *check_route(tmm_py_operands *Py_UNUSED(operands), PyObject *const *given) {
    tmm_route_options options;
    int32_t top_k = 0;
    return tmm_py_read_route_options(&options, &top_k, given) ? NULL : Py_NewRef(Py_None);
}

static PyObject *enter(PyObject *(*run)(tmm_py_operands *, PyObject *const *),
                       PyObject *const *arguments, bool has_all_arguments) {
    if (!has_all_arguments) {
        PyErr_BadArgument();
        return NULL;
    }
    tmm_py_operands operands;
    tmm_py_begin(&operands);
    PyObject *result = run(&operands, arguments);
    tmm_py_end(&operands);
    return result;
}

#define ENTRIES(X)                                                    \
    X(experts, run_experts, TMM_PY_EXPERTS_ARGUMENTS)                 \
    X(route, run_route, TMM_PY_ROUTE_ARGUMENTS)                       \
    X(check_experts_options, check_experts, TMM_PY_EXPERTS_ARGUMENTS) \
    X(check_route_options, check_route, TMM_PY_ROUTE_ARGUMENTS)

#define DEFINE(name, run, expected)                                                                \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) { \
        return enter(run, given, count == (expected));                                             \
    }
ENTRIES(DEFINE)

#define LIST(name, run, expected) {#name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL},

int tmm_py_add_experts(PyObject *module) {
    static PyMethodDef functions[] = {ENTRIES(LIST){0}};
    return PyModule_AddFunctions(module, functions);
}
