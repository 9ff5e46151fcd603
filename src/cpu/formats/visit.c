#include "cpu/formats/visit.h"

#include <stdlib.h>

#include "cpu/common/gather.h"
#include "cpu/threads/threads.h"
#include "error/fail.h"

/* Rows gathered at once from a strided source: a whole cache line of a transposed one. */
#define GATHERED_ROWS 32
#define WEIGHTS_PER_RANGE 65536

typedef struct row_walk {
    const tmm_operand *weight;
    int64_t k, element_bytes, gathered_rows;
    char *copies; /* One for each worker; NULL if the rows can be read in place. */
    tmm_row_visitor *visit;
    void *context;
} row_walk;

static void visit_range(void *context, int64_t begin, int64_t end, int32_t worker) {
    const row_walk *const walk = context;
    const tmm_operand *const weight = walk->weight;
    const int64_t row_bytes = walk->k * walk->element_bytes;
    for (int64_t first = begin; first < end; first += walk->gathered_rows) {
        const int64_t rows = min64(walk->gathered_rows, end - first);
        const char *values = weight->data;
        int64_t stride = walk->k > 0 ? weight->row_stride * walk->element_bytes : 0;
        if (stride != 0) values += first * stride;
        if (walk->copies) {
            char *const copy = walk->copies + worker * walk->gathered_rows * row_bytes;
            gather(copy, walk->k, values, weight->row_stride, weight->column_stride, rows, walk->k,
                   walk->element_bytes);
            values = copy;
            stride = row_bytes;
        }
        for (int64_t i = 0; i < rows; i++) {
            walk->visit(walk->context, first + i, stride != 0 ? values + i * stride : values);
        }
    }
}

tmm_status tmm_visit_rows(const tmm_operand *weight, int64_t n, int64_t k, tmm_row_visitor *visit,
                          void *context, tmm_error *err) {
    if (n == 0) return TMM_OK;
    const int64_t grain = max64(GATHERED_ROWS, WEIGHTS_PER_RANGE / max64(k, 1));
    const int32_t threads = (int32_t)min64(tmm_thread_count(), max64(n / grain, 1));
    row_walk walk = {
        weight, k,      (int64_t)tmm_dtype_size(weight->dtype), min64(GATHERED_ROWS, n), NULL,
        visit,  context};
    if (weight->column_stride != 1 && k > 1) {
        const int64_t bytes = threads * walk.gathered_rows * k * walk.element_bytes;
        walk.copies = malloc((size_t)bytes);
        if (!walk.copies) return TMM_FAIL(err, OUT_OF_MEMORY, bytes, "rows of the weight");
    }
    tmm_parallel_for(threads, n, grain, visit_range, &walk);
    free(walk.copies);
    return TMM_OK;
}

uint16_t tmm_largest_finite(const uint16_t *values, int64_t count, tmm_dtype dtype) {
    const int16_t infinity = dtype == TMM_BF16 ? 0x7F80 : 0x7C00;
    int16_t largest = 0;
    for (int64_t j = 0; j < count; j++) {
        const int16_t magnitude = (int16_t)(values[j] & 0x7FFF);
        const int16_t finite = (int16_t)(magnitude < infinity ? magnitude : 0);
        largest = (int16_t)(finite > largest ? finite : largest);
    }
    return (uint16_t)largest;
}
