/* thinmm.decoder.Step: a tmm_step in a capsule, with all that it points to. */
#include "decoder_reader.h"
#include "tuning.h"

static const char capsule_name[] = "thinmm.decoder.Step";

typedef struct held_step {
    tmm_step *step;
    int32_t layer_count;
    tmm_py_array hidden; /* Its framework's current stream is the step's. */
    PyObject *kept, *caches;
} held_step;

static void free_step(held_step *self) {
    tmm_step_destroy(self->step);
    tmm_py_release(&self->hidden);
    Py_XDECREF(self->kept);
    Py_XDECREF(self->caches);
    PyMem_Free(self);
}

static void free_capsule(PyObject *capsule) {
    free_step(PyCapsule_GetPointer(capsule, capsule_name));
}

static void build(held_step *self, tmm_py_reader *reader, tmm_decoder *decoder,
                  tmm_step_buffers *buffers) {
    PyObject *tuning = tmm_py_hold_tuning(&decoder->tuning);
    const bool is_kept = tuning && PyList_Append(reader->kept, tuning) == 0;
    Py_XDECREF(tuning);
    if (!is_kept) return;
    tmm_error err;
    if (tmm_step_workspace(&buffers->workspace_bytes, decoder, buffers, &err) != TMM_OK) {
        tmm_py_raise(&err);
        return;
    }
    const tmm_py_array *room =
        tmm_py_add_result(&reader->operands, TMM_U8, 1, &buffers->workspace_bytes);
    if (!room || PyList_Append(reader->kept, room->owner) < 0) return;
    buffers->workspace = room->tensor.data;
    /* With the GIL, so that no other Python thread waits for the device, which CUDA forbids while a
     * graph is being recorded. */
    if (tmm_step_create(&self->step, decoder, buffers, &err) != TMM_OK) tmm_py_raise(&err);
    self->layer_count = decoder->layer_count;
}

static PyObject *step_create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *record, *hidden, *lengths, *starts, *positions, *tokens, *logits;
    if (!PyArg_UnpackTuple(arguments, "step_create", 7, 7, &record, &hidden, &lengths, &starts,
                           &positions, &tokens, &logits)) {
        return NULL;
    }
    held_step *self = PyMem_Calloc(1, sizeof *self);
    if (!self) return PyErr_NoMemory();
    tmm_py_reader reader = {.kept = self->kept = PyList_New(0)};
    const tmm_tensor *first = tmm_py_read_array(&reader, hidden, "hidden");
    tmm_step_buffers buffers = {
        .struct_size = sizeof buffers,
        .tokens = tmm_py_read_optional(&reader, tokens, "tokens"),
        .hidden = first,
        .logits = tmm_py_read_optional(&reader, logits, "logits"),
        .sequences = {tmm_py_read_array(&reader, lengths, "lengths"),
                      tmm_py_read_optional(&reader, starts, "starts"),
                      tmm_py_read_optional(&reader, positions, "positions")}};
    tmm_decoder decoder = tmm_py_read_decoder(&reader, record);
    if (!PyErr_Occurred()) build(self, &reader, &decoder, &buffers);
    if (!PyErr_Occurred()) (void)tmm_py_borrow(&self->hidden, hidden, "hidden", false);
    tmm_py_end(&reader.operands);
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(self, capsule_name, free_capsule);
    if (!capsule) free_step(self);
    return capsule;
}

static const tmm_cache *read_caches(tmm_py_reader *reader, PyObject *given, int32_t count) {
    const char *const expected = "a pair of keys and values for each layer";
    PyObject *pairs = tmm_py_read_items(given, "caches", count, expected);
    tmm_cache *caches = tmm_py_keep_memory(reader, sizeof *caches * (size_t)count);
    for (int32_t i = 0; caches && i < count; i++) {
        PyObject *pair = tmm_py_read_items(PyTuple_GetItem(pairs, i), "a cache", 2, expected);
        if (!pair) break;
        caches[i].keys = tmm_py_read_array(reader, PyTuple_GetItem(pair, 0), "keys");
        caches[i].values = tmm_py_read_array(reader, PyTuple_GetItem(pair, 1), "values");
        Py_DECREF(pair);
    }
    Py_XDECREF(pairs);
    return caches;
}

static PyObject *step_attach(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *given;
    if (!PyArg_UnpackTuple(arguments, "step_attach", 2, 2, &capsule, &given)) return NULL;
    held_step *self = PyCapsule_GetPointer(capsule, capsule_name);
    if (!self) return NULL;
    tmm_py_reader reader = {.kept = PyList_New(0)};
    (void)tmm_py_read_array(&reader, self->hidden.object, "hidden");
    const tmm_cache *caches =
        given == Py_None ? NULL : read_caches(&reader, given, self->layer_count);
    tmm_error err;
    if (!PyErr_Occurred() &&
        tmm_step_attach(self->step, caches, reader.operands.stream, &err) != TMM_OK) {
        tmm_py_raise(&err);
    }
    tmm_py_end(&reader.operands);
    const bool has_failed = PyErr_Occurred();
    PyObject *dropped = has_failed ? reader.kept : self->caches;
    if (!has_failed) self->caches = reader.kept;
    Py_XDECREF(dropped);
    return has_failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *step_run(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const held_step *self = PyCapsule_GetPointer(capsule, capsule_name);
    void *stream = NULL;
    if (!self || tmm_py_current_stream(&self->hidden, &stream) < 0) return NULL;
    tmm_error err;
    PyThreadState *thread = PyEval_SaveThread();
    const tmm_status status = tmm_step_run(self->step, stream, &err);
    PyEval_RestoreThread(thread);
    return status == TMM_OK ? Py_NewRef(Py_None) : tmm_py_raise(&err);
}

int tmm_py_add_step(PyObject *module) {
    static PyMethodDef functions[] = {{"step_create", step_create, METH_VARARGS, NULL},
                                      {"step_attach", step_attach, METH_VARARGS, NULL},
                                      {"step_run", step_run, METH_O, NULL},
                                      {0}};
    return PyModule_AddFunctions(module, functions);
}
