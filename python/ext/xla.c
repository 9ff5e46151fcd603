#include "module.h"

int tmm_py_add_xla(PyObject *Py_UNUSED(module)) { return 0; }
