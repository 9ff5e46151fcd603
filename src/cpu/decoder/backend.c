#include <string.h>

#include "cpu/decoder/decoder.h"

static tmm_status upload(void *target, const void *source, int64_t bytes, int32_t device,
                         void *stream, tmm_error *err) {
    (void)device, (void)stream, (void)err;
    if (source) {
        memcpy(target, source, (size_t)bytes);
    } else {
        memset(target, 0, (size_t)bytes);
    }
    return TMM_OK;
}

const tmm_decoder_backend *tmm_cpu_decoder_backend(void) {
    static const tmm_decoder_backend backend = {
        .rescale = tmm_cpu_rescale,
        .attend_workspace = tmm_cpu_attend_workspace,
        .attend = tmm_cpu_attend,
        .upload = upload,
    };
    return &backend;
}
