/* Handing a multiplication to a framework, through thinmm._hooks. */
#ifndef TMM_PY_HOOKS_H
#define TMM_PY_HOOKS_H

#include "gemm_arguments.h"

/* Returns what the function of this name gives for the call. */
PyObject *tmm_py_ask_hook(const char *name, bool is_matmul, PyObject *const *arguments);

/* With a refusal pending: returns the result of a framework that takes the call all the same, as
 * PyTorch does meta tensors, or else NULL. Asking only now keeps valid calls quick. */
PyObject *tmm_py_offer_refused(bool is_matmul, PyObject *const *arguments);

#endif
