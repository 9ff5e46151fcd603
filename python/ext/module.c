#include "module.h"

// clang-format off
static int (*const parts[])(PyObject *module) = {
    tmm_py_add_devices,
    tmm_py_add_errors,
    tmm_py_add_frameworks,
    tmm_py_add_gemm,
    tmm_py_add_loans,
    tmm_py_add_options,
    tmm_py_add_packed_class,
    tmm_py_add_packing,
    tmm_py_add_torch_state,
    tmm_py_add_tuning,
    tmm_py_add_convert,
    tmm_py_add_experts,
    tmm_py_add_decoder,
    tmm_py_add_xla,
};
// clang-format on

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "thinmm._core", .m_size = -1};

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof parts / sizeof parts[0]; i++) {
        if (parts[i](module) < 0) Py_CLEAR(module);
    }
    return module;
}
