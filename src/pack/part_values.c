#include "pack/part_values.h"

#include <stdlib.h>

#include "error/fail.h"
#include "tensor/copy.h"

static tmm_status allocate(void **memory, int64_t bytes, tmm_error *err) {
    *memory = calloc(bytes ? (size_t)bytes : 1, 1);
    return *memory ? TMM_OK : TMM_FAIL(err, OUT_OF_MEMORY, bytes, "checking a weight's groups");
}

static void gather(void *target, const tmm_tensor *source) {
    tmm_copy copy;
    tmm_plan_copy(&copy, target, source);
    tmm_copy_blocks(&copy, 0, copy.blocks);
}

/* Makes a row-major copy on the host, which the caller frees, also on failure. */
static tmm_status fetch(void **values, const tmm_tensor *part, const tmm_backend *backend,
                        void *stream, tmm_error *err) {
    TMM_TRY(allocate(values, tmm_byte_count(part), err));
    if (!tmm_element_count(part)) return TMM_OK;
    if (part->device.type == TMM_CPU) {
        gather(*values, part);
        return TMM_OK;
    }
    const tmm_span span = tmm_byte_span(part);
    const int64_t bytes = (int64_t)(span.end - span.begin);
    const uintptr_t before = (uintptr_t)part->data - span.begin;
    void *mirror = NULL;
    TMM_TRY(allocate(&mirror, bytes, err));
    const tmm_status status =
        backend->read_bytes(mirror, (char *)part->data - before, bytes, part->device, stream, err);
    tmm_tensor on_host = *part;
    on_host.data = (char *)mirror + before;
    if (status == TMM_OK) gather(*values, &on_host);
    free(mirror);
    return status;
}

static uint8_t largest_of(const uint8_t *values, int64_t count) {
    uint8_t largest = 0;
    for (int64_t i = 0; i < count; i++) largest = values[i] > largest ? values[i] : largest;
    return largest;
}

tmm_status tmm_check_zeros(const tmm_source *source, const tmm_backend *backend, tmm_error *err) {
    const tmm_tensor *zero = source->options.zero;
    const int64_t limit = source->format->largest_zero;
    if (!zero || !limit) return TMM_OK;
    void *values = NULL;
    const tmm_status status = fetch(&values, zero, backend, source->options.stream, err);
    const int64_t largest = status == TMM_OK ? largest_of(values, tmm_element_count(zero)) : 0;
    free(values);
    if (largest <= limit) return status;
    return TMM_FAIL(err, PACK_ZERO_RANGE, largest, source->format->name, (int64_t)0, limit);
}

/* A counting sort, which keeps the order within a group. `filled` has a count for each group. */
static tmm_status sort_columns(tmm_column_order *order, const tmm_source *source, const void *index,
                               int64_t first, int32_t *filled, tmm_error *err) {
    const int64_t k = source->packed.k;
    const int64_t size = source->packed.group_size;
    const int64_t groups = tmm_scale_extents(&source->packed, TMM_SCALE_PER_GROUP).columns;
    const bool is_wide = source->options.group_index->dtype == TMM_I64;
    for (int64_t group = 0; group < groups; group++) filled[group] = 0;
    for (int64_t column = 0; column < k; column++) {
        const int64_t group = is_wide ? ((const int64_t *)index)[first + column]
                                      : ((const int32_t *)index)[first + column];
        const bool exists = group >= 0 && group < groups;
        const int64_t place = exists ? group * size + filled[group] : k;
        if (place >= k || filled[group]++ == size) {
            return TMM_FAIL(err, PACK_GROUP_INDEX, column, group,
                            exists ? "is full already" : "does not exist", k, groups, size);
        }
        order->columns[first + place] = (int32_t)column;
        order->moves_columns |= place != column;
    }
    return TMM_OK;
}

tmm_status tmm_order_columns(tmm_column_order *order, const tmm_source *source,
                             const tmm_backend *backend, tmm_error *err) {
    const tmm_tensor *index = source->options.group_index;
    *order = (tmm_column_order){0};
    if (!index) return TMM_OK;
    const int64_t k = source->packed.k;
    const int64_t count = tmm_element_count(index);
    const int64_t groups = tmm_scale_extents(&source->packed, TMM_SCALE_PER_GROUP).columns;
    order->expert_stride = index->ndim == 2 ? k : 0;
    void *values = NULL, *filled = NULL, *columns = NULL;
    tmm_status status = fetch(&values, index, backend, source->options.stream, err);
    if (status == TMM_OK) status = allocate(&filled, groups * (int64_t)sizeof(int32_t), err);
    if (status == TMM_OK) status = allocate(&columns, count * (int64_t)sizeof(int32_t), err);
    order->columns = columns;
    for (int64_t first = 0; status == TMM_OK && first < count; first += k) {
        status = sort_columns(order, source, values, first, filled, err);
    }
    free(filled);
    free(values);
    return status;
}
