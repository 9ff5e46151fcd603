/* The arrays of every framework, as tensors.
 *
 * A function that works on arrays does this, holding the GIL except for the work itself:
 *
 *     tmm_py_operands operands;
 *     tmm_py_begin(&operands);
 *     x = tmm_py_add_operand(&operands, x_object, "x");    // The first leads.
 *     weight = tmm_py_add_operand(&operands, weight_object, "weight");
 *     out = tmm_py_add_result(&operands, dtype, ndim, shape);
 *     ... queue work on operands.stream ...
 *     result = tmm_py_settle(&operands) < 0 ? NULL : tmm_py_finish(out);
 *     tmm_py_end(&operands);                               // On every path.
 *
 * Every function that returns NULL or -1 has set a Python exception.
 */
#ifndef TMM_PY_ARRAY_H
#define TMM_PY_ARRAY_H

#include "frameworks.h"

typedef struct tmm_py_array {
    tmm_tensor tensor; /* Passes tmm_check_tensor. Entries past ndim are not initialised. */
    tmm_py_framework framework;
    PyObject *object; /* NULL for a result that tmm_py_finish has yet to hand to its framework. */
    PyObject *owner;  /* Keeps the memory alive. */
    /* Why `tensor` shows a copy made just now (a negated view, say), or NULL. */
    const char *copied_because;
} tmm_py_array;

/* Does not look at requires_grad. Waits for a JAX or MLX array to be computed. Objects of no
 * framework are taken only if `any_dlpack`. A failure leaves nothing to release. */
int tmm_py_borrow(tmm_py_array *array, PyObject *object, const char *name, bool any_dlpack);

/* The same, but quicker, for an array that thinmm allocated and so is no lazy view. */
int tmm_py_borrow_new(tmm_py_array *array, PyObject *object, const char *name);

/* Has the object's framework, which is not MLX, make a row-major copy, and borrows that. */
int tmm_py_borrow_copy(tmm_py_array *array, PyObject *object, tmm_py_framework framework,
                       const char *name);

/* Makes an uninitialised row-major array on the CPU or a CUDA device. `like` is optional, and
 * is an array of that framework and device that spares looking them up. */
int tmm_py_allocate(tmm_py_array *array, tmm_py_framework framework, const tmm_tensor *prototype,
                    const tmm_py_array *like);

/* As above, on the CPU, for a prototype whose shape and dtype have been checked. For PyTorch it is
 * quicker, but gives a tensor that cannot be resized. */
int tmm_py_allocate_on_host(tmm_py_array *array, tmm_py_framework framework,
                            const tmm_tensor *prototype);

/* Returns a new reference to the array's Python object, once its values are written or queued.
 * For MLX that may be a copy. */
PyObject *tmm_py_finish(const tmm_py_array *array);

static inline void tmm_py_release(tmm_py_array *array) {
    Py_CLEAR(array->object);
    Py_CLEAR(array->owner);
}

/* The framework's current stream for the array's device: NULL on the CPU and for JAX. */
int tmm_py_current_stream(const tmm_py_array *array, void **stream);

enum { TMM_PY_MAX_OPERANDS = 16 };

/* The arrays of one call. The first gives results their framework and device, and work its stream.
 */
typedef struct tmm_py_operands {
    int count;
    void *stream;
    tmm_py_array arrays[TMM_PY_MAX_OPERANDS];
} tmm_py_operands;

static inline void tmm_py_begin(tmm_py_operands *operands) {
    operands->count = 0;
    operands->stream = NULL;
}

/* Borrows an array and makes the call's stream wait for it. What must not be written in place
 * (JAX, MLX, a copy) is flagged TMM_TENSOR_READ_ONLY. */
tmm_py_array *tmm_py_add_operand(tmm_py_operands *operands, PyObject *object, const char *name);

/* The same for memory that thinmm allocated earlier, as tmm_py_borrow_new takes. */
tmm_py_array *tmm_py_add_storage(tmm_py_operands *operands, PyObject *object, const char *name);

tmm_py_array *tmm_py_add_result(tmm_py_operands *operands, tmm_dtype dtype, int32_t ndim,
                                const int64_t *shape);

/* Adds scratch memory on the call's device, which lasts until the work queued now has ended. */
void *tmm_py_add_workspace(tmm_py_operands *operands, int64_t bytes);

/* Makes other frameworks wait for the work just queued, before they reuse or read its arrays. */
int tmm_py_settle(const tmm_py_operands *operands);

static inline void tmm_py_end(tmm_py_operands *operands) {
    while (operands->count) tmm_py_release(&operands->arrays[--operands->count]);
}

#endif
