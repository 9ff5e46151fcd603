#include "gemm_arguments.h"

#include "options.h"
#include "packed.h"

static int read_flags(uint32_t *flags, PyObject *const *arguments) {
    static const struct {
        int argument;
        const char *name;
        uint32_t if_false, if_true;
    } switches[] = {{TMM_PY_STATIC_WEIGHT, "static_weight", 0, TMM_STATIC_WEIGHT},
                    {TMM_PY_BATCH_INVARIANT, "batch_invariant", 0, TMM_BATCH_INVARIANT},
                    {TMM_PY_PDL, "pdl", TMM_NO_PDL, 0}};
    for (size_t i = 0; i < sizeof switches / sizeof switches[0]; i++) {
        const int truth = tmm_py_read_switch(switches[i].name, arguments[switches[i].argument]);
        if (truth < 0) return -1;
        *flags |= truth ? switches[i].if_true : switches[i].if_false;
    }
    return 0;
}

int tmm_py_read_gemm_options(tmm_gemm_options *options, PyObject *const *arguments) {
    if (tmm_py_read_activation(&options->activation, options->activation_constants,
                               arguments[TMM_PY_ACTIVATION],
                               arguments[TMM_PY_ACTIVATION_CONSTANTS]) < 0 ||
        tmm_py_read_gate(&options->gate, arguments[TMM_PY_GATE]) < 0) {
        return -1;
    }
    if (tmm_py_read_float(&options->norm_eps, "norm_eps", arguments[TMM_PY_NORM_EPS]) < 0 ||
        tmm_py_read_float(&options->norm_offset, "norm_offset", arguments[TMM_PY_NORM_OFFSET]) <
            0) {
        return -1;
    }
    PyObject *tactic = arguments[TMM_PY_TACTIC];
    if (tactic != Py_None) {
        options->tactic = tmm_py_text_of(tactic);
        if (!options->tactic)
            return tmm_py_refuse_option("tactic", tactic, "None or a tactic's name");
    }
    return read_flags(&options->flags, arguments);
}

static int read_optional(const tmm_tensor **tensor, tmm_py_call *self, PyObject *object,
                         const char *name) {
    if (object == Py_None) return 0;
    const tmm_py_array *array = tmm_py_add_operand(&self->operands, object, name);
    if (!array) return -1;
    *tensor = &array->tensor;
    return 0;
}

static int read_weight(tmm_py_call *self, PyObject *object) {
    tmm_call *call = &self->call;
    if (tmm_py_is_packed(object)) {
        if (call->is_matmul) {
            TMM_PY_FAIL(MATMUL_PACKED);
            return -1;
        }
        call->packed = &self->packed;
        return tmm_py_add_packed(&self->operands, &self->packed, object, "weight") ? 0 : -1;
    }
    const tmm_py_array *weight = tmm_py_add_operand(&self->operands, object, tmm_weight_name(call));
    if (!weight) return -1;
    call->weight = &weight->tensor;
    /* The caller's promise does not cover a copy that is still being made. */
    if (weight->copied_because) call->options.flags &= ~(uint32_t)TMM_STATIC_WEIGHT;
    return 0;
}

static int read_arrays(tmm_py_call *self, PyObject *const *arguments) {
    tmm_call *call = &self->call;
    const tmm_py_array *x =
        tmm_py_add_operand(&self->operands, arguments[TMM_PY_X], tmm_x_name(call));
    if (!x) return -1;
    call->x = &x->tensor;
    call->options.stream = self->operands.stream;
    if (read_weight(self, arguments[TMM_PY_WEIGHT]) < 0 ||
        read_optional(&call->options.bias, self, arguments[TMM_PY_BIAS], "bias") < 0 ||
        read_optional(&call->options.norm, self, arguments[TMM_PY_NORM], "norm") < 0 ||
        read_optional(&call->options.residual, self, arguments[TMM_PY_RESIDUAL], "residual") < 0) {
        return -1;
    }
    if (arguments[TMM_PY_OUT] == Py_None) return 0;
    self->out = tmm_py_add_operand(&self->operands, arguments[TMM_PY_OUT], "out");
    return self->out ? 0 : -1;
}

static tmm_status check_call(tmm_py_call *self, tmm_dtype out_dtype, tmm_error *err) {
    TMM_TRY(tmm_check_inputs(&self->call, err));
    self->result_dtype = out_dtype ? out_dtype : self->call.x->dtype;
    if (out_dtype && self->out && self->out->tensor.dtype != out_dtype) {
        return TMM_FAIL(err, OUT_DTYPE_CONFLICT, tmm_dtype_name(self->out->tensor.dtype),
                        tmm_dtype_name(out_dtype));
    }
    return tmm_check_wide(tmm_leader_of(&self->call), self->result_dtype, "out_dtype", err);
}

int tmm_py_read_call(tmm_py_call *self, PyObject *const *arguments, bool is_matmul) {
    tmm_py_begin(&self->operands);
    self->call = (tmm_call){.is_matmul = is_matmul};
    self->out = NULL;
    if (tmm_py_read_gemm_options(&self->call.options, arguments) < 0 ||
        read_arrays(self, arguments) < 0) {
        return -1;
    }
    tmm_dtype out_dtype = TMM_DTYPE_NONE;
    if (arguments[TMM_PY_OUT_DTYPE] != Py_None) {
        out_dtype = tmm_py_dtype(arguments[TMM_PY_OUT_DTYPE], "out_dtype");
        if (!out_dtype) return -1;
    }
    tmm_error err;
    if (check_call(self, out_dtype, &err) == TMM_OK) return 0;
    tmm_py_raise(&err);
    return -1;
}
