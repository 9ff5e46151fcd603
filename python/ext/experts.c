#include "module.h"

int tmm_py_add_experts(PyObject *Py_UNUSED(module)) { return 0; }
