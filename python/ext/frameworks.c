#include "frameworks.h"

#include "ndarray.h"

/* Classes can be made in a loop, and the cache keeps each alive. */
enum { MAX_CACHED_CLASSES = 256 };

static const char *const names[] = {"torch", "numpy", "mlx", "jax", "cupy", "other"};
static tmm_py_adapter adapters[TMM_PY_OTHER];

/* Numbers by key. Calls tend to repeat, so the last answer is kept at hand. */
typedef struct cache {
    PyObject *numbers, *last_key;
    int last_number;
} cache;

static cache framework_by_class, framework_by_name, dtype_by_object;

const char *tmm_py_framework_name(tmm_py_framework framework) { return names[framework]; }

PyObject *tmm_py_ask_package(const char *function_name, PyObject *arguments) {
    PyObject *package = arguments ? PyImport_ImportModule("thinmm._frameworks") : NULL;
    PyObject *function = package ? PyObject_GetAttrString(package, function_name) : NULL;
    PyObject *answer = function ? PyObject_CallObject(function, arguments) : NULL;
    Py_XDECREF(function);
    Py_XDECREF(package);
    Py_XDECREF(arguments);
    return answer;
}

/* Returns the number cached for `key`, or -1 without an exception. */
static int recall(cache *known, PyObject *key) {
    if (key == known->last_key) return known->last_number;
    PyObject *found = PyDict_GetItemWithError(known->numbers, key);
    if (!found) {
        PyErr_Clear(); /* An unhashable key is refused by the slow path, in better words. */
        return -1;
    }
    const int number = (int)PyLong_AsLong(found);
    PyObject *replaced = known->last_key;
    known->last_key = Py_NewRef(key);
    known->last_number = number;
    Py_XDECREF(replaced);
    return number;
}

/* Caches and returns the number, which it steals; -1 if that is NULL. */
static int remember(cache *known, PyObject *key, PyObject *number) {
    if (!number) return -1;
    const int value =
        PyDict_SetItem(known->numbers, key, number) < 0 ? -1 : (int)PyLong_AsLong(number);
    Py_DECREF(number);
    return value;
}

int tmm_py_framework_of(PyObject *object, const char *name) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    const int known = recall(&framework_by_class, type);
    if (known >= 0) return known;
    if (PyDict_Size(framework_by_class.numbers) >= MAX_CACHED_CLASSES)
        PyDict_Clear(framework_by_class.numbers);
    return remember(&framework_by_class, type,
                    tmm_py_ask_package("number_of_class", Py_BuildValue("(Os)", type, name)));
}

PyObject *tmm_py_refuse_non_array(PyObject *object, const char *name) {
    PyObject *type = PyType_GetName(Py_TYPE(object));
    const char *type_name = type ? PyUnicode_AsUTF8AndSize(type, NULL) : NULL;
    if (type_name) TMM_PY_FAIL(NOT_AN_ARRAY, name, type_name);
    Py_XDECREF(type);
    return NULL;
}

int tmm_py_framework_named(PyObject *name) {
    const int known = recall(&framework_by_name, name);
    if (known >= 0) return known;
    return remember(&framework_by_name, name,
                    tmm_py_ask_package("number_of_name", Py_BuildValue("(O)", name)));
}

static int load_torch_extras(tmm_py_adapter *adapter) {
    adapter->is_neg = PyObject_GetAttrString(adapter->module, "is_neg");
    if (!adapter->is_neg) return -1;
    adapter->storage_offset = PyObject_GetAttrString(adapter->module, "storage_offset");
    if (!adapter->storage_offset) return -1;
    adapter->new_empty = PyObject_GetAttrString(adapter->module, "new_empty");
    if (!adapter->new_empty) return -1;
    adapter->detach = PyObject_GetAttrString(adapter->module, "detach");
    if (!adapter->detach) return -1;
    adapter->empty_on_cpu = PyObject_GetAttrString(adapter->module, "empty_on_cpu");
    if (!adapter->empty_on_cpu) return -1;
    adapter->empty_on_gpu = PyObject_GetAttrString(adapter->module, "empty_on_gpu");
    if (!adapter->empty_on_gpu) return -1;
    adapter->current_gpu = PyObject_GetAttrString(adapter->module, "current_gpu");
    if (!adapter->current_gpu) return -1;
    PyObject *capsule = PyObject_GetAttrString(adapter->module, "EXCHANGE_TABLE");
    if (!capsule) return -1;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const tmm_dl_exchange *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        if (table->header.version.major == TMM_DL_MAJOR && table->dltensor_from_py_object_no_sync) {
            adapter->exchange = table;
        }
    }
    Py_DECREF(capsule);
    return 0;
}

const tmm_py_adapter *tmm_py_adapter_of(tmm_py_framework framework) {
    if (adapters[framework].module) return &adapters[framework];
    /* Filled aside, because the import lets other threads run. Adapters are never freed. */
    tmm_py_adapter loaded = {
        .module = tmm_py_ask_package("load", Py_BuildValue("(s)", names[framework]))};
    if (!loaded.module) return NULL;
    if (framework == TMM_PY_NUMPY) {
        if (tmm_py_load_numpy(loaded.module) < 0) return NULL;
    } else {
        loaded.from_dlpack = PyObject_GetAttrString(loaded.module, "from_dlpack");
        if (!loaded.from_dlpack) return NULL;
    }
    if (framework == TMM_PY_JAX || framework == TMM_PY_MLX) {
        loaded.to_dlpack = PyObject_GetAttrString(loaded.module, "to_dlpack");
        if (!loaded.to_dlpack) return NULL;
    }
    if (framework == TMM_PY_TORCH && load_torch_extras(&loaded) < 0) return NULL;
    PyObject *dtypes = PyObject_GetAttrString(loaded.module, "DTYPES");
    if (!dtypes) return NULL;
    for (int dtype = TMM_DTYPE_NONE + 1; dtype < TMM_DTYPE_COUNT; dtype++) {
        loaded.dtypes[dtype] =
            Py_XNewRef(PyDict_GetItemString(dtypes, tmm_dtype_name((tmm_dtype)dtype)));
    }
    Py_DECREF(dtypes);
    adapters[framework] = loaded;
    return &adapters[framework];
}

tmm_dtype tmm_py_dtype(PyObject *object, const char *name) {
    int dtype = recall(&dtype_by_object, object);
    if (dtype < 0) {
        dtype =
            remember(&dtype_by_object, object,
                     tmm_py_ask_package("number_of_dtype", Py_BuildValue("(Os)", object, name)));
    }
    return dtype < 0 ? TMM_DTYPE_NONE : (tmm_dtype)dtype;
}

PyObject *tmm_py_dtype_object(tmm_py_framework framework, tmm_dtype dtype) {
    const tmm_py_adapter *adapter = tmm_py_adapter_of(framework);
    if (!adapter) return NULL;
    if (!adapter->dtypes[dtype]) {
        return TMM_PY_FAIL(DTYPE_NOT_HELD, names[framework], tmm_dtype_name(dtype),
                           "cast the array first, or view its bits as integers");
    }
    if (framework == TMM_PY_JAX && dtype != TMM_C64 && tmm_dtype_size(dtype) >= 8) {
        PyObject *checked =
            PyObject_CallMethod(adapter->module, "require_x64", "s", tmm_dtype_name(dtype));
        if (!checked) return NULL;
        Py_DECREF(checked);
    }
    return adapter->dtypes[dtype];
}

static PyObject *dtype_numbers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *numbers = PyDict_New();
    for (int dtype = TMM_DTYPE_NONE + 1; numbers && dtype < TMM_DTYPE_COUNT; dtype++) {
        PyObject *number = PyLong_FromLong(dtype);
        if (!number ||
            PyDict_SetItemString(numbers, tmm_dtype_name((tmm_dtype)dtype), number) < 0) {
            Py_CLEAR(numbers);
        }
        Py_XDECREF(number);
    }
    return numbers;
}

int tmm_py_add_frameworks(PyObject *module) {
    static PyMethodDef functions[] = {{"dtype_numbers", dtype_numbers, METH_NOARGS, NULL}, {0}};
    framework_by_class.numbers = PyDict_New();
    framework_by_name.numbers = PyDict_New();
    dtype_by_object.numbers = PyDict_New();
    if (!framework_by_class.numbers || !framework_by_name.numbers || !dtype_by_object.numbers)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
