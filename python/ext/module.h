/* Each file of the extension adds its functions and types through one tmm_py_add_* function. */
#ifndef TMM_PY_MODULE_H
#define TMM_PY_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "error/fail.h"
#include "thinmm/thinmm.h"

/* Sets the Python exception for `err` and returns NULL. */
PyObject *tmm_py_raise(const tmm_error *err);

/* Replaces the pending exception by one with a code, if it tells of a want of memory. */
void tmm_py_explain_allocation_failure(int64_t bytes);

#define TMM_PY_FAIL(name, ...)                              \
    __extension__({                                         \
        tmm_error raised_error;                             \
        (void)TMM_FAIL(&raised_error, name, ##__VA_ARGS__); \
        tmm_py_raise(&raised_error);                        \
    })

int tmm_py_add_devices(PyObject *module);
int tmm_py_add_errors(PyObject *module);
int tmm_py_add_frameworks(PyObject *module);
int tmm_py_add_gemm(PyObject *module);
int tmm_py_add_loans(PyObject *module);
int tmm_py_add_options(PyObject *module);
int tmm_py_add_packed_class(PyObject *module);
int tmm_py_add_packing(PyObject *module);
int tmm_py_add_torch_state(PyObject *module);
int tmm_py_add_tuning(PyObject *module);
int tmm_py_add_convert(PyObject *module);
int tmm_py_add_experts(PyObject *module);
int tmm_py_add_decoder(PyObject *module);
int tmm_py_add_xla(PyObject *module);

#endif
