/* Reading each framework's array as a tensor, by the cheapest way that it offers. */
#include "array.h"
#include "capsule.h"
#include "ndarray.h"

/* What reading an array may find, besides -1 for an exception. */
enum { READ = 0, FRACTIONAL_STRIDES, LAZY_SIGN };

static int raise_unless_ok(tmm_status status, const tmm_error *err) {
    if (status == TMM_OK) return READ;
    tmm_py_raise(err);
    return -1;
}

static int set_ndim(tmm_tensor *tensor, Py_ssize_t ndim, const char *name) {
    if (ndim > TMM_MAX_DIMS) {
        TMM_PY_FAIL(TOO_MANY_DIMENSIONS, name, (int64_t)ndim);
        return -1;
    }
    tensor->ndim = (int32_t)ndim;
    return 0;
}

static int finish_byte_strides(tmm_tensor *tensor, const char *name) {
    const int64_t item_size = (int64_t)tmm_dtype_size(tensor->dtype); /* A power of two. */
    bool empty = false;
    bool fractional = false;
    for (int32_t i = 0; i < tensor->ndim; i++) {
        empty |= tensor->shape[i] == 0;
        fractional |= tensor->shape[i] > 1 && tensor->strides[i] & (item_size - 1);
        tensor->strides[i] >>= __builtin_ctzll((uint64_t)item_size);
    }
    if (fractional && !empty) return FRACTIONAL_STRIDES;
    tmm_error err;
    return raise_unless_ok(tmm_check_tensor(tensor, name, &err), &err);
}

static int read_numpy(tmm_tensor *tensor, PyObject *object, const char *name) {
    const tmm_py_ndarray *source = (const tmm_py_ndarray *)object;
    tensor->dtype = tmm_py_dtype(source->descr, name);
    if (tensor->dtype == TMM_DTYPE_NONE || set_ndim(tensor, source->nd, name) < 0) return -1;
    tensor->data = source->data;
    tensor->device = (tmm_device){TMM_CPU, 0};
    tensor->flags = source->flags & TMM_NPY_WRITEABLE ? 0 : TMM_TENSOR_READ_ONLY;
    for (int32_t i = 0; i < tensor->ndim; i++) {
        tensor->shape[i] = source->dimensions[i];
        tensor->strides[i] = source->strides[i];
    }
    return finish_byte_strides(tensor, name);
}

static int parse_description(tmm_tensor *tensor, PyObject *description, const char *name) {
    unsigned long long address = 0;
    int device_type = 0;
    PyObject *dtype = NULL;
    PyObject *shape = NULL;
    PyObject *strides = NULL;
    if (!PyArg_ParseTuple(description, "K(ii)OO!O!", &address, &device_type, &tensor->device.index,
                          &dtype, &PyTuple_Type, &shape, &PyTuple_Type, &strides) ||
        set_ndim(tensor, PyTuple_Size(shape), name) < 0) {
        return -1;
    }
    tensor->data = (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
    tensor->device.type = (tmm_device_type)device_type;
    tensor->flags = 0;
    tensor->dtype = tmm_py_dtype(dtype, name);
    for (int32_t i = 0; i < tensor->ndim && !PyErr_Occurred(); i++) {
        tensor->shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
        tensor->strides[i] = PyLong_AsLongLong(PyTuple_GetItem(strides, i));
    }
    return PyErr_Occurred() ? -1 : finish_byte_strides(tensor, name);
}

static int read_description(tmm_tensor *tensor, const tmm_py_adapter *adapter, PyObject *object,
                            const char *name) {
    PyObject *description = PyObject_CallMethod(adapter->module, "describe", "Os", object, name);
    if (!description) return -1;
    const int found = parse_description(tensor, description, name);
    Py_DECREF(description);
    return found;
}

static bool exchange_tensor(tmm_tensor *tensor, const tmm_py_adapter *adapter, PyObject *object,
                            const char *name) {
    tmm_dl_tensor source;
    return adapter->exchange &&
           adapter->exchange->dltensor_from_py_object_no_sync(object, &source) == 0 &&
           tmm_dl_import(tensor, &source, name, NULL) == TMM_OK;
}

/* A view whose storage has been freed shows its offset as its address. No offset reaches a
 * terabyte, and most memory lies above that, which spares asking. */
static bool lost_its_storage(const tmm_tensor *tensor, const tmm_py_adapter *adapter,
                             PyObject *object) {
    const uint64_t address = (uintptr_t)tensor->data;
    if (address >> 40 || !tmm_element_count(tensor)) return false;
    PyObject *offset = PyObject_CallFunctionObjArgs(adapter->storage_offset, object, NULL);
    const uint64_t elements = offset ? PyLong_AsUnsignedLongLong(offset) : 0;
    Py_XDECREF(offset);
    return PyErr_Occurred() || elements * tmm_dtype_size(tensor->dtype) == address;
}

static int read_torch(tmm_tensor *tensor, const tmm_py_adapter *adapter, PyObject *object,
                      const char *name) {
    if (!exchange_tensor(tensor, adapter, object, name) ||
        lost_its_storage(tensor, adapter, object)) {
        PyErr_Clear(); /* The adapter knows better words for whatever is wrong. */
        const int found = read_description(tensor, adapter, object, name);
        if (found != READ) return found;
    }
    PyObject *lazy = PyObject_CallFunctionObjArgs(adapter->is_neg, object, NULL);
    if (lazy == Py_False && (tensor->dtype == TMM_C64 || tensor->dtype == TMM_C128)) {
        Py_DECREF(lazy);
        lazy = PyObject_CallMethod(object, "is_conj", NULL);
    }
    if (!lazy) return -1;
    const int found = lazy == Py_True ? LAZY_SIGN : READ;
    Py_DECREF(lazy);
    return found;
}

/* Steals `capsule`, which may be NULL after a failure. */
static int read_capsule(tmm_py_array *array, PyObject *capsule, const char *name) {
    PyObject *owner = capsule ? tmm_py_take_capsule(&array->tensor, capsule, name) : NULL;
    Py_XDECREF(capsule);
    if (!owner) return -1;
    Py_DECREF(array->owner);
    array->owner = owner;
    if (array->framework == TMM_PY_JAX) array->tensor.flags |= TMM_TENSOR_READ_ONLY;
    return READ;
}

/* The adapter's Python code runs only after a failure, which it may put in better words. */
static PyObject *export_capsule(const tmm_py_adapter *adapter, PyObject *object, const char *name) {
    PyObject *capsule = PyObject_CallFunctionObjArgs(adapter->to_dlpack, object, NULL);
    if (capsule) return capsule;
    PyObject *type = NULL;
    PyObject *cause = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &cause, &traceback);
    PyErr_NormalizeException(&type, &cause, &traceback);
    if (traceback) PyException_SetTraceback(cause, traceback);
    Py_XDECREF(traceback);
    Py_XDECREF(type);
    return PyObject_CallMethod(adapter->module, "raise_refusal", "OsN", object, name, cause);
}

static int read_array(tmm_py_array *array, PyObject *object, const char *name) {
    array->object = Py_NewRef(object);
    array->owner = Py_NewRef(object);
    if (array->framework == TMM_PY_OTHER) {
        return read_capsule(array, tmm_py_request_capsule(object, name), name);
    }
    const tmm_py_adapter *adapter = tmm_py_adapter_of(array->framework);
    if (!adapter) return -1;
    switch (array->framework) {
        case TMM_PY_TORCH:
            return read_torch(&array->tensor, adapter, object, name);
        case TMM_PY_NUMPY:
            return read_numpy(&array->tensor, object, name);
        case TMM_PY_CUPY:
            return read_description(&array->tensor, adapter, object, name);
        default:
            return read_capsule(array, export_capsule(adapter, object, name), name);
    }
}

int tmm_py_borrow_copy(tmm_py_array *array, PyObject *object, tmm_py_framework framework,
                       const char *name) {
    PyObject *copy =
        PyObject_CallMethod(tmm_py_adapter_of(framework)->module, "contiguous_copy", "(O)", object);
    if (!copy) return -1;
    array->framework = framework;
    array->copied_because = NULL;
    const int found = read_array(array, copy, name);
    Py_DECREF(copy);
    if (found == READ) return 0;
    tmm_py_release(array);
    return -1;
}

int tmm_py_borrow(tmm_py_array *array, PyObject *object, const char *name, bool any_dlpack) {
    const int framework = tmm_py_framework_of(object, name);
    if (framework < 0) return -1;
    if (framework == TMM_PY_OTHER && !any_dlpack) {
        tmm_py_refuse_non_array(object, name);
        return -1;
    }
    array->framework = (tmm_py_framework)framework;
    array->copied_because = NULL;
    const int found = read_array(array, object, name);
    if (found == READ) return 0;
    tmm_py_release(array);
    if (found < 0 || tmm_py_borrow_copy(array, object, array->framework, name) < 0) return -1;
    array->copied_because = found == LAZY_SIGN ? "it is a lazily negated or conjugated view"
                                               : "its strides are not whole elements";
    return 0;
}

int tmm_py_borrow_new(tmm_py_array *array, PyObject *object, const char *name) {
    const int framework = tmm_py_framework_of(object, name);
    if (framework < 0) return -1;
    const tmm_py_adapter *torch = framework == TMM_PY_TORCH ? tmm_py_adapter_of(framework) : NULL;
    if (!torch || !exchange_tensor(&array->tensor, torch, object, name) ||
        lost_its_storage(&array->tensor, torch, object)) {
        PyErr_Clear();
        return tmm_py_borrow(array, object, name, false);
    }
    array->framework = TMM_PY_TORCH;
    array->copied_because = NULL;
    array->object = Py_NewRef(object);
    array->owner = Py_NewRef(object);
    return 0;
}

int tmm_py_current_stream(const tmm_py_array *array, void **stream) {
    *stream = NULL;
    const tmm_device device = array->tensor.device;
    if (device.type != TMM_CUDA) return 0;
    if (array->framework != TMM_PY_TORCH && array->framework != TMM_PY_CUPY) return 0;
    const tmm_py_adapter *adapter = tmm_py_adapter_of(array->framework);
    if (adapter->exchange) {
        return adapter->exchange->current_work_stream(TMM_CUDA, device.index, stream);
    }
    PyObject *handle = PyObject_CallMethod(adapter->module, "current_stream", "i", device.index);
    if (!handle) return -1;
    *stream = PyLong_AsVoidPtr(handle);
    Py_DECREF(handle);
    return PyErr_Occurred() ? -1 : 0;
}
