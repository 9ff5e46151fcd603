/* Packing: the choice of format, the walk over the source's rows, and the tiled format. */
#include <stdlib.h>

#include "cpu/common/gather.h"
#include "cpu/formats/packed.h"
#include "cpu/threads/threads.h"
#include "error/fail.h"

/* Rows gathered at once from a strided source: a whole cache line of a transposed one. */
#define BAND_ROWS 32
#define WEIGHTS_PER_RANGE 65536

typedef struct row_walk {
    const tmm_operand *weight;
    int64_t k, element_bytes, band_rows;
    char *bands; /* One for each worker; NULL if the rows can be read in place. */
    tmm_row_visitor *visit;
    void *context;
} row_walk;

static void visit_range(void *context, int64_t begin, int64_t end, int32_t worker) {
    const row_walk *const walk = context;
    const tmm_operand *const weight = walk->weight;
    const int64_t row_bytes = walk->k * walk->element_bytes;
    for (int64_t first = begin; first < end; first += walk->band_rows) {
        const int64_t rows = min64(walk->band_rows, end - first);
        const char *values = weight->data;
        int64_t stride = walk->k > 0 ? weight->row_stride * walk->element_bytes : 0;
        if (stride != 0) values += first * stride;
        if (walk->bands) {
            char *const band = walk->bands + worker * walk->band_rows * row_bytes;
            gather(band, walk->k, values, weight->row_stride, weight->column_stride, rows, walk->k,
                   walk->element_bytes);
            values = band;
            stride = row_bytes;
        }
        for (int64_t i = 0; i < rows; i++) {
            walk->visit(walk->context, first + i, stride != 0 ? values + i * stride : values);
        }
    }
}

tmm_status tmm_visit_rows(const tmm_weight *packed, const tmm_operand *weight,
                          tmm_row_visitor *visit, void *context, tmm_error *err) {
    if (packed->n == 0) return TMM_OK;
    const int64_t grain = max64(BAND_ROWS, WEIGHTS_PER_RANGE / max64(packed->k, 1));
    const int32_t threads = (int32_t)min64(tmm_thread_count(), max64(packed->n / grain, 1));
    row_walk walk = {weight,
                     packed->k,
                     (int64_t)tmm_dtype_size(weight->dtype),
                     min64(BAND_ROWS, packed->n),
                     NULL,
                     visit,
                     context};
    if (weight->column_stride != 1 && packed->k > 1) {
        const int64_t bytes = threads * walk.band_rows * packed->k * walk.element_bytes;
        walk.bands = malloc((size_t)bytes);
        if (!walk.bands) return TMM_FAIL(err, OUT_OF_MEMORY, bytes, "rows of the weight");
    }
    tmm_parallel_for(threads, packed->n, grain, visit_range, &walk);
    free(walk.bands);
    return TMM_OK;
}

static void write_tiled_row(void *context, int64_t row, const void *values) {
    const tmm_weight *const packed = context;
    const int64_t row_bytes = layout_of(packed).row_bytes;
    const int64_t used = packed->k * (int64_t)sizeof(uint16_t);
    memcpy(packed_at(packed, row * row_bytes), values, (size_t)used);
    memset(packed_at(packed, row * row_bytes + used), 0, (size_t)(row_bytes - used));
}

int64_t tmm_cpu_packed_min_bytes(const tmm_weight *packed) { return layout_of(packed).min_bytes; }

tmm_status tmm_cpu_pack_plan(tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    if (packed->format == TMM_FORMAT_LOSSLESS)
        TMM_TRY(tmm_plan_lossless(packed, &source->weight, err));
    if (packed->format != TMM_FORMAT_LOSSLESS) packed->nbytes = layout_of(packed).min_bytes;
    return TMM_OK;
}

tmm_status tmm_cpu_pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    if (layout_of(packed).min_bytes == 0) return TMM_OK;
    if (packed->format == TMM_FORMAT_LOSSLESS)
        return tmm_pack_lossless(packed, &source->weight, err);
    if (packed->format == TMM_FORMAT_FP8) return tmm_pack_fp8(packed, source, err);
    tmm_weight target = *packed;
    return tmm_visit_rows(packed, &source->weight, write_tiled_row, &target, err);
}
