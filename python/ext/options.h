/* Reading the arguments that are no arrays. */
#ifndef TMM_PY_OPTIONS_H
#define TMM_PY_OPTIONS_H

#include "module.h"

#include "backend/activation_options.h"

/* Sets the exception, in place of any that is pending, and returns -1. */
int tmm_py_refuse_option(const char *name, PyObject *value, const char *choices);

/* Returns NULL, without an exception, for anything that a C string cannot stand for. */
const char *tmm_py_text_of(PyObject *object);

/* Returns 0, 1, or -1 with an exception set. Text is refused, since "false" would count as true. */
int tmm_py_read_switch(const char *name, PyObject *value);

/* The rest return 0, or -1 with an exception set. */

/* Takes any real number but a bool. */
int tmm_py_read_float(float *number, const char *name, PyObject *value);

/* `given_constants` is None, a number, or a sequence of numbers in which None keeps a default. The
 * results are as tmm_gemm_options takes them, and tmm_check_activation has yet to check them. */
int tmm_py_read_activation(tmm_activation *activation, float constants[TMM_MAX_CONSTANTS],
                           PyObject *name, PyObject *given_constants);

int tmm_py_read_gate(tmm_gate *gate, PyObject *name);

#endif
