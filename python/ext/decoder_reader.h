/* Reading the records of thinmm.decoder into the structs of thinmm/decoder.h.
 *
 * A failure sets a Python exception, after which every function here does nothing and gives zeros.
 * So a caller reads all that it needs, and asks PyErr_Occurred once.
 */
#ifndef TMM_PY_DECODER_READER_H
#define TMM_PY_DECODER_READER_H

#include "array.h"

typedef struct tmm_py_reader {
    tmm_py_operands operands;
    /* If set, a list that receives the arrays and the structs, so that they outlast the call. There
     * is then no limit on their number. */
    PyObject *kept;
} tmm_py_reader;

/* Zeroed memory that lasts as long as `kept`. */
void *tmm_py_keep_memory(tmm_py_reader *self, size_t bytes);

const tmm_tensor *tmm_py_read_array(tmm_py_reader *self, PyObject *object, const char *name);

/* These take None too, for the C default. */
const tmm_tensor *tmm_py_read_optional(tmm_py_reader *self, PyObject *object, const char *name);
float tmm_py_read_factor(PyObject *value, const char *name);
tmm_rms tmm_py_read_rms(tmm_py_reader *self, PyObject *norm, const char *name);
tmm_attention tmm_py_read_attention(tmm_py_reader *self, PyObject *attention);

/* These need `kept`. */
tmm_projection tmm_py_read_weight(tmm_py_reader *self, PyObject *weight, const char *name);
tmm_decoder tmm_py_read_decoder(tmm_py_reader *self, PyObject *record);

/* Returns a new tuple of the items of a list or tuple, of which there must be `count` if that is
 * not negative. `expected` completes "pass ...". */
PyObject *tmm_py_read_items(PyObject *items, const char *name, Py_ssize_t count,
                            const char *expected);

int tmm_py_add_step(PyObject *module);

#endif
