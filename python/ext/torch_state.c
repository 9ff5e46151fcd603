#include "torch_state.h"

#include "gemm_arguments.h"

/* The members of thinmm._torch.state. */
enum {
    TENSOR,
    PARAMETER,
    FORWARD_AD,
    IS_GRAD_ENABLED,
    INCREMENT_VERSION,
    FIRST_MODE_PROBE,
    MEMBER_COUNT = FIRST_MODE_PROBE + 3
};
static const char *const member_names[MEMBER_COUNT] = {
    "Tensor",          "Parameter",         "forward_ad",
    "is_grad_enabled", "increment_version", "dispatch_mode_count",
    "is_tracing",      "is_transforming"};
static PyObject *members[MEMBER_COUNT];
static PyObject *torch_key, *requires_grad_key, *current_level_key;

/* Returns 0 while PyTorch is not imported, when no argument can be a tensor. */
static int load_members(void) {
    if (members[MEMBER_COUNT - 1]) return 1;
    PyObject *torch = PyDict_GetItem(PyImport_GetModuleDict(), torch_key);
    if (!torch || torch == Py_None) return 0;
    PyObject *module = PyImport_ImportModule("thinmm._torch.state");
    int loaded = module ? 1 : -1;
    for (int i = 0; loaded > 0 && i < MEMBER_COUNT; i++) {
        members[i] = PyObject_GetAttrString(module, member_names[i]);
        if (!members[i]) loaded = -1;
    }
    Py_XDECREF(module);
    return loaded;
}

/* Steals `value`, which may be NULL after a failure. */
static int truth_of(PyObject *value) {
    const int truth = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return truth;
}

static bool is_plain_tensor(PyObject *object) {
    const PyObject *type = (PyObject *)Py_TYPE(object);
    return type == members[TENSOR] || type == members[PARAMETER];
}

static bool is_tensor(PyObject *object) {
    return object != Py_None &&
           (is_plain_tensor(object) ||
            PyType_IsSubtype(Py_TYPE(object), (PyTypeObject *)members[TENSOR]));
}

static const struct {
    int position;
    const char *name;
} operands[] = {{TMM_PY_X, "x"},       {TMM_PY_WEIGHT, "the weight"},
                {TMM_PY_BIAS, "bias"}, {TMM_PY_RESIDUAL, "residual"},
                {TMM_PY_NORM, "norm"}, {TMM_PY_OUT, "out"}};
enum { OPERAND_COUNT = sizeof operands / sizeof operands[0] };

static bool has_subclass(PyObject *const *arguments) {
    for (int i = 0; i < OPERAND_COUNT; i++) {
        PyObject *operand = arguments[operands[i].position];
        if (!is_plain_tensor(operand) && is_tensor(operand)) return true;
    }
    return false;
}

static int needs_gradient(PyObject *const *arguments) {
    const int enabled = truth_of(PyObject_CallNoArgs(members[IS_GRAD_ENABLED]));
    if (enabled <= 0) return enabled;
    for (int i = 0; i < OPERAND_COUNT; i++) {
        PyObject *operand = arguments[operands[i].position];
        if (!is_tensor(operand)) continue;
        const int required = truth_of(PyObject_GetAttr(operand, requires_grad_key));
        if (required > 0 && !is_tensor(arguments[TMM_PY_X])) {
            TMM_PY_FAIL(GRADIENT_ACROSS_FRAMEWORKS, operands[i].name);
            return -1;
        }
        if (required) return required;
    }
    return 0;
}

static int is_mode_active(void) {
    for (int i = FIRST_MODE_PROBE; i < MEMBER_COUNT; i++) {
        const int active = truth_of(PyObject_CallNoArgs(members[i]));
        if (active) return active;
    }
    PyObject *dual_level = PyObject_GetAttr(members[FORWARD_AD], current_level_key);
    if (!dual_level) return -1;
    const long level = PyLong_AsLong(dual_level);
    Py_DECREF(dual_level);
    return PyErr_Occurred() ? -1 : level >= 0;
}

int tmm_py_torch_must_see(PyObject *const *arguments) {
    const int loaded = load_members();
    if (loaded <= 0) return loaded;
    if (!is_tensor(arguments[TMM_PY_X])) return needs_gradient(arguments);
    int must = has_subclass(arguments);
    if (!must) must = is_mode_active();
    return must ? must : needs_gradient(arguments);
}

int tmm_py_note_torch_write(PyObject *tensor) {
    const int loaded = load_members();
    if (loaded <= 0) return loaded;
    return truth_of(PyObject_CallFunctionObjArgs(members[INCREMENT_VERSION], tensor, NULL));
}

int tmm_py_add_torch_state(PyObject *Py_UNUSED(module)) {
    torch_key = PyUnicode_InternFromString("torch");
    requires_grad_key = PyUnicode_InternFromString("requires_grad");
    current_level_key = PyUnicode_InternFromString("_current_level");
    return torch_key && requires_grad_key && current_level_key ? 0 : -1;
}
