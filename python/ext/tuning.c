/* The C library keeps no table of its own; the one that Python loaded lives here. */
#include "tuning.h"

#include <string.h>

#include "options.h"
#include "tensor/layout.h"

/* A capsule, or None. NULL until the user or the environment has had a say. */
static PyObject *table_in_use;

PyObject *tmm_py_hold_tuning(const tmm_tuning **tuning) {
    if (!table_in_use) {
        table_in_use = Py_NewRef(Py_None);
        PyObject *module = PyImport_ImportModule("thinmm._tuning");
        PyObject *done = module ? PyObject_CallMethod(module, "load_from_environment", NULL) : NULL;
        Py_XDECREF(module);
        if (!done) return NULL;
        Py_DECREF(done);
    }
    *tuning = table_in_use == Py_None ? NULL : PyCapsule_GetPointer(table_in_use, NULL);
    return Py_NewRef(table_in_use);
}

static void free_table(PyObject *capsule) { tmm_tuning_free(PyCapsule_GetPointer(capsule, NULL)); }

static PyObject *encode_path(PyObject *path) {
    PyObject *encoded = NULL;
    if (PyUnicode_FSConverter(path, (void *)&encoded)) return encoded;
    tmm_py_refuse_option("path", path, "a file's name, as a str or a Path");
    return NULL;
}

static PyObject *read_table(PyObject *path) {
    PyObject *encoded = encode_path(path);
    if (!encoded) return NULL;
    const char *path_bytes = PyBytes_AsString(encoded);
    tmm_tuning *tuning = NULL;
    tmm_error err;
    PyThreadState *thread = PyEval_SaveThread();
    const tmm_status status = tmm_tuning_load(&tuning, path_bytes, &err);
    PyEval_RestoreThread(thread);
    Py_DECREF(encoded);
    if (status != TMM_OK) return tmm_py_raise(&err);
    PyObject *capsule = PyCapsule_New(tuning, NULL, free_table);
    if (!capsule) tmm_tuning_free(tuning);
    return capsule;
}

/* Returns how many of the file's lines were skipped. */
static PyObject *load_tuning(PyObject *Py_UNUSED(module), PyObject *path) {
    PyObject *table = path == Py_None ? Py_NewRef(Py_None) : read_table(path);
    if (!table) return NULL;
    PyObject *previous = table_in_use;
    table_in_use = table;
    const int32_t skipped =
        tmm_tuning_skipped(table == Py_None ? NULL : PyCapsule_GetPointer(table, NULL));
    Py_XDECREF(previous);
    return PyLong_FromLong(skipped);
}

static tmm_status create_for(tmm_tuning **tuning, const char *device_name, tmm_error *err) {
    if (strcmp(device_name, "cpu") == 0) {
        return tmm_tuning_create(tuning, (tmm_device){TMM_CPU, 0}, err);
    }
    for (tmm_device gpu = {TMM_CUDA, 0}; gpu.index < tmm_device_count(TMM_CUDA); gpu.index++) {
        if (strcmp(device_name, tmm_device_text(gpu).text) == 0) {
            return tmm_tuning_create(tuning, gpu, err);
        }
    }
    return TMM_FAIL(err, UNKNOWN_DEVICE, "the plan", device_name);
}

static PyObject *fill_and_save(tmm_tuning *tuning, PyObject *choices, const char *path) {
    tmm_error err;
    for (Py_ssize_t i = 0; i < PyList_Size(choices); i++) {
        const char *key = NULL;
        PyObject *name = NULL;
        if (!PyArg_ParseTuple(PyList_GetItem(choices, i), "sO", &key, &name)) return NULL;
        const char *tactic = name == Py_None ? "None" : tmm_py_text_of(name);
        if (!tactic) {
            tmm_py_refuse_option("a choice's tactic", name, "a name from its plan");
            return NULL;
        }
        if (tmm_tuning_set(tuning, key, tactic, &err) != TMM_OK) return tmm_py_raise(&err);
    }
    if (tmm_tuning_save(tuning, path, &err) != TMM_OK) return tmm_py_raise(&err);
    Py_RETURN_NONE;
}

static PyObject *save_tuning(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *path = NULL;
    const char *device_name = NULL;
    PyObject *choices = NULL;
    if (!PyArg_ParseTuple(arguments, "OsO!", &path, &device_name, &PyList_Type, &choices)) {
        return NULL;
    }
    path = encode_path(path);
    if (!path) return NULL;
    tmm_tuning *tuning = NULL;
    tmm_error err;
    PyObject *result = create_for(&tuning, device_name, &err) == TMM_OK
                           ? fill_and_save(tuning, choices, PyBytes_AsString(path))
                           : tmm_py_raise(&err);
    tmm_tuning_free(tuning);
    Py_DECREF(path);
    return result;
}

int tmm_py_add_tuning(PyObject *module) {
    static PyMethodDef functions[] = {
        {"load_tuning", load_tuning, METH_O, NULL},
        {"save_tuning", save_tuning, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
