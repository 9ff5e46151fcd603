#include "packed.h"

#include "pack/operand.h"

static PyObject *packed_class, *storage_name, *layout_name;

bool tmm_py_is_packed(PyObject *object) {
    return packed_class && PyObject_TypeCheck(object, (PyTypeObject *)packed_class);
}

/* In the order of thinmm._formats.LayoutFields. */
#define LAYOUT_FIELDS(X)      \
    X(tmm_format, format)     \
    X(tmm_dtype, dtype)       \
    X(tmm_scaling, scaling)   \
    X(int64_t, n)             \
    X(int64_t, k)             \
    X(int64_t, experts)       \
    X(int64_t, group_size)    \
    X(tmm_dtype, scale_dtype) \
    X(tmm_zero, zero)         \
    X(uint32_t, flags)

PyObject *tmm_py_layout_of(const tmm_weight *packed) {
#define CODE(type, field) "L"
#define VALUE(type, field) , (long long)packed->field
    return Py_BuildValue("(" LAYOUT_FIELDS(CODE) ")" LAYOUT_FIELDS(VALUE));
}

static int64_t next_field(PyObject *layout, Py_ssize_t *position) {
    PyObject *field = PyTuple_GetItem(layout, (*position)++);
    return field ? PyLong_AsLongLong(field) : -1;
}

int tmm_py_read_layout(tmm_weight *packed, PyObject *weight) {
    PyObject *layout = PyObject_GetAttr(weight, layout_name);
    if (!layout) return -1;
    Py_ssize_t position = 0;
    *packed = (tmm_weight){.struct_size = sizeof *packed};
#define READ(type, field) packed->field = (type)next_field(layout, &position);
    LAYOUT_FIELDS(READ)
    Py_DECREF(layout);
    return PyErr_Occurred() ? -1 : 0;
}

tmm_py_array *tmm_py_add_packed(tmm_py_operands *operands, tmm_weight *packed, PyObject *weight,
                                const char *name) {
    if (!tmm_py_is_packed(weight)) {
        PyObject *type = PyType_GetName(Py_TYPE(weight));
        const char *text = type ? PyUnicode_AsUTF8AndSize(type, NULL) : NULL;
        if (text) TMM_PY_FAIL(NOT_PACKED, name, text);
        Py_XDECREF(type);
        return NULL;
    }
    if (tmm_py_read_layout(packed, weight) < 0) return NULL;
    PyObject *object = PyObject_GetAttr(weight, storage_name);
    tmm_py_array *storage = object ? tmm_py_add_storage(operands, object, name) : NULL;
    Py_XDECREF(object);
    if (!storage) return NULL;
    const tmm_tensor *bytes = &storage->tensor;
    packed->data = bytes->data;
    packed->device = bytes->device;
    /* Anything but a run of bytes is then refused as too small. */
    packed->nbytes =
        bytes->dtype == TMM_U8 && tmm_is_contiguous(bytes) ? tmm_element_count(bytes) : -1;
    return storage;
}

static PyObject *set_packed_class(PyObject *Py_UNUSED(module), PyObject *cls) {
    if (!PyType_Check(cls)) return TMM_PY_FAIL(NOT_PACKED, "the class", "instance");
    Py_XDECREF(packed_class);
    packed_class = Py_NewRef(cls);
    Py_RETURN_NONE;
}

static PyObject *describe_format(tmm_format number) {
    const tmm_format_traits *format = tmm_format_of(number);
    PyObject *parts = PyList_New(0);
    for (tmm_part part = TMM_PART_SCALE; parts && (int)part < TMM_PART_COUNT; part++) {
        if (part ? !tmm_is_in(format->optional_parts, part) : !format->is_lossy) continue;
        PyObject *name = PyUnicode_FromString(tmm_part_name(part));
        if (!name || PyList_Append(parts, name) < 0) Py_CLEAR(parts);
        Py_XDECREF(name);
    }
    PyObject *tuple = parts ? PyList_AsTuple(parts) : NULL;
    Py_XDECREF(parts);
    return Py_BuildValue("siiNNiN", format->name, (int)number, format->code_bits,
                         PyBool_FromLong(format->is_lossy), PyBool_FromLong(tmm_has_groups(format)),
                         format->group_size, tuple);
}

static PyObject *formats(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *all = PyTuple_New(TMM_FORMAT_COUNT - 1);
    for (int32_t number = TMM_FORMAT_PLAIN + 1; all && number < TMM_FORMAT_COUNT; number++) {
        PyObject *format = describe_format((tmm_format)number);
        if (!format || PyTuple_SetItem(all, number - 1, format) < 0) Py_CLEAR(all);
    }
    return all;
}

int tmm_py_add_packed_class(PyObject *module) {
    static PyMethodDef functions[] = {{"set_packed_class", set_packed_class, METH_O, NULL},
                                      {"formats", formats, METH_NOARGS, NULL},
                                      {0}};
    storage_name = PyUnicode_InternFromString("_storage");
    layout_name = PyUnicode_InternFromString("_layout");
    return storage_name && layout_name ? PyModule_AddFunctions(module, functions) : -1;
}
