/* Which framework an object belongs to, and that framework's adapter in thinmm/_frameworks. */
#ifndef TMM_PY_FRAMEWORKS_H
#define TMM_PY_FRAMEWORKS_H

#include "module.h"
#include "tensor/dlpack_abi.h"
#include "tensor/layout.h"

/* In the order of _frameworks.NAMES. */
typedef enum tmm_py_framework {
    TMM_PY_TORCH,
    TMM_PY_NUMPY,
    TMM_PY_MLX,
    TMM_PY_JAX,
    TMM_PY_CUPY,
    TMM_PY_OTHER, /* Anything else, which may still speak DLPack. It has no adapter. */
} tmm_py_framework;

typedef struct tmm_py_adapter {
    PyObject *module;
    PyObject *dtypes[TMM_DTYPE_COUNT]; /* The framework's own objects; NULL where it has none. */
    PyObject *from_dlpack;             /* All but NumPy. */
    PyObject *to_dlpack;               /* JAX and MLX alone. */
    /* PyTorch alone, looked up once to keep its calls short. `exchange` is NULL before 2.10. */
    const tmm_dl_exchange *exchange;
    PyObject *is_neg, *storage_offset, *new_empty, *detach;
    PyObject *empty_on_cpu, *empty_on_gpu, *current_gpu; /* None where this PyTorch lacks them. */
} tmm_py_adapter;

/* As `convert` spells it: "torch", "numpy" and so on. */
const char *tmm_py_framework_name(tmm_py_framework framework);

/* Returns a tmm_py_framework, or -1 for a kind of array that has no plain memory. */
int tmm_py_framework_of(PyObject *object, const char *name);

/* Raises for an object that is no array, and returns NULL. */
PyObject *tmm_py_refuse_non_array(PyObject *object, const char *name);

/* Returns the tmm_py_framework that a string names, or -1. */
int tmm_py_framework_named(PyObject *name);

/* Calls a function of thinmm._frameworks. Steals `arguments`, which may be NULL after a failure. */
PyObject *tmm_py_ask_package(const char *function_name, PyObject *arguments);

/* Imports the framework on first use; NULL if that fails. */
const tmm_py_adapter *tmm_py_adapter_of(tmm_py_framework framework);

/* Takes any framework's dtype, or its name. Raises and returns TMM_DTYPE_NONE for anything else. */
tmm_dtype tmm_py_dtype(PyObject *object, const char *name);

/* Returns a borrowed reference to the framework's dtype, or raises if it would not keep it. */
PyObject *tmm_py_dtype_object(tmm_py_framework framework, tmm_dtype dtype);

#endif
