/* The operations of thinmm.decoder, one at a time. */
#include "decoder/operations.h"
#include "decoder_reader.h"
#include "torch_state.h"

#define WITHOUT_THE_GIL(status, call)                \
    do {                                             \
        PyThreadState *thread = PyEval_SaveThread(); \
        (status) = (call);                           \
        PyEval_RestoreThread(thread);                \
    } while (0)

/* `given`, or for None a new array. It is the last operand. */
static const tmm_py_array *add_out(tmm_py_reader *reader, PyObject *given, tmm_dtype dtype,
                                   int32_t ndim, const int64_t *shape) {
    if (PyErr_Occurred()) return NULL;
    return given == Py_None ? tmm_py_add_result(&reader->operands, dtype, ndim, shape)
                            : tmm_py_add_operand(&reader->operands, given, "out");
}

static int note_write(const tmm_py_array *array) {
    return array->framework == TMM_PY_TORCH ? tmm_py_note_torch_write(array->object) : 0;
}

/* Ends a call, after a failure too. `out` is NULL if an exception is set. */
static PyObject *finish(tmm_py_reader *reader, const tmm_py_array *out, tmm_status status,
                        const tmm_error *err) {
    PyObject *result = NULL;
    if (out && status != TMM_OK) {
        tmm_py_raise(err);
    } else if (out && tmm_py_settle(&reader->operands) == 0 && note_write(out) == 0) {
        result = tmm_py_finish(out);
    }
    tmm_py_end(&reader->operands);
    Py_XDECREF(reader->kept);
    return result;
}

static PyObject *rescale(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *x_object, *norm, *scale, *cap, *factors, *residual, *out_object;
    if (!PyArg_UnpackTuple(arguments, "rescale", 7, 7, &x_object, &norm, &scale, &cap, &factors,
                           &residual, &out_object)) {
        return NULL;
    }
    tmm_py_reader reader = {0};
    const tmm_tensor *x = tmm_py_read_array(&reader, x_object, "x");
    const tmm_rescale_options options = {
        .struct_size = sizeof options,
        .norm = tmm_py_read_rms(&reader, norm, "norm"),
        .scale = tmm_py_read_factor(scale, "scale"),
        .cap = tmm_py_read_factor(cap, "cap"),
        .factors = tmm_py_read_optional(&reader, factors, "factors"),
        .residual = tmm_py_read_optional(&reader, residual, "residual"),
        .stream = reader.operands.stream};
    const tmm_py_array *out = x ? add_out(&reader, out_object, x->dtype, x->ndim, x->shape) : NULL;
    tmm_error err;
    tmm_status status = TMM_OK;
    if (out) WITHOUT_THE_GIL(status, tmm_rescale(&out->tensor, x, &options, &err));
    return finish(&reader, out, status, &err);
}

static PyObject *embed(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *tokens_object, *table_object, *scale_object, *dtype_object;
    if (!PyArg_UnpackTuple(arguments, "embed", 4, 4, &tokens_object, &table_object, &scale_object,
                           &dtype_object)) {
        return NULL;
    }
    tmm_py_reader reader = {.kept = PyList_New(0)};
    const tmm_tensor *tokens = tmm_py_read_array(&reader, tokens_object, "tokens");
    const tmm_projection table = tmm_py_read_weight(&reader, table_object, "table");
    const float scale = tmm_py_read_factor(scale_object, "scale");
    tmm_error err;
    int64_t size[2] = {0};
    if (!PyErr_Occurred() && tmm_projection_size(size, &table, "table", &err) != TMM_OK) {
        tmm_py_raise(&err);
    }
    const tmm_py_array *out = NULL;
    if (!PyErr_Occurred()) {
        tmm_dtype dtype = table.packed ? table.packed->dtype : table.plain->dtype;
        if (dtype_object != Py_None) dtype = tmm_py_dtype(dtype_object, "dtype");
        out = add_out(&reader, Py_None, dtype, 2, (int64_t[]){tmm_element_count(tokens), size[1]});
    }
    tmm_status status = TMM_OK;
    void *stream = reader.operands.stream;
    if (out) WITHOUT_THE_GIL(status, tmm_embed(&out->tensor, &table, tokens, scale, stream, &err));
    return finish(&reader, out, status, &err);
}

static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    enum {
        Q,
        K,
        V,
        KEYS,
        VALUES,
        LENGTHS,
        ARRAYS,
        ATTENTION = ARRAYS,
        STARTS,
        POSITIONS,
        OUT,
        STATIC_CACHE,
        ALL
    };
    static const char *const names[ARRAYS] = {"q", "k", "v", "keys", "values", "lengths"};
    if (count != ALL) {
        PyErr_BadArgument();
        return NULL;
    }
    tmm_py_reader reader = {0};
    const tmm_tensor *arrays[ARRAYS];
    for (int i = 0; i < ARRAYS; i++) arrays[i] = tmm_py_read_array(&reader, arguments[i], names[i]);
    const tmm_attention attention = tmm_py_read_attention(&reader, arguments[ATTENTION]);
    tmm_attend_options options = {
        .struct_size = sizeof options,
        .sequences = {arrays[LENGTHS], tmm_py_read_optional(&reader, arguments[STARTS], "starts"),
                      tmm_py_read_optional(&reader, arguments[POSITIONS], "positions")},
        .cache = {arrays[KEYS], arrays[VALUES]},
        .flags = arguments[STATIC_CACHE] == Py_True ? TMM_STATIC_CACHE : 0,
        .stream = reader.operands.stream};
    const tmm_tensor *q = arrays[Q], *k = arrays[K];
    tmm_error err;
    if (!PyErr_Occurred() && tmm_attend_workspace(&options.workspace_bytes, q, k, &err) != TMM_OK) {
        tmm_py_raise(&err);
    }
    if (!PyErr_Occurred() && options.workspace_bytes) {
        options.workspace = tmm_py_add_workspace(&reader.operands, options.workspace_bytes);
    }
    const tmm_py_array *out =
        q ? add_out(&reader, arguments[OUT], q->dtype, q->ndim, q->shape) : NULL;
    tmm_status status = TMM_OK;
    if (out) {
        WITHOUT_THE_GIL(status,
                        tmm_attend(&out->tensor, q, k, arrays[V], &attention, &options, &err));
    }
    for (int i = KEYS; out && status == TMM_OK && i <= VALUES; i++) {
        if (note_write(&reader.operands.arrays[i]) < 0) out = NULL;
    }
    return finish(&reader, out, status, &err);
}

int tmm_py_add_decoder(PyObject *module) {
    static PyMethodDef functions[] = {
        {"rescale", rescale, METH_VARARGS, NULL},
        {"embed", embed, METH_VARARGS, NULL},
        {"attend", (PyCFunction)(void (*)(void))attend, METH_FASTCALL, NULL},
        {0}};
    return PyModule_AddFunctions(module, functions) < 0 ? -1 : tmm_py_add_step(module);
}
