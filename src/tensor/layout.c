#include "tensor/layout.h"

#include <stdio.h>
#include <stdlib.h>

#include "error/fail.h"

static bool is_known_device(tmm_device device) {
    return device.index >= 0 &&
           (device.type == TMM_CPU || device.type == TMM_CUDA || device.type == TMM_METAL);
}

static bool span_overflows(const tmm_tensor *tensor, int64_t item_size) {
    int64_t below = 0;
    int64_t above = item_size;
    for (int32_t i = 0; i < tensor->ndim; i++) {
        int64_t reach = 0;
        if (__builtin_mul_overflow((tensor->shape[i] - 1) * item_size, tensor->strides[i],
                                   &reach)) {
            return true;
        }
        if (reach < 0 ? __builtin_sub_overflow(below, reach, &below)
                      : __builtin_add_overflow(above, reach, &above)) {
            return true;
        }
    }
    const uintptr_t first = (uintptr_t)tensor->data;
    return below > INT64_MAX - above || (uintptr_t)below >= first ||
           (uintptr_t)above > UINTPTR_MAX - first;
}

static tmm_status refuse_layout(const tmm_tensor *tensor, const char *name, tmm_error *err) {
    return TMM_FAIL(err, IMPOSSIBLE_LAYOUT, name, tmm_shape_text(tensor).text,
                    tmm_strides_text(tensor).text);
}

tmm_status tmm_check_shape(const tmm_tensor *tensor, const char *name, tmm_error *err) {
    if (!tensor) return TMM_FAIL(err, NULL_ARGUMENT, name);
    if (tensor->ndim < 0 || tensor->ndim > TMM_MAX_DIMS) {
        return TMM_FAIL(err, TOO_MANY_DIMENSIONS, name, (int64_t)tensor->ndim);
    }
    int64_t bytes = (int64_t)tmm_dtype_size(tensor->dtype);
    if (!bytes) {
        char number[24];
        (void)snprintf(number, sizeof number, "number %d", (int)tensor->dtype);
        return TMM_FAIL(err, UNKNOWN_DTYPE, name, number);
    }
    if (!is_known_device(tensor->device)) {
        return TMM_FAIL(err, UNKNOWN_DEVICE, name, tmm_device_text(tensor->device).text);
    }
    /* Zero extents are skipped, so that no partial product of an empty shape overflows either. */
    for (int32_t i = 0; i < tensor->ndim; i++) {
        const int64_t extent = tensor->shape[i];
        if (extent < 0 || (extent && __builtin_mul_overflow(bytes, extent, &bytes))) {
            return refuse_layout(tensor, name, err);
        }
    }
    return TMM_OK;
}

tmm_status tmm_check_tensor(const tmm_tensor *tensor, const char *name, tmm_error *err) {
    TMM_TRY(tmm_check_shape(tensor, name, err));
    if (!tmm_element_count(tensor)) return TMM_OK;
    if (!tensor->data) {
        char member[64];
        (void)snprintf(member, sizeof member, "%s.data", name);
        return TMM_FAIL(err, NULL_ARGUMENT, member);
    }
    const int64_t item_size = (int64_t)tmm_dtype_size(tensor->dtype);
    return span_overflows(tensor, item_size) ? refuse_layout(tensor, name, err) : TMM_OK;
}

tmm_span tmm_byte_span(const tmm_tensor *tensor) {
    tmm_span span = {(uintptr_t)tensor->data, (uintptr_t)tensor->data};
    if (!tmm_element_count(tensor)) return span;
    const int64_t item_size = (int64_t)tmm_dtype_size(tensor->dtype);
    span.end += (uintptr_t)item_size;
    for (int32_t i = 0; i < tensor->ndim; i++) {
        const int64_t reach = (tensor->shape[i] - 1) * item_size * tensor->strides[i];
        *(reach < 0 ? &span.begin : &span.end) += (uintptr_t)reach;
    }
    return span;
}

typedef struct axis {
    int64_t extent, step;
} axis;

/* Lists the dimensions that are stepped along, by rising size of stride, and returns how many. */
static int32_t sort_axes(axis axes[TMM_MAX_DIMS], const tmm_tensor *tensor) {
    if (!tmm_element_count(tensor)) return 0;
    int32_t count = 0;
    for (int32_t i = tensor->ndim - 1; i >= 0; i--) {
        if (tensor->shape[i] == 1) continue;
        const axis next = {tensor->shape[i], llabs(tensor->strides[i])};
        int32_t at = count++;
        for (; at > 0 && axes[at - 1].step > next.step; at--) axes[at] = axes[at - 1];
        axes[at] = next;
    }
    return count;
}

bool tmm_overlaps_itself(const tmm_tensor *tensor) {
    axis axes[TMM_MAX_DIMS];
    const int32_t count = sort_axes(axes, tensor);
    int64_t reach = 0;
    for (int32_t i = 0; i < count; i++) {
        if (axes[i].step <= reach) return true;
        reach += (axes[i].extent - 1) * axes[i].step;
    }
    return false;
}

bool tmm_is_contiguous(const tmm_tensor *tensor) {
    int64_t expected = 1;
    bool contiguous = true;
    for (int32_t i = tensor->ndim - 1; i >= 0; i--) {
        contiguous &= tensor->shape[i] == 1 || tensor->strides[i] == expected;
        expected *= tensor->shape[i];
    }
    return contiguous || !expected;
}

bool tmm_is_dense(const tmm_tensor *tensor) {
    const tmm_span span = tmm_byte_span(tensor);
    return !tmm_has_negative_stride(tensor) && !tmm_overlaps_itself(tensor) &&
           span.end - span.begin == (uintptr_t)tmm_byte_count(tensor);
}

bool tmm_has_negative_stride(const tmm_tensor *tensor) {
    for (int32_t i = 0; i < tensor->ndim; i++) {
        if (tensor->shape[i] > 1 && tensor->strides[i] < 0) return tmm_element_count(tensor) > 0;
    }
    return false;
}

bool tmm_is_aligned(const tmm_tensor *tensor) {
    return ((uintptr_t)tensor->data & (tmm_dtype_size(tensor->dtype) - 1)) == 0;
}

void tmm_set_contiguous_strides(tmm_tensor *tensor) {
    uint64_t stride = 1;
    for (int32_t i = tensor->ndim - 1; i >= 0; i--) {
        tensor->strides[i] = (int64_t)stride;
        if (tensor->shape[i] > 1) stride *= (uint64_t)tensor->shape[i];
    }
}

tmm_status tmm_check_extents(const tmm_tensor *tensor, const char *name, const int64_t *shape,
                             int32_t ndim, tmm_error *err) {
    bool same = tensor->ndim == ndim;
    for (int32_t i = 0; same && i < ndim; i++) same = tensor->shape[i] == shape[i];
    if (same) return TMM_OK;
    return TMM_FAIL(err, OPERAND_SHAPE, name, tmm_shape_text(tensor).text,
                    tmm_extents_text(shape, ndim).text);
}

tmm_status tmm_check_writable(const tmm_tensor *out, tmm_error *err) {
    if (out->flags & TMM_TENSOR_READ_ONLY) return TMM_FAIL(err, OUT_READ_ONLY);
    if (!tmm_overlaps_itself(out)) return TMM_OK;
    return TMM_FAIL(err, OUT_OVERLAPS_ITSELF, tmm_shape_text(out).text, tmm_strides_text(out).text);
}
