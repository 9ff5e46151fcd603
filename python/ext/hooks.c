#include "hooks.h"

PyObject *tmm_py_ask_hook(const char *name, bool is_matmul, PyObject *const *arguments) {
    static PyObject *hooks;
    if (!hooks) hooks = PyImport_ImportModule("thinmm._hooks");
    PyObject *call = hooks ? PyTuple_New(TMM_PY_GEMM_ARGUMENTS) : NULL;
    if (!call) return NULL;
    for (int i = 0; i < TMM_PY_GEMM_ARGUMENTS; i++) {
        PyTuple_SetItem(call, i, Py_NewRef(arguments[i]));
    }
    return PyObject_CallMethod(hooks, name, "sN", is_matmul ? "matmul" : "linear", call);
}

PyObject *tmm_py_offer_refused(bool is_matmul, PyObject *const *arguments) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyObject *type, *refusal, *traceback;
    PyErr_Fetch(&type, &refusal, &traceback);
    PyObject *result = tmm_py_ask_hook("take_refused", is_matmul, arguments);
    if (result == Py_NotImplemented) {
        Py_DECREF(result);
        PyErr_Restore(type, refusal, traceback);
        return NULL;
    }
    Py_XDECREF(type);
    Py_XDECREF(refusal);
    Py_XDECREF(traceback);
    return result;
}
