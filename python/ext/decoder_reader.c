#include "decoder_reader.h"

#include <stdio.h>
#include <string.h>

#include "experts.h"
#include "options.h"
#include "packed.h"

void *tmm_py_keep_memory(tmm_py_reader *self, size_t bytes) {
    if (PyErr_Occurred()) return NULL;
    PyObject *block = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes + 1);
    const bool is_kept = block && PyList_Append(self->kept, block) == 0;
    void *memory = is_kept ? memset(PyByteArray_AsString(block), 0, bytes) : NULL;
    Py_XDECREF(block);
    return memory;
}

static const void *keep_copy(tmm_py_reader *self, const void *value, size_t bytes) {
    void *memory = tmm_py_keep_memory(self, bytes);
    return memory ? memcpy(memory, value, bytes) : NULL;
}

/* Moves the last operand to `kept`. The first stays too, since it gives the others their stream. */
static const tmm_tensor *keep_array(tmm_py_reader *self, tmm_py_array *array) {
    if (!array || !self->kept) return array ? &array->tensor : NULL;
    const bool is_held = (!array->object || PyList_Append(self->kept, array->object) == 0) &&
                         (!array->owner || PyList_Append(self->kept, array->owner) == 0);
    const tmm_tensor *tensor = is_held ? keep_copy(self, &array->tensor, sizeof *tensor) : NULL;
    if (self->operands.count > 1) tmm_py_release(&self->operands.arrays[--self->operands.count]);
    return tensor;
}

const tmm_tensor *tmm_py_read_array(tmm_py_reader *self, PyObject *object, const char *name) {
    if (PyErr_Occurred()) return NULL;
    return keep_array(self, tmm_py_add_operand(&self->operands, object, name));
}

const tmm_tensor *tmm_py_read_optional(tmm_py_reader *self, PyObject *object, const char *name) {
    return object == Py_None ? NULL : tmm_py_read_array(self, object, name);
}

/* A thinmm.decoder record of this kind, or None. Records are tuples, so their fields are borrowed.
 */
static bool is_record(PyObject *object, const char *kind, const char *name) {
    if (PyErr_Occurred() || object == Py_None) return false;
    PyObject *records = PyImport_ImportModule("thinmm._decoder_records");
    PyObject *type = records ? PyObject_GetAttrString(records, kind) : NULL;
    const bool is_one = type && Py_TYPE(object) == (PyTypeObject *)type;
    if (type && !is_one) {
        char expected[48];
        (void)snprintf(expected, sizeof expected, "a thinmm.decoder.%s", kind);
        (void)tmm_py_refuse_option(name, object, expected);
    }
    Py_XDECREF(type);
    Py_XDECREF(records);
    return is_one;
}

static PyObject *field(PyObject *record, const char *name) {
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttrString(record, name);
    if (!value) return Py_None;
    Py_DECREF(value);
    return value;
}

static float read_number(PyObject *value, const char *name) {
    float number = 0;
    if (!PyErr_Occurred()) (void)tmm_py_read_float(&number, name, value);
    return number;
}

/* In C, zero stands for the default, so a zero that is meant cannot be passed on. */
float tmm_py_read_factor(PyObject *value, const char *name) {
    if (value == Py_None) return 0;
    const float factor = read_number(value, name);
    if (factor == 0 && !PyErr_Occurred()) {
        (void)tmm_py_refuse_option(name, value, "None, or a number other than 0");
    }
    return factor;
}

static int32_t read_count(PyObject *value, const char *name) {
    if (PyErr_Occurred()) return 0;
    const long long count = PyBool_Check(value) ? -1 : PyLong_AsLongLong(value);
    if (count > 0 && count <= INT32_MAX) return (int32_t)count;
    (void)tmm_py_refuse_option(name, value, "a whole number from 1 to 2**31 - 1");
    return 0;
}

static bool read_truth(PyObject *value, const char *name) {
    return !PyErr_Occurred() && tmm_py_read_switch(name, value) > 0;
}

/* A field and its name, as the readers take them. */
#define FIELD(record, name) field(record, #name), #name

tmm_rms tmm_py_read_rms(tmm_py_reader *self, PyObject *norm, const char *name) {
    if (!is_record(norm, "Norm", name)) return (tmm_rms){0};
    return (tmm_rms){tmm_py_read_array(self, field(norm, "weight"), name),
                     read_number(FIELD(norm, eps)), read_number(FIELD(norm, offset))};
}

tmm_attention tmm_py_read_attention(tmm_py_reader *self, PyObject *attention) {
    if (!is_record(attention, "Attention", "attention")) {
        return (tmm_attention){.struct_size = sizeof(tmm_attention)};
    }
    return (tmm_attention){
        .struct_size = sizeof(tmm_attention),
        .q_norm = tmm_py_read_rms(self, FIELD(attention, q_norm)),
        .k_norm = tmm_py_read_rms(self, FIELD(attention, k_norm)),
        .frequencies = tmm_py_read_optional(self, FIELD(attention, frequencies)),
        .rotary_scale = tmm_py_read_factor(FIELD(attention, rotary_scale)),
        .adjacent_pairs = read_truth(FIELD(attention, adjacent_pairs)),
        .scale = tmm_py_read_factor(FIELD(attention, scale)),
        .cap = tmm_py_read_factor(FIELD(attention, cap)),
        .window = field(attention, "window") == Py_None ? 0 : read_count(FIELD(attention, window)),
        .sinks = tmm_py_read_optional(self, FIELD(attention, sinks))};
}

tmm_projection tmm_py_read_weight(tmm_py_reader *self, PyObject *weight, const char *name) {
    if (!tmm_py_is_packed(weight)) {
        return (tmm_projection){.plain = tmm_py_read_array(self, weight, name)};
    }
    tmm_weight *packed = tmm_py_keep_memory(self, sizeof *packed);
    if (packed) (void)keep_array(self, tmm_py_add_packed(&self->operands, packed, weight, name));
    return (tmm_projection){.packed = packed};
}

static tmm_projection read_linear(tmm_py_reader *self, PyObject *linear, const char *name) {
    if (!is_record(linear, "Linear", name)) return (tmm_projection){0};
    tmm_projection projection = tmm_py_read_weight(self, field(linear, "weight"), name);
    projection.bias = tmm_py_read_optional(self, FIELD(linear, bias));
    return projection;
}

PyObject *tmm_py_read_items(PyObject *items, const char *name, Py_ssize_t count,
                            const char *expected) {
    if (PyErr_Occurred()) return NULL;
    const bool is_sequence = PyList_CheckExact(items) || PyTuple_CheckExact(items);
    if (is_sequence && (count < 0 || PySequence_Size(items) == count))
        return PySequence_Tuple(items);
    (void)tmm_py_refuse_option(name, items, expected);
    return NULL;
}

/* One Linear with all the rows, or a tuple of `count` with a part each. */
static void read_linears(tmm_py_reader *self, tmm_projection *parts, Py_ssize_t count,
                         PyObject *linears, const char *name) {
    if (!PyTuple_CheckExact(linears)) {
        parts[0] = read_linear(self, linears, name);
        return;
    }
    PyObject *items = tmm_py_read_items(linears, name, count, "one Linear, or one for each part");
    for (Py_ssize_t i = 0; items && i < count; i++) {
        parts[i] = read_linear(self, PyTuple_GetItem(items, i), name);
    }
    Py_XDECREF(items);
}

static const tmm_route_options *read_routing(tmm_py_reader *self, int32_t *top_k,
                                             PyObject *experts) {
    PyObject *const arguments[TMM_PY_ROUTE_ARGUMENTS] = {
        [TMM_PY_ROUTE_TOP_K] = field(experts, "top_k"),
        [TMM_PY_ROUTE_SCORE] = field(experts, "score"),
        [TMM_PY_ROUTE_RENORMALIZE] = field(experts, "renormalize"),
        [TMM_PY_ROUTE_GROUPS] = field(experts, "groups"),
        [TMM_PY_ROUTE_TOP_GROUPS] = field(experts, "top_groups"),
        [TMM_PY_ROUTE_GROUP_SCORE] = field(experts, "group_score"),
        [TMM_PY_ROUTE_SCALE] = field(experts, "scale"),
        [TMM_PY_ROUTE_PDL] = Py_True};
    tmm_route_options options = {.struct_size = sizeof options};
    if (PyErr_Occurred() || tmm_py_read_route_options(&options, top_k, arguments) < 0) return NULL;
    options.correction = tmm_py_read_optional(self, FIELD(experts, correction));
    return keep_copy(self, &options, sizeof options);
}

static void read_experts(tmm_py_reader *self, tmm_layer *layer, PyObject *experts) {
    if (!is_record(experts, "Experts", "experts")) return;
    layer->routing = read_routing(self, &layer->top_k, experts);
    layer->router = read_linear(self, FIELD(experts, router));
    layer->experts_gate_up = read_linear(self, FIELD(experts, gate_up));
    layer->experts_down = read_linear(self, FIELD(experts, down));
    tmm_experts_options options = {.struct_size = sizeof options};
    if (PyErr_Occurred() || tmm_py_read_gate(&options.gate, field(experts, "gate")) < 0) return;
    (void)tmm_py_read_activation(&options.activation, options.activation_constants,
                                 field(experts, "activation"),
                                 field(experts, "activation_constants"));
    layer->experts = keep_copy(self, &options, sizeof options);
}

static const tmm_layer *read_layer(tmm_py_reader *self, PyObject *record) {
    if (!is_record(record, "Layer", "a layer")) return NULL;
    const tmm_attention attention = tmm_py_read_attention(self, field(record, "attention"));
    tmm_layer layer = {
        .struct_size = sizeof layer,
        .attention_norm = tmm_py_read_rms(self, FIELD(record, attention_norm)),
        .attention_out_norm = tmm_py_read_rms(self, FIELD(record, attention_out_norm)),
        .mlp_norm = tmm_py_read_rms(self, FIELD(record, mlp_norm)),
        .mlp_out_norm = tmm_py_read_rms(self, FIELD(record, mlp_out_norm)),
        .residual_scale = tmm_py_read_factor(FIELD(record, residual_scale)),
        .heads = read_count(FIELD(record, heads)),
        .kv_heads = read_count(FIELD(record, kv_heads)),
        .head_dim = read_count(FIELD(record, head_dim)),
        .attention = keep_copy(self, &attention, sizeof attention),
        .output = read_linear(self, FIELD(record, output)),
        .down = read_linear(self, FIELD(record, down))};
    read_linears(self, layer.qkv, 3, FIELD(record, qkv));
    read_linears(self, layer.gate_up, 2, FIELD(record, gate_up));
    read_experts(self, &layer, field(record, "experts"));
    float constants[TMM_MAX_CONSTANTS];
    if (PyErr_Occurred()) return NULL;
    (void)tmm_py_read_activation(&layer.activation, constants, field(record, "activation"),
                                 Py_None);
    return keep_copy(self, &layer, sizeof layer);
}

tmm_decoder tmm_py_read_decoder(tmm_py_reader *self, PyObject *record) {
    if (record == Py_None && !PyErr_Occurred()) {
        (void)tmm_py_refuse_option("decoder", record, "a thinmm.decoder.Decoder");
    }
    if (!is_record(record, "Decoder", "decoder")) return (tmm_decoder){0};
    tmm_decoder decoder = {.struct_size = sizeof decoder,
                           .embedding_scale = tmm_py_read_factor(FIELD(record, embedding_scale)),
                           .norm = tmm_py_read_rms(self, FIELD(record, norm)),
                           .head = read_linear(self, FIELD(record, head)),
                           .logit_scale = tmm_py_read_factor(FIELD(record, logit_scale)),
                           .logit_cap = tmm_py_read_factor(FIELD(record, logit_cap))};
    if (field(record, "embedding") != Py_None) {
        decoder.embedding = tmm_py_read_weight(self, FIELD(record, embedding));
    }
    PyObject *items =
        tmm_py_read_items(FIELD(record, layers), -1, "a list of thinmm.decoder.Layer");
    decoder.layer_count = items ? (int32_t)PyTuple_Size(items) : 0;
    const tmm_layer **layers =
        (const tmm_layer **)tmm_py_keep_memory(self, sizeof(void *) * (size_t)decoder.layer_count);
    for (int32_t i = 0; layers && i < decoder.layer_count; i++) {
        layers[i] = read_layer(self, PyTuple_GetItem(items, i));
    }
    Py_XDECREF(items);
    decoder.layers = layers;
    return decoder;
}
