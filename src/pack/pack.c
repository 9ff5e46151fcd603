/* Planning, packing and repacking: the checks. Layouts belong to the backends. */
#include <stdio.h>

#include "backend/lookup.h"
#include "backend/options.h"
#include "error/fail.h"
#include "pack/check.h"
#include "pack/operand.h"
#include "tensor/layout.h"

static tmm_status read_options(tmm_pack_options *options, const tmm_pack_options *given,
                               tmm_error *err) {
    const size_t first_size = offsetof(tmm_pack_options, stream) + sizeof(void *);
    return tmm_read_options(options, sizeof *options, first_size, given, err);
}

static bool is_16_bit(tmm_dtype dtype) { return dtype == TMM_BF16 || dtype == TMM_F16; }

static tmm_status check_shape(const tmm_tensor *weight, tmm_error *err) {
    TMM_TRY(tmm_check_tensor(weight, "weight", err));
    if (weight->ndim != 2 || weight->shape[0] > TMM_MAX_EXTENT ||
        weight->shape[1] > TMM_MAX_EXTENT) {
        return TMM_FAIL(err, PACK_SHAPE, tmm_shape_text(weight).text);
    }
    return TMM_OK;
}

static const char *dtype_advice(tmm_dtype dtype) {
    if (dtype == TMM_F8_E4M3FN) return "use pack(weight, \"fp8\", scale=weight_scale)";
    if (dtype == TMM_F32 || dtype == TMM_F64) return "cast it to bfloat16 or float16";
    return "pass bfloat16, float16 or float8_e4m3fn";
}

/* Whether this dtype, with these options, can become this format. */
static tmm_status check_conversion(tmm_dtype dtype, tmm_format format,
                                   const tmm_pack_options *options, tmm_error *err) {
    const char *dtype_name = tmm_dtype_name(dtype), *format_name = tmm_format_name(format);
    if (format == TMM_FORMAT_FP8 && dtype == TMM_F8_E4M3FN) {
        return options->scale ? TMM_OK : TMM_FAIL(err, PACK_SCALE_MISSING);
    }
    if (!is_16_bit(dtype)) {
        return TMM_FAIL(err, PACK_DTYPE, dtype_name, format_name, dtype_advice(dtype));
    }
    if (format == TMM_FORMAT_FP8 && !options->quantize) {
        return TMM_FAIL(err, PACK_NEEDS_QUANTIZE, dtype_name);
    }
    if (format != TMM_FORMAT_FP8 && options->quantize) {
        return TMM_FAIL(err, PACK_OPTION_UNUSED, "quantize", dtype_name, format_name,
                        "leave it out, or ask for \"fp8\"");
    }
    if (options->scale) {
        return TMM_FAIL(err, PACK_OPTION_UNUSED, "scale", dtype_name, format_name,
                        "pass it only with float8_e4m3fn codes");
    }
    return TMM_OK;
}

static bool scale_has_shape(const tmm_tensor *scale, tmm_scaling scaling, int64_t n, int64_t k) {
    const tmm_extents extents = tmm_scale_extents(scaling, n, k);
    /* A vector could lie along either side of the blocks, so it never counts as blocks. */
    if (scale->ndim > 2 || (scale->ndim < 2 && scaling == TMM_SCALE_PER_BLOCK)) return false;
    return (scale->ndim > 0 ? scale->shape[0] : 1) == extents.rows &&
           (scale->ndim > 1 ? scale->shape[1] : 1) == extents.columns;
}

/* Where shapes coincide the kinds mean the same, and the simplest is taken. */
static tmm_status find_scaling(tmm_scaling *scaling, const tmm_tensor *scale,
                               const tmm_packed *packed, tmm_error *err) {
    *scaling = packed->format == TMM_FORMAT_FP8 ? TMM_SCALE_PER_CHANNEL : TMM_SCALE_NONE;
    if (!scale) return TMM_OK;
    TMM_TRY(tmm_check_pack_operand(scale, "scale", packed, err));
    if (!is_16_bit(scale->dtype) && scale->dtype != TMM_F32 && scale->dtype != TMM_F8_E8M0FNU) {
        return TMM_FAIL(err, PACK_SCALE_DTYPE, tmm_dtype_name(scale->dtype));
    }
    for (*scaling = TMM_SCALE_PER_TENSOR; *scaling <= TMM_SCALE_PER_BLOCK; ++*scaling) {
        if (scale_has_shape(scale, *scaling, packed->n, packed->k)) return TMM_OK;
    }
    const tmm_extents blocks = tmm_scale_extents(TMM_SCALE_PER_BLOCK, packed->n, packed->k);
    return TMM_FAIL(err, PACK_SCALE_SHAPE, tmm_shape_text(scale).text, packed->n, packed->k,
                    blocks.rows, blocks.columns);
}

static tmm_pack_source lower(const tmm_tensor *weight, const tmm_pack_options *options) {
    tmm_pack_source source = {.weight = tmm_matrix_operand(weight),
                              .workspace = options->workspace,
                              .stream = options->stream};
    if (options->scale) source.scale = tmm_matrix_operand(options->scale);
    return source;
}

tmm_status tmm_pack_plan(tmm_packed *packed, const tmm_tensor *weight,
                         const tmm_pack_options *given, tmm_error *err) {
    if (!packed) return TMM_FAIL(err, NULL_ARGUMENT, "packed");
    if (!given) return TMM_FAIL(err, NULL_ARGUMENT, "options");
    tmm_pack_options options;
    TMM_TRY(read_options(&options, given, err));
    if (options.format == TMM_FORMAT_PLAIN || !tmm_format_name(options.format)) {
        char text[24];
        (void)snprintf(text, sizeof text, "format %d", (int)options.format);
        return TMM_FAIL(err, PACK_FORMAT, text);
    }
    TMM_TRY(check_shape(weight, err));
    const tmm_backend *backend;
    TMM_TRY(tmm_find_backend(&backend, weight->device, err));
    TMM_TRY(check_conversion(weight->dtype, options.format, &options, err));

    tmm_packed plan = {.n = weight->shape[0],
                       .k = weight->shape[1],
                       .device = weight->device,
                       .format = options.format,
                       .dtype = options.format == TMM_FORMAT_FP8 ? TMM_F8_E4M3FN : weight->dtype};
    if (plan.dtype == TMM_F16) plan.format = TMM_FORMAT_TILED;
    TMM_TRY(tmm_check_pack_operand(weight, "weight", &plan, err));
    TMM_TRY(find_scaling(&plan.scaling, options.scale, &plan, err));
    if (plan.device.type == TMM_CUDA && !options.workspace) {
        return TMM_FAIL(err, NULL_ARGUMENT, "options->workspace");
    }
    const tmm_pack_source source = lower(weight, &options);
    tmm_weight described = tmm_weight_of(&plan);
    TMM_TRY(backend->pack_plan(&described, &source, err));
    plan.format = described.format, plan.nbytes = described.nbytes;
    *packed = plan;
    return TMM_OK;
}

static tmm_status check_same_scaling(const tmm_packed *packed, const tmm_tensor *scale,
                                     tmm_error *err) {
    static const char *const names[] = {[TMM_SCALE_PER_TENSOR] = "per tensor",
                                        [TMM_SCALE_PER_CHANNEL] = "per channel",
                                        [TMM_SCALE_PER_BLOCK] = "per block"};
    tmm_scaling scaling;
    TMM_TRY(find_scaling(&scaling, scale, packed, err));
    if (scaling == packed->scaling) return TMM_OK;
    if (scale && scale_has_shape(scale, packed->scaling, packed->n, packed->k)) return TMM_OK;
    return TMM_FAIL(err, REPACK_MISMATCH, "a scale", names[scaling], names[packed->scaling]);
}

static tmm_status write_values(const tmm_packed *packed, const tmm_tensor *weight,
                               const tmm_pack_options *given, bool replaces, tmm_error *err) {
    const tmm_backend *backend;
    TMM_TRY(tmm_open_packed(&backend, packed, err));
    tmm_pack_options options;
    TMM_TRY(read_options(&options, given, err));
    TMM_TRY(tmm_check_pack_operand(weight, "weight", packed, err));
    if (weight->ndim != 2 || weight->shape[0] != packed->n || weight->shape[1] != packed->k) {
        const int64_t shape[] = {packed->n, packed->k};
        return TMM_FAIL(err, REPACK_MISMATCH, "shape", tmm_shape_text(weight).text,
                        tmm_extents_text(shape, 2).text);
    }
    if (packed->format != TMM_FORMAT_FP8 && weight->dtype != packed->dtype) {
        return TMM_FAIL(err, REPACK_MISMATCH, "dtype", tmm_dtype_name(weight->dtype),
                        tmm_dtype_name(packed->dtype));
    }
    TMM_TRY(check_conversion(weight->dtype, packed->format, &options, err));
    TMM_TRY(check_same_scaling(packed, options.scale, err));
    tmm_pack_source source = lower(weight, &options);
    source.replaces = replaces;
    const tmm_weight described = tmm_weight_of(packed);
    return backend->pack(&described, &source, err);
}

tmm_status tmm_pack(const tmm_packed *packed, const tmm_tensor *weight,
                    const tmm_pack_options *options, tmm_error *err) {
    return write_values(packed, weight, options, false, err);
}

tmm_status tmm_repack(const tmm_packed *packed, const tmm_tensor *weight,
                      const tmm_pack_options *options, tmm_error *err) {
    return write_values(packed, weight, options, true, err);
}
