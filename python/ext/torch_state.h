/* What PyTorch expects of a multiplication, beyond its result. -1 means an exception. */
#ifndef TMM_PY_TORCH_STATE_H
#define TMM_PY_TORCH_STATE_H

#include "module.h"

/* Returns 1 if the call has to go through the custom ops, because autograd, a tracer or a subclass
 * would otherwise miss it, and 0 if it can go straight to a kernel. */
int tmm_py_torch_must_see(PyObject *const *arguments);

/* Tells autograd that a tensor's values changed, so that it refuses to use a saved copy of it. */
int tmm_py_note_torch_write(PyObject *tensor);

#endif
