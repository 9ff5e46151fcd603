/* linear and matmul. Each comes in four forms, which differ in what they leave to PyTorch. */
#include "gemm_arguments.h"
#include "torch_state.h"
#include "tuning.h"

/* With more rows than this, PyTorch's own GEMM may be the faster; thinmm._torch_ops decides. */
enum { MOST_THIN_ROWS = 128 };

typedef enum form {
    PLAN,     /* Multiplies nothing. */
    DIRECT,   /* Always thinmm's kernels. */
    ROUTED,   /* Hands many rows over. For the custom ops. */
    DISPATCH, /* Also hands over what PyTorch must see. For users. */
} form;

static PyObject *hand_over(const char *function_name, PyObject *const *arguments) {
    static PyObject *torch_ops;
    if (!torch_ops) torch_ops = PyImport_ImportModule("thinmm._torch_ops");
    PyObject *function = torch_ops ? PyObject_GetAttrString(torch_ops, function_name) : NULL;
    PyObject *tuple = function ? PyTuple_New(TMM_PY_GEMM_ARGUMENTS) : NULL;
    for (int i = 0; tuple && i < TMM_PY_GEMM_ARGUMENTS; i++) {
        PyTuple_SetItem(tuple, i, Py_NewRef(arguments[i]));
    }
    PyObject *result = tuple ? PyObject_CallObject(function, tuple) : NULL;
    Py_XDECREF(tuple);
    Py_XDECREF(function);
    return result;
}

static bool has_many_torch_rows(const tmm_py_call *self) {
    const tmm_call *call = &self->call;
    if (call->options.tactic || (call->options.flags & TMM_BATCH_INVARIANT)) return false;
    for (int i = 0; i < self->operands.count; i++) {
        if (self->operands.arrays[i].framework != TMM_PY_TORCH) return false;
    }
    const tmm_tensor *x = call->x;
    const bool has_one_weight = !call->weight || call->weight->ndim == 2;
    int64_t rows = 1;
    for (int32_t i = has_one_weight ? 0 : x->ndim - 2; i < x->ndim - 1; i++) rows *= x->shape[i];
    return rows > MOST_THIN_ROWS;
}

static PyObject *hand_over_many_rows(const tmm_py_call *self, PyObject *const *arguments) {
    tmm_error err;
    if (self->out && tmm_check_out(&self->call, &self->out->tensor, &err) != TMM_OK) {
        return tmm_py_raise(&err);
    }
    return hand_over(self->call.is_matmul ? "matmul_many_rows" : "linear_many_rows", arguments);
}

/* Returns the array that holds the result. */
static const tmm_py_array *run(tmm_py_call *self) {
    tmm_call *call = &self->call;
    const tmm_py_array *out = self->out ? self->out
                                        : tmm_py_add_result(&self->operands, self->result_dtype,
                                                            call->result_ndim, call->result_shape);
    PyObject *tuning = out ? tmm_py_hold_tuning(&call->options.tuning) : NULL;
    if (!tuning) return NULL;
    /* On a GPU too: a launch waits while the stream's queue is full. */
    tmm_error err;
    PyThreadState *thread = PyEval_SaveThread();
    const tmm_status status = tmm_run(call, &out->tensor, &err);
    PyEval_RestoreThread(thread);
    Py_DECREF(tuning);
    if (status == TMM_OK) return out;
    tmm_py_raise(&err);
    return NULL;
}

static PyObject *multiply(tmm_py_call *self) {
    const tmm_py_array *out = run(self);
    if (!out || tmm_py_settle(&self->operands) < 0) return NULL;
    if (self->out && out->framework == TMM_PY_TORCH && tmm_py_note_torch_write(out->object) < 0) {
        return NULL;
    }
    return tmm_py_finish(out);
}

static PyObject *plan(tmm_py_call *self) {
    const int32_t capacity = self->call.backend->tactic_count;
    const char **fitting = (const char **)PyMem_Calloc((size_t)capacity, sizeof *fitting);
    if (!fitting) return PyErr_NoMemory();
    tmm_plan found = {.fitting = fitting, .capacity = capacity};
    self->call.options.plan_only = &found;
    PyObject *names = run(self) ? PyTuple_New(found.count) : NULL;
    self->call.options.plan_only = NULL;
    for (int32_t i = 0; names && i < found.count; i++) {
        PyObject *name = PyUnicode_FromString(fitting[i]);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    PyMem_Free((void *)fitting);
    if (!names) return NULL;
    return Py_BuildValue("zNss", found.tactic, names, tmm_device_text(self->call.x->device).text,
                         found.key);
}

static PyObject *enter(PyObject *const *arguments, Py_ssize_t count, bool is_matmul, form wanted) {
    if (count != TMM_PY_GEMM_ARGUMENTS) {
        PyErr_BadArgument();
        return NULL;
    }
    const char *op = is_matmul ? "matmul" : "linear";
    const int must_see = wanted == DISPATCH ? tmm_py_torch_must_see(arguments) : 0;
    if (must_see) return must_see < 0 ? NULL : hand_over(op, arguments);

    tmm_py_call self;
    PyObject *result = NULL;
    if (tmm_py_read_call(&self, arguments, is_matmul) < 0) {
        if (wanted == DISPATCH && tmm_py_torch_takes_refused(arguments)) {
            result = hand_over(op, arguments);
        }
    } else if (wanted >= ROUTED && has_many_torch_rows(&self)) {
        result = hand_over_many_rows(&self, arguments);
    } else {
        result = wanted == PLAN ? plan(&self) : multiply(&self);
    }
    tmm_py_end(&self.operands);
    return result;
}

#define ENTRIES(X)                      \
    X(plan_linear, false, PLAN)         \
    X(plan_matmul, true, PLAN)          \
    X(linear, false, DIRECT)            \
    X(matmul, true, DIRECT)             \
    X(linear_routed, false, ROUTED)     \
    X(matmul_routed, true, ROUTED)      \
    X(linear_dispatch, false, DISPATCH) \
    X(matmul_dispatch, true, DISPATCH)

#define DEFINE(name, is_matmul, wanted)                                            \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *arguments, \
                          Py_ssize_t count) {                                      \
        return enter(arguments, count, is_matmul, wanted);                         \
    }
ENTRIES(DEFINE)

#define LIST(name, is_matmul, wanted) \
    {#name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL},

int tmm_py_add_gemm(PyObject *module) {
    static PyMethodDef functions[] = {ENTRIES(LIST){0}};
    return PyModule_AddFunctions(module, functions);
}
