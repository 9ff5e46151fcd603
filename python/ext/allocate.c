/* New arrays. JAX and MLX offer no empty array to write into, so theirs start as host memory. */
#include <string.h>

#include "array.h"
#include "lend.h"
#include "ndarray.h"
#include "tensor/sharing.h"

static PyObject *tuple_of(PyObject *first, const int64_t *values, int32_t count) {
    const int32_t start = first ? 1 : 0;
    PyObject *tuple = PyTuple_New(start + count);
    if (tuple && first) PyTuple_SetItem(tuple, 0, Py_NewRef(first));
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, start + i, value) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *shape_tuple(const tmm_tensor *tensor, PyObject *first) {
    return tuple_of(first, tensor->shape, tensor->ndim);
}

/* The adapter's empty_on_gpu takes no device. Returns -1 for an exception. */
static int is_on_current_gpu(const tmm_py_adapter *torch, tmm_device device) {
    if (device.type != TMM_CUDA || torch->empty_on_gpu == Py_None || torch->current_gpu == Py_None)
        return 0;
    static int32_t gpu_count = -1;
    if (gpu_count < 0) gpu_count = tmm_device_count(TMM_CUDA);
    if (gpu_count == 1) return device.index == 0; /* No other can be current. */
    PyObject *current = PyObject_CallNoArgs(torch->current_gpu);
    if (!current) return -1;
    const long index = PyLong_AsLong(current);
    Py_DECREF(current);
    return index == device.index;
}

typedef struct dense_form {
    PyObject *shape, *strides; /* NULL in a place that is unused. */
    int32_t ndim;
    int64_t extents[TMM_MAX_DIMS];
} dense_form;

/* A model asks for the same few shapes again and again, and their tuples are slow to make. So the
 * last ones are kept, under the GIL. Returns NULL after an exception. */
static const dense_form *dense_form_of(const tmm_tensor *prototype) {
    enum { KEPT = 8 };
    static dense_form recent[KEPT];
    static uint32_t oldest;
    const size_t size = (size_t)prototype->ndim * sizeof *prototype->shape;
    const int32_t last = prototype->ndim - 1;
    for (const dense_form *form = recent; form < recent + KEPT; form++) {
        if (form->ndim == prototype->ndim && form->extents[last] == prototype->shape[last] &&
            memcmp(form->extents, prototype->shape, size) == 0) {
            return form;
        }
    }
    tmm_tensor dense = {.ndim = prototype->ndim};
    memcpy(dense.shape, prototype->shape, size);
    tmm_set_contiguous_strides(&dense);
    dense_form made = {.shape = shape_tuple(&dense, NULL), .ndim = dense.ndim};
    made.strides = made.shape ? tuple_of(NULL, dense.strides, dense.ndim) : NULL;
    if (!made.strides) {
        Py_XDECREF(made.shape);
        return NULL;
    }
    memcpy(made.extents, dense.shape, size);
    dense_form *place = &recent[oldest++ % KEPT];
    Py_XDECREF(place->shape);
    Py_XDECREF(place->strides);
    *place = made;
    return place;
}

/* The prototype has at least one dimension. */
static PyObject *new_strided(PyObject *empty, const tmm_tensor *prototype, PyObject *dtype) {
    const dense_form *form = dense_form_of(prototype);
    if (!form) return NULL;
    /* Held, in case the call lets another thread replace the form. */
    PyObject *shape = Py_NewRef(form->shape), *strides = Py_NewRef(form->strides);
    PyObject *tensor = PyObject_CallFunctionObjArgs(empty, shape, strides, dtype, NULL);
    Py_DECREF(shape);
    Py_DECREF(strides);
    return tensor;
}

/* like.new_empty(*shape) is PyTorch's quickest public way to an ordinary tensor. */
static PyObject *new_torch_tensor(const tmm_tensor *prototype, PyObject *dtype,
                                  const tmm_py_array *like) {
    const tmm_py_adapter *torch = tmm_py_adapter_of(TMM_PY_TORCH);
    const int current = is_on_current_gpu(torch, prototype->device);
    if (current) return current < 0 ? NULL : new_strided(torch->empty_on_gpu, prototype, dtype);
    if (prototype->device.type == TMM_CPU && torch->empty_on_cpu != Py_None)
        return new_strided(torch->empty_on_cpu, prototype, dtype);
    PyObject *options = NULL;
    if (prototype->dtype != like->tensor.dtype) {
        options = Py_BuildValue("{sO}", "dtype", dtype);
        if (!options) return NULL;
    }
    PyObject *arguments = shape_tuple(prototype, like->object);
    PyObject *tensor = arguments ? PyObject_Call(torch->new_empty, arguments, options) : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(options);
    return tensor;
}

static PyObject *new_array(tmm_py_framework framework, const tmm_tensor *prototype, PyObject *dtype,
                           const tmm_py_array *like) {
    if (framework == TMM_PY_TORCH && like && prototype->ndim) {
        return new_torch_tensor(prototype, dtype, like);
    }
    const int index = prototype->device.type == TMM_CPU ? -1 : prototype->device.index;
    return PyObject_CallMethod(tmm_py_adapter_of(framework)->module, "empty", "NOi",
                               shape_tuple(prototype, NULL), dtype, index);
}

/* Sets the array's object and owner, and returns the address of its elements. */
static char *new_host_memory(tmm_py_array *array, const tmm_tensor *prototype) {
    if (array->framework == TMM_PY_NUMPY) {
        PyObject *dtype = tmm_py_adapter_of(TMM_PY_NUMPY)->dtypes[prototype->dtype];
        array->object = tmm_py_new_ndarray(prototype, dtype);
        array->owner = Py_XNewRef(array->object);
        return array->object ? ((tmm_py_ndarray *)array->object)->data : NULL;
    }
    const int64_t bytes = tmm_byte_count(prototype);
    if (bytes >= PY_SSIZE_T_MAX - TMM_JAX_ALIGNMENT) return NULL;
    array->object = NULL;
    array->owner = PyBytes_FromStringAndSize(NULL, bytes + TMM_JAX_ALIGNMENT);
    if (!array->owner) return NULL;
    char *start = PyBytes_AsString(array->owner);
    return start + (-(uintptr_t)start % TMM_JAX_ALIGNMENT);
}

int tmm_py_allocate_on_host(tmm_py_array *array, tmm_py_framework framework,
                            const tmm_tensor *prototype) {
    array->framework = framework;
    array->copied_because = NULL;
    tmm_tensor *tensor = &array->tensor;
    tensor->data = new_host_memory(array, prototype);
    if (!tensor->data) {
        PyErr_Clear();
        TMM_PY_FAIL(OUT_OF_MEMORY, tmm_byte_count(prototype), "the result");
        return -1;
    }
    tensor->device = (tmm_device){TMM_CPU, 0};
    tensor->dtype = prototype->dtype;
    tensor->ndim = prototype->ndim;
    tensor->flags = 0;
    for (int32_t i = 0; i < tensor->ndim; i++) tensor->shape[i] = prototype->shape[i];
    tmm_set_contiguous_strides(tensor);
    return 0;
}

int tmm_py_allocate(tmm_py_array *array, tmm_py_framework framework, const tmm_tensor *prototype,
                    const tmm_py_array *like) {
    tmm_error err;
    if (tmm_check_shape(prototype, "the result", &err) != TMM_OK) {
        tmm_py_raise(&err);
        return -1;
    }
    PyObject *dtype = tmm_py_dtype_object(framework, prototype->dtype);
    if (!dtype) return -1;
    if (prototype->device.type == TMM_CPU && framework != TMM_PY_TORCH) {
        return tmm_py_allocate_on_host(array, framework, prototype);
    }
    PyObject *object = new_array(framework, prototype, dtype, like);
    if (!object) {
        tmm_py_explain_allocation_failure(tmm_byte_count(prototype));
        return -1;
    }
    const int borrowed = tmm_py_borrow_new(array, object, "the result");
    Py_DECREF(object);
    array->tensor.flags = 0; /* No one else has seen it yet, so even JAX's may be written. */
    return borrowed;
}

PyObject *tmm_py_finish(const tmm_py_array *array) {
    if (array->object) return Py_NewRef(array->object);
    return array->framework == TMM_PY_MLX ? tmm_py_lend_to_mlx(array, Py_None)
                                          : tmm_py_lend(array, array->framework);
}
