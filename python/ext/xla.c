/* What thinmm._jax needs of src/xla: the handlers, and the description of a traced call. */
#include <stdio.h>
#include <string.h>

#include "experts.h"
#include "gemm_arguments.h"
#include "packed.h"
#include "xla/call.h"
#include "xla/handler.h"

enum { MAX_ARGUMENTS = 32 };
static_assert(+TMM_PY_GEMM_ARGUMENTS <= MAX_ARGUMENTS && +TMM_PY_EXPERTS_ARGUMENTS <= MAX_ARGUMENTS,
              "read_options has no room for the arguments");

/* Each reader takes the arguments of the function of its name, and returns -1 for an exception. */
typedef int options_reader(tmm_xla_settings *settings, PyObject *const *arguments);

static int read_out_dtype(tmm_xla_settings *settings, PyObject *dtype, const char *name) {
    if (dtype == Py_None) return 0;
    settings->out_dtype = tmm_py_dtype(dtype, name);
    return settings->out_dtype ? 0 : -1;
}

/* A name that is too long stays one that no tactic has. */
static void keep_tactic(tmm_xla_settings *settings, const char **tactic) {
    if (*tactic) {
        (void)snprintf(settings->tactic, sizeof settings->tactic, "%s", **tactic ? *tactic : " ");
    }
    *tactic = NULL;
}

static int read_gemm(tmm_xla_settings *settings, PyObject *const *arguments) {
    if (tmm_py_read_gemm_options(&settings->options.gemm, arguments) < 0) return -1;
    keep_tactic(settings, &settings->options.gemm.tactic);
    return read_out_dtype(settings, arguments[TMM_PY_OUT_DTYPE], "out_dtype");
}

static int read_unpack(tmm_xla_settings *settings, PyObject *const *arguments) {
    return read_out_dtype(settings, arguments[2], "dtype");
}

static int read_experts(tmm_xla_settings *settings, PyObject *const *arguments) {
    if (tmm_py_read_experts_options(&settings->options.experts, arguments) < 0) return -1;
    keep_tactic(settings, &settings->options.experts.tactic);
    return read_out_dtype(settings, arguments[TMM_PY_EXPERTS_OUT_DTYPE], "out_dtype");
}

static int read_route(tmm_xla_settings *settings, PyObject *const *arguments) {
    return tmm_py_read_route_options(&settings->options.route, &settings->top_k, arguments);
}

static int read_options(tmm_xla_settings *settings, const char *operation, PyObject *tuple) {
    static const struct {
        const char *name;
        options_reader *read;
        Py_ssize_t count;
    } readers[TMM_XLA_OPERATION_COUNT] = {
        [TMM_XLA_LINEAR] = {"linear", read_gemm, TMM_PY_GEMM_ARGUMENTS},
        [TMM_XLA_MATMUL] = {"matmul", read_gemm, TMM_PY_GEMM_ARGUMENTS},
        [TMM_XLA_UNPACK] = {"unpack", read_unpack, 3},
        [TMM_XLA_EXPERTS] = {"experts", read_experts, TMM_PY_EXPERTS_ARGUMENTS},
        [TMM_XLA_ROUTE] = {"route", read_route, TMM_PY_ROUTE_ARGUMENTS},
    };
    const Py_ssize_t count = PyTuple_Size(tuple);
    for (int32_t i = 0; i < TMM_XLA_OPERATION_COUNT; i++) {
        if (count != readers[i].count || strcmp(operation, readers[i].name) != 0) continue;
        PyObject *arguments[MAX_ARGUMENTS];
        for (Py_ssize_t j = 0; j < count; j++) arguments[j] = PyTuple_GetItem(tuple, j);
        settings->operation = (tmm_xla_operation)i;
        return readers[i].read(settings, arguments);
    }
    PyErr_BadArgument();
    return -1;
}

/* `entry` is None, or the operand's name, shape, dtype and PackedWeight (or None). */
static int read_operand(tmm_xla_call *call, int32_t slot, PyObject *entry, tmm_device device) {
    if (entry == Py_None) return 0;
    const char *name;
    PyObject *shape, *dtype, *weight;
    if (!PyArg_ParseTuple(entry, "sO!OO", &name, &PyTuple_Type, &shape, &dtype, &weight)) return -1;
    if (PyTuple_Size(shape) > TMM_MAX_DIMS) {
        TMM_PY_FAIL(TOO_MANY_DIMENSIONS, name, (int64_t)PyTuple_Size(shape));
        return -1;
    }
    tmm_tensor *tensor = &call->operands[slot];
    *tensor = (tmm_tensor){
        .device = device, .dtype = tmm_py_dtype(dtype, name), .ndim = (int32_t)PyTuple_Size(shape)};
    for (int32_t i = 0; i < tensor->ndim && !PyErr_Occurred(); i++) {
        tensor->shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
    }
    if (PyErr_Occurred()) return -1;
    tmm_set_contiguous_strides(tensor);
    call->settings.given |= 1U << slot;
    if (weight == Py_None) return 0;

    const int32_t which = slot - TMM_XLA_FIRST_WEIGHT;
    if (which < 0 || which >= TMM_XLA_MAX_WEIGHTS) {
        PyErr_BadArgument();
        return -1;
    }
    tmm_weight *packed = &call->settings.packed[which];
    if (tmm_py_read_layout(packed, weight) < 0) return -1;
    packed->nbytes = tmm_element_count(tensor);
    packed->device = device;
    return 0;
}

static PyObject *describe_result(const tmm_tensor *tensor) {
    PyObject *shape = PyTuple_New(tensor->ndim);
    for (int32_t i = 0; shape && i < tensor->ndim; i++) {
        PyObject *extent = PyLong_FromLongLong(tensor->shape[i]);
        if (!extent || PyTuple_SetItem(shape, i, extent) < 0) Py_CLEAR(shape);
    }
    return Py_BuildValue("Ns", shape, tmm_dtype_name(tensor->dtype));
}

/* Returns the call's settings as bytes, and the shape and dtype of each result. */
static PyObject *describe_for_xla(PyObject *Py_UNUSED(module), PyObject *given) {
    const char *operation;
    PyObject *operands, *arguments;
    int on_gpu;
    if (!PyArg_ParseTuple(given, "sO!O!p", &operation, &PyTuple_Type, &operands, &PyTuple_Type,
                          &arguments, &on_gpu)) {
        return NULL;
    }
    tmm_xla_call call;
    memset(&call, 0, sizeof call); /* The padding too: these bytes are part of JAX's cache keys. */
    (void)snprintf(call.settings.release, sizeof call.settings.release, "%s", tmm_version());
    if (read_options(&call.settings, operation, arguments) < 0) return NULL;
    const tmm_device device = {on_gpu ? TMM_CUDA : TMM_CPU, 0};
    for (int32_t slot = 0; slot < PyTuple_Size(operands) && slot < TMM_XLA_MAX_OPERANDS; slot++) {
        if (read_operand(&call, slot, PyTuple_GetItem(operands, slot), device) < 0) return NULL;
    }
    tmm_error err;
    if (tmm_xla_describe(&call, &err) != TMM_OK) return tmm_py_raise(&err);
    PyObject *results = PyTuple_New(call.result_count);
    for (int32_t i = 0; results && i < call.result_count; i++) {
        PyObject *result = describe_result(&call.results[i]);
        if (!result || PyTuple_SetItem(results, i, result) < 0) Py_CLEAR(results);
    }
    return Py_BuildValue("y#N", (const char *)&call.settings, (Py_ssize_t)sizeof call.settings,
                         results);
}

/* By XLA's name for each platform. */
static PyObject *xla_handlers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return Py_BuildValue("{sN sN}", "cpu", PyCapsule_New((void *)tmm_xla_cpu_handler, NULL, NULL),
                         "CUDA", PyCapsule_New((void *)tmm_xla_cuda_handler, NULL, NULL));
}

int tmm_py_add_xla(PyObject *module) {
    static PyMethodDef functions[] = {{"describe_for_xla", describe_for_xla, METH_VARARGS, NULL},
                                      {"xla_handlers", xla_handlers, METH_NOARGS, NULL},
                                      {0}};
    return PyModule_AddFunctions(module, functions);
}
