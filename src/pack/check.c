#include "pack/check.h"

#include "error/fail.h"

const char *tmm_format_name(tmm_format format) {
    static const char *const names[] = {[TMM_FORMAT_PLAIN] = "plain",
                                        [TMM_FORMAT_TILED] = "tiled",
                                        [TMM_FORMAT_LOSSLESS] = "lossless",
                                        [TMM_FORMAT_FP8] = "fp8"};
    return (size_t)format < sizeof names / sizeof names[0] ? names[format] : NULL;
}

tmm_tensor tmm_packed_bytes(const tmm_packed *packed) {
    return tmm_vector(packed->data, packed->device, TMM_U8, packed->nbytes);
}

static bool format_holds(tmm_format format, tmm_dtype dtype) {
    if (format == TMM_FORMAT_FP8) return dtype == TMM_F8_E4M3FN;
    return dtype == TMM_BF16 || (dtype == TMM_F16 && format == TMM_FORMAT_TILED);
}

static bool format_scales(tmm_format format, tmm_scaling scaling) {
    if (format != TMM_FORMAT_FP8) return scaling == TMM_SCALE_NONE;
    return scaling >= TMM_SCALE_PER_TENSOR && scaling <= TMM_SCALE_PER_BLOCK;
}

static tmm_status refuse(const char *field, int64_t value, const char *problem, tmm_error *err) {
    return TMM_FAIL(err, PACKED_INVALID, field, value, problem);
}

tmm_status tmm_check_packed(const tmm_packed *packed, const tmm_backend *backend, tmm_error *err) {
    if (packed->format == TMM_FORMAT_PLAIN || !tmm_format_name(packed->format))
        return refuse("format", packed->format, "which is no packed format", err);
    if (!format_holds(packed->format, packed->dtype))
        return refuse("dtype", packed->dtype, "which its format cannot hold", err);
    if (!format_scales(packed->format, packed->scaling))
        return refuse("scaling", packed->scaling, "which its format cannot have", err);
    if (packed->n < 0 || packed->n > TMM_MAX_EXTENT)
        return refuse("n", packed->n, "outside 0 to 2^30", err);
    if (packed->k < 0 || packed->k > TMM_MAX_EXTENT)
        return refuse("k", packed->k, "outside 0 to 2^30", err);
    const tmm_weight described = tmm_weight_of(packed);
    if (packed->nbytes < backend->packed_min_bytes(&described))
        return refuse("nbytes", packed->nbytes, "too few for its shape", err);
    if (!packed->data && packed->nbytes > 0) return TMM_FAIL(err, NULL_ARGUMENT, "packed->data");
    if ((uintptr_t)packed->nbytes > UINTPTR_MAX - (uintptr_t)packed->data)
        return refuse("nbytes", packed->nbytes, "too many for its address", err);
    const int64_t misalignment = (int64_t)((uintptr_t)packed->data % TMM_PACK_ALIGNMENT);
    if (misalignment) return refuse("address modulo 16", misalignment, "not 0", err);
    return TMM_OK;
}
