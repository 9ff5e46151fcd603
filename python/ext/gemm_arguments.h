/* The arguments of thinmm.linear and thinmm.matmul, which reach the extension by position. */
#ifndef TMM_PY_GEMM_ARGUMENTS_H
#define TMM_PY_GEMM_ARGUMENTS_H

#include "array.h"
#include "gemm/call.h"

/* In the order of thinmm._options.Call. */
enum {
    TMM_PY_X,
    TMM_PY_WEIGHT,
    TMM_PY_BIAS,
    TMM_PY_RESIDUAL,
    TMM_PY_OUT,
    TMM_PY_OUT_DTYPE,
    TMM_PY_ACTIVATION,
    TMM_PY_GATE,
    TMM_PY_STATIC_WEIGHT,
    TMM_PY_BATCH_INVARIANT,
    TMM_PY_PDL,
    TMM_PY_TACTIC,
    TMM_PY_NORM,
    TMM_PY_NORM_EPS,
    TMM_PY_NORM_OFFSET,
    TMM_PY_ACTIVATION_CONSTANTS,
    TMM_PY_GEMM_ARGUMENTS
};

typedef struct tmm_py_call {
    tmm_call call;
    tmm_py_operands operands;
    tmm_weight packed;
    const tmm_py_array *out; /* NULL if the caller gave none. */
    tmm_dtype result_dtype;
} tmm_py_call;

/* Reads all but the arrays and out_dtype into zeroed `options`. Returns 0, or -1 with an exception
 * set. */
int tmm_py_read_gemm_options(tmm_gemm_options *options, PyObject *const *arguments);

/* Borrows the arrays and checks the inputs. Returns 0, or -1 with an exception set; either way the
 * caller ends `operands`. */
int tmm_py_read_call(tmm_py_call *self, PyObject *const *arguments, bool is_matmul);

#endif
