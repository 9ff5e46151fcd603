#include <inttypes.h>
#include <stdio.h>

#include "tensor/layout.h"

tmm_text tmm_extents_text(const int64_t *extents, int32_t count) {
    const size_t room_for_one_more = sizeof ", -9223372036854775808, ...]";
    tmm_text out = {"["};
    size_t length = 1;
    int32_t i = 0;
    for (; i < count && length + room_for_one_more <= sizeof out.text; i++) {
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%" PRId64,
                                   i ? ", " : "", extents[i]);
    }
    (void)snprintf(out.text + length, sizeof out.text - length, "%s]", i < count ? ", ..." : "");
    return out;
}

tmm_text tmm_shape_text(const tmm_tensor *tensor) {
    return tmm_extents_text(tensor->shape, tensor->ndim);
}

tmm_text tmm_strides_text(const tmm_tensor *tensor) {
    return tmm_extents_text(tensor->strides, tensor->ndim);
}

tmm_text tmm_device_text(tmm_device device) {
    const char *name = device.type == TMM_CPU     ? "cpu"
                       : device.type == TMM_CUDA  ? "cuda"
                       : device.type == TMM_METAL ? "mps"
                                                  : NULL;
    tmm_text out;
    if (!name) {
        (void)snprintf(out.text, sizeof out.text, "device type %d", (int)device.type);
    } else if (device.type == TMM_CUDA || device.index) {
        (void)snprintf(out.text, sizeof out.text, "%s:%d", name, (int)device.index);
    } else {
        (void)snprintf(out.text, sizeof out.text, "%s", name);
    }
    return out;
}

tmm_text tmm_number_text(int64_t number) {
    tmm_text result;
    (void)snprintf(result.text, sizeof result.text, "%" PRId64, number);
    return result;
}

tmm_text tmm_real_text(double number) {
    tmm_text result;
    (void)snprintf(result.text, sizeof result.text, "%g", number);
    return result;
}

tmm_text tmm_choices_text(const char *const *names, int32_t count, const char *quote) {
    tmm_text result = {""};
    size_t used = 0;
    for (int32_t i = 0; i < count && used < sizeof result.text; i++) {
        const char *joint = i == count - 1 ? " or " : ", ";
        used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s%s%s%s",
                                 i ? joint : "", quote, names[i], quote);
    }
    return result;
}

tmm_text tmm_dtypes_text(uint32_t dtypes) {
    const char *names[TMM_DTYPE_COUNT];
    int32_t count = 0;
    for (int32_t dtype = 0; dtype < TMM_DTYPE_COUNT; dtype++) {
        if (dtypes >> dtype & 1) names[count++] = tmm_dtype_name((tmm_dtype)dtype);
    }
    return tmm_choices_text(names, count, "");
}
