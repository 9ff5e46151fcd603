/* Bringing the arrays of one call onto one stream, and handing them back. */
#include "array.h"
#include "streams.h"

static bool is_guest(const tmm_py_operands *operands, const tmm_py_array *array) {
    const tmm_py_array *leader = &operands->arrays[0];
    return array->framework != leader->framework && array->tensor.device.type == TMM_CUDA &&
           tmm_same_device(array->tensor.device, leader->tensor.device);
}

/* Under mx.grad an array does have values, and the result would quietly get no gradient. */
static int refuse_mlx_gradient(PyObject *object, const char *name) {
    PyObject *checked = PyObject_CallMethod(tmm_py_adapter_of(TMM_PY_MLX)->module,
                                            "refuse_gradient", "Os", object, name);
    Py_XDECREF(checked);
    return checked ? 0 : -1;
}

static tmm_py_array *add(tmm_py_operands *operands, PyObject *object, const char *name,
                         bool is_ours) {
    assert(operands->count < TMM_PY_MAX_OPERANDS);
    tmm_py_array *array = &operands->arrays[operands->count];
    const int borrowed = is_ours ? tmm_py_borrow_new(array, object, name)
                                 : tmm_py_borrow(array, object, name, false);
    if (borrowed < 0) return NULL;
    if (array->framework == TMM_PY_MLX && refuse_mlx_gradient(object, name) < 0) {
        tmm_py_release(array);
        return NULL;
    }
    /* A write behind MLX's back would also change the results that it has yet to compute. */
    if (array->framework == TMM_PY_MLX || array->copied_because) {
        array->tensor.flags |= TMM_TENSOR_READ_ONLY;
    }
    if (operands->count++ == 0) {
        return tmm_py_current_stream(array, &operands->stream) < 0 ? NULL : array;
    }
    return is_guest(operands, array) && tmm_py_wait_for_array(operands->stream, array) < 0 ? NULL
                                                                                           : array;
}

tmm_py_array *tmm_py_add_operand(tmm_py_operands *operands, PyObject *object, const char *name) {
    return add(operands, object, name, false);
}

tmm_py_array *tmm_py_add_storage(tmm_py_operands *operands, PyObject *object, const char *name) {
    return add(operands, object, name, true);
}

tmm_py_array *tmm_py_add_result(tmm_py_operands *operands, tmm_dtype dtype, int32_t ndim,
                                const int64_t *shape) {
    assert(operands->count > 0 && operands->count < TMM_PY_MAX_OPERANDS && ndim <= TMM_MAX_DIMS);
    const tmm_py_array *leader = &operands->arrays[0];
    tmm_tensor prototype = {.device = leader->tensor.device, .dtype = dtype, .ndim = ndim};
    for (int32_t i = 0; i < ndim; i++) prototype.shape[i] = shape[i];
    tmm_py_array *array = &operands->arrays[operands->count];
    if (tmm_py_allocate(array, leader->framework, &prototype, leader) < 0) return NULL;
    operands->count++;
    return array;
}

void *tmm_py_add_workspace(tmm_py_operands *operands, int64_t bytes) {
    const tmm_py_array *array = tmm_py_add_result(operands, TMM_U8, 1, &bytes);
    return array ? array->tensor.data : NULL;
}

int tmm_py_settle(const tmm_py_operands *operands) {
    for (int i = 0; i < operands->count; i++) {
        const tmm_py_array *array = &operands->arrays[i];
        const bool is_jax = array->framework == TMM_PY_JAX;
        if ((is_guest(operands, array) || (i == 0 && is_jax)) &&
            tmm_py_return_array(array, operands->stream) < 0) {
            return -1;
        }
    }
    return 0;
}
