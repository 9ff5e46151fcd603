/* Reading a thinmm.PackedWeight. */
#ifndef TMM_PY_PACKED_H
#define TMM_PY_PACKED_H

#include "array.h"

/* Never raises. */
bool tmm_py_is_packed(PyObject *object);

/* Adds the weight's storage to the call's operands and describes it in `packed`, which the C
 * library goes on to check. */
tmm_py_array *tmm_py_add_packed(tmm_py_operands *operands, tmm_weight *packed, PyObject *weight,
                                const char *name);

/* Reads all of a PackedWeight's description but its memory. Returns 0, or -1 with an exception. */
int tmm_py_read_layout(tmm_weight *packed, PyObject *weight);

/* The tuple of integers in which a PackedWeight keeps all of its description but the memory. */
PyObject *tmm_py_layout_of(const tmm_weight *packed);

#endif
