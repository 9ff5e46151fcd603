#include "options.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "tensor/layout.h"

int tmm_py_refuse_option(const char *name, PyObject *value, const char *choices) {
    PyErr_Clear();
    PyObject *shown = PyObject_Repr(value);
    const char *text = shown ? PyUnicode_AsUTF8AndSize(shown, NULL) : NULL;
    char shortened[80];
    (void)snprintf(shortened, sizeof shortened, "%s", text ? text : "this object");
    Py_XDECREF(shown);
    TMM_PY_FAIL(OPTION_VALUE, name, shortened, choices);
    return -1;
}

const char *tmm_py_text_of(PyObject *object) {
    Py_ssize_t length = 0;
    const char *text = PyUnicode_AsUTF8AndSize(object, &length);
    if (!text) PyErr_Clear();
    return text && strlen(text) == (size_t)length ? text : NULL;
}

int tmm_py_read_switch(const char *name, PyObject *value) {
    if (value == Py_True) return 1;
    if (value == Py_False || value == Py_None) return 0;
    const bool is_number =
        PyNumber_Check(value) && !PyFloat_Check(value) && !PyObject_HasAttrString(value, "__len__");
    const int truth = is_number ? PyObject_IsTrue(value) : -1;
    return truth < 0 ? tmm_py_refuse_option(name, value, "True or False") : truth;
}

int tmm_py_read_float(float *number, const char *name, PyObject *value) {
    const double wide = PyFloat_AsDouble(value);
    if (PyBool_Check(value) || (wide == -1 && PyErr_Occurred())) {
        return tmm_py_refuse_option(name, value, "a number");
    }
    *number = (float)wide;
    return 0;
}

/* Returns 0 for None, the place of the value in `names`, or -1 with an exception set. */
static int read_choice(PyObject *value, const char *option, const char *const *names, int count) {
    if (value == Py_None) return 0;
    const char *text = tmm_py_text_of(value);
    for (int i = 1; text && i < count; i++) {
        if (strcmp(text, names[i]) == 0) return i;
    }
    char choices[sizeof(tmm_text) + 8];
    (void)snprintf(choices, sizeof choices, "None, %s",
                   tmm_choices_text(names + 1, count - 1, "'").text);
    return tmm_py_refuse_option(option, value, choices);
}

static int read_constant(float *constant, PyObject *value) {
    static const char name[] = "an activation constant";
    if (value == Py_None) return 0;
    if (tmm_py_read_float(constant, name, value) < 0) return -1;
    /* To the library, 0 would mean the default. */
    return *constant == 0 ? tmm_py_refuse_option(name, value, "a finite number above 0") : 0;
}

static int read_constants(float constants[TMM_MAX_CONSTANTS], PyObject *given) {
    for (int i = 0; i < TMM_MAX_CONSTANTS; i++) constants[i] = 0;
    if (given == Py_None) return 0;
    if (!PyTuple_Check(given) && !PyList_Check(given)) return read_constant(constants, given);
    const Py_ssize_t count = PySequence_Size(given);
    if (count > TMM_MAX_CONSTANTS) {
        return tmm_py_refuse_option("activation_constants", given, "at most two numbers");
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *value = PySequence_GetItem(given, i);
        const int status = value ? read_constant(&constants[i], value) : -1;
        Py_XDECREF(value);
        if (status < 0) return -1;
    }
    return 0;
}

int tmm_py_read_activation(tmm_activation *activation, float constants[TMM_MAX_CONSTANTS],
                           PyObject *name, PyObject *given_constants) {
    const int found = read_choice(name, "activation", tmm_activation_names, TMM_ACTIVATION_COUNT);
    if (found < 0) return -1;
    *activation = (tmm_activation)found;
    return read_constants(constants, given_constants);
}

int tmm_py_read_gate(tmm_gate *gate, PyObject *name) {
    const int found = read_choice(name, "gate", tmm_gate_names, TMM_GATE_COUNT);
    if (found < 0) return -1;
    *gate = (tmm_gate)found;
    return 0;
}

/* Maps the name of each activation to the defaults of its constants. */
static PyObject *activations(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *all = PyDict_New();
    for (int i = 1; all && i < TMM_ACTIVATION_COUNT; i++) {
        static const char *const forms[] = {"()", "(f)", "(ff)"};
        const float *usual = tmm_usual_constants[i];
        PyObject *constants =
            Py_BuildValue(forms[(usual[0] != 0) + (usual[1] != 0)], usual[0], usual[1]);
        if (!constants || PyDict_SetItemString(all, tmm_activation_names[i], constants) < 0) {
            Py_CLEAR(all);
        }
        Py_XDECREF(constants);
    }
    return all;
}

static PyObject *read_switch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name = NULL;
    PyObject *value = NULL;
    if (!PyArg_ParseTuple(arguments, "sO", &name, &value)) return NULL;
    const int truth = tmm_py_read_switch(name, value);
    return truth < 0 ? NULL : PyBool_FromLong(truth);
}

int tmm_py_add_options(PyObject *module) {
    static PyMethodDef functions[] = {{"read_switch", read_switch, METH_VARARGS, NULL},
                                      {"activations", activations, METH_NOARGS, NULL},
                                      {0}};
    return PyModule_AddFunctions(module, functions);
}
