#include "module.h"

int tmm_py_add_decoder(PyObject *Py_UNUSED(module)) { return 0; }
