/* The weight or its codes: whether they can become the format, and what they then describe. */
#include "pack/source.h"

#include <stdio.h>

#include "backend/options.h"
#include "error/fail.h"
#include "tensor/layout.h"

static tmm_text formats_text(bool only_lossy) {
    const char *names[TMM_FORMAT_COUNT];
    int32_t count = 0;
    for (int32_t number = TMM_FORMAT_PLAIN + 1; number < TMM_FORMAT_COUNT; number++) {
        const tmm_format_traits *format = tmm_format_of((tmm_format)number);
        if (format->is_lossy || !only_lossy) names[count++] = format->name;
    }
    return tmm_choices_text(names, count, "\"");
}

tmm_status tmm_refuse_format(const char *shown, tmm_error *err) {
    return TMM_FAIL(err, PACK_FORMAT, shown, formats_text(false).text);
}

static bool is_16_bit(tmm_dtype dtype) { return tmm_is_in(TMM_16_BIT_FLOATS, dtype); }

static tmm_status refuse_dtype(tmm_dtype dtype, const tmm_format_traits *format, tmm_error *err) {
    const tmm_format_traits *fitting = tmm_format_with_codes(dtype);
    char advice[2 * sizeof(tmm_text)];
    if (dtype == TMM_F32 || dtype == TMM_F64) {
        (void)snprintf(advice, sizeof advice, "cast it to bfloat16 or float16");
    } else if (format->is_lossy) {
        (void)snprintf(advice, sizeof advice, "pass its codes as %s%s",
                       tmm_dtypes_text(format->dtypes).text,
                       format->code_bits == 4 ? ", two to a byte" : "");
    } else if (fitting) {
        (void)snprintf(
            advice, sizeof advice,
            "name the format of the codes, as in pack(weight, \"%s\", scale=weight_scale)",
            fitting->name);
    } else {
        (void)snprintf(advice, sizeof advice, "pass bfloat16 or float16");
    }
    return TMM_FAIL(err, PACK_DTYPE, tmm_dtype_name(dtype), format->name, advice);
}

static tmm_status refuse_unused(const tmm_source *source, const char *option, const char *advice,
                                tmm_error *err) {
    return TMM_FAIL(err, PACK_OPTION_UNUSED, option, tmm_dtype_name(source->lowered.weight.dtype),
                    source->format->name, advice);
}

static tmm_status check_options_for_values(const tmm_source *source, tmm_error *err) {
    const tmm_pack_options *options = &source->options;
    if (source->format->is_lossy && !options->quantize) {
        return TMM_FAIL(err, PACK_NEEDS_QUANTIZE, tmm_dtype_name(source->lowered.weight.dtype),
                        source->format->name);
    }
    if (!source->format->is_lossy && options->quantize) {
        char advice[2 * sizeof(tmm_text)];
        (void)snprintf(advice, sizeof advice, "leave it out, or ask for %s",
                       formats_text(true).text);
        return refuse_unused(source, "quantize", advice, err);
    }
    for (tmm_part part = TMM_PART_SCALE; (int)part < TMM_PART_COUNT; part++) {
        if (!tmm_given_part(options, part)) continue;
        return refuse_unused(source, tmm_part_name(part), "pass it only with codes", err);
    }
    return TMM_OK;
}

static tmm_status check_options_for_codes(const tmm_source *source, tmm_error *err) {
    const tmm_pack_options *options = &source->options;
    if (!options->scale) return TMM_FAIL(err, PACK_SCALE_MISSING, source->format->name);
    for (tmm_part part = TMM_PART_ZERO; (int)part < TMM_PART_COUNT; part++) {
        if (!tmm_given_part(options, part) || tmm_is_in(source->format->optional_parts, part))
            continue;
        return refuse_unused(source, tmm_part_name(part), "leave it out, or check the format", err);
    }
    if (options->zero && options->offset) {
        return refuse_unused(source, "offset, beside zero,", "pass only one of them", err);
    }
    return TMM_OK;
}

/* Settles the format, and the dtype that is kept. */
static tmm_status read_dtype(tmm_source *source, tmm_error *err) {
    const tmm_format_traits *format = source->format;
    tmm_operand *weight = &source->lowered.weight;
    if (is_16_bit(weight->dtype)) {
        TMM_TRY(check_options_for_values(source, err));
        source->packed.dtype = format->is_lossy ? format->own_codes : weight->dtype;
        if (!tmm_is_in(format->dtypes, source->packed.dtype)) {
            source->packed.format = format->fallback;
        }
    } else if (tmm_is_in(format->dtypes | format->code_aliases, weight->dtype)) {
        TMM_TRY(check_options_for_codes(source, err));
        if (!tmm_is_in(format->dtypes, weight->dtype)) weight->dtype = format->own_codes;
        source->packed.dtype = weight->dtype;
    } else {
        return refuse_dtype(weight->dtype, format, err);
    }
    if (source->options.group_size && !tmm_has_groups(format)) {
        return refuse_unused(source, "group_size", "leave it out", err);
    }
    return TMM_OK;
}

/* 4-bit codes leave open whether k is odd. The caller, the plan or the group index tells. */
static int64_t k_of(const tmm_source *source, int64_t columns, const tmm_weight *planned) {
    if (source->format->code_bits != 4 || is_16_bit(source->lowered.weight.dtype)) return columns;
    const tmm_tensor *index = source->options.group_index;
    const int64_t odd = 2 * columns - 1;
    const bool index_is_odd = index && index->ndim && index->shape[index->ndim - 1] == odd;
    const bool is_odd = source->options.k ? source->options.k == odd
                                          : (planned && planned->k == odd) || index_is_odd;
    return is_odd && columns ? odd : 2 * columns;
}

static tmm_status read_shape(tmm_source *source, const tmm_tensor *weight,
                             const tmm_weight *planned, tmm_error *err) {
    tmm_weight *packed = &source->packed;
    bool fits = weight->ndim == 2 || (weight->ndim == 3 && weight->shape[0] > 0);
    for (int32_t i = 0; i < weight->ndim; i++) fits &= weight->shape[i] <= TMM_MAX_EXTENT;
    if (fits) {
        packed->experts = weight->ndim == 3 ? weight->shape[0] : 0;
        packed->n = weight->shape[weight->ndim - 2];
        packed->k = k_of(source, weight->shape[weight->ndim - 1], planned);
    }
    if (planned && !(fits && packed->experts == planned->experts && packed->n == planned->n &&
                     packed->k == planned->k)) {
        const tmm_dtype dtype = is_16_bit(weight->dtype) ? weight->dtype : planned->dtype;
        const tmm_tensor expected = tmm_rows_outline(planned, planned->n, dtype);
        return TMM_FAIL(err, REPACK_MISMATCH, "shape", tmm_shape_text(weight).text,
                        tmm_shape_text(&expected).text);
    }
    if (!fits || packed->k > TMM_MAX_EXTENT) {
        return TMM_FAIL(err, PACK_SHAPE, tmm_shape_text(weight).text);
    }
    if (source->options.k && source->options.k != packed->k) {
        return TMM_FAIL(err, OPTION_VALUE, "k", tmm_number_text(source->options.k).text,
                        "the number of values in a row of the weight");
    }
    return TMM_OK;
}

static tmm_status check_same(const char *property, const char *found, const char *planned,
                             bool is_same, tmm_error *err) {
    return is_same ? TMM_OK : TMM_FAIL(err, REPACK_MISMATCH, property, found, planned);
}

static tmm_status check_same_dtype(const char *property, tmm_dtype found, tmm_dtype planned,
                                   tmm_error *err) {
    return check_same(property, tmm_dtype_name(found), tmm_dtype_name(planned), found == planned,
                      err);
}

static tmm_status check_agreement(const tmm_weight *found, const tmm_weight *planned,
                                  tmm_error *err) {
    static const char *const scalings[] = {[TMM_SCALE_NONE] = "none",
                                           [TMM_SCALE_PER_TENSOR] = "per tensor",
                                           [TMM_SCALE_PER_CHANNEL] = "per channel",
                                           [TMM_SCALE_PER_BLOCK] = "per block",
                                           [TMM_SCALE_PER_GROUP] = "per group"};
    static const char *const zeros[] = {[TMM_ZERO_FIXED] = "a fixed zero",
                                        [TMM_ZERO_INTEGER] = "zero points",
                                        [TMM_ZERO_OFFSET] = "offsets"};
    TMM_TRY(check_same_dtype("codes of dtype", found->dtype, planned->dtype, err));
    TMM_TRY(check_same("a scale", scalings[found->scaling], scalings[planned->scaling],
                       found->scaling == planned->scaling, err));
    TMM_TRY(check_same_dtype("scales of dtype", found->scale_dtype, planned->scale_dtype, err));
    TMM_TRY(check_same("groups of", tmm_number_text(found->group_size).text,
                       tmm_number_text(planned->group_size).text,
                       found->group_size == planned->group_size, err));
    return check_same("codes with", zeros[found->zero], zeros[planned->zero],
                      found->zero == planned->zero, err);
}

static tmm_status check_tensors(const tmm_source *source, const tmm_tensor *weight,
                                const tmm_weight *place, tmm_error *err) {
    TMM_TRY(tmm_check_pack_operand(weight, "weight", place, err));
    for (tmm_part part = TMM_PART_SCALE; (int)part < TMM_PART_COUNT; part++) {
        const tmm_tensor *given = tmm_given_part(&source->options, part);
        if (given) TMM_TRY(tmm_check_pack_operand(given, tmm_part_name(part), place, err));
    }
    return TMM_OK;
}

tmm_status tmm_read_source(tmm_source *source, const tmm_tensor *weight,
                           const tmm_pack_options *options, const tmm_weight *planned,
                           tmm_error *err) {
    const size_t first_size = offsetof(tmm_pack_options, stream) + sizeof(void *);
    TMM_TRY(tmm_read_options(&source->options, sizeof source->options, first_size, options, err));
    const tmm_format format = planned ? planned->format : source->options.format;
    source->format = tmm_format_of(format);
    if (!source->format) {
        char shown[24];
        (void)snprintf(shown, sizeof shown, "format %d", (int)format);
        return tmm_refuse_format(shown, err);
    }
    TMM_TRY(tmm_check_tensor(weight, "weight", err));
    source->packed =
        (tmm_weight){.struct_size = sizeof(tmm_weight), .device = weight->device, .format = format};
    TMM_TRY(check_tensors(source, weight, planned ? planned : &source->packed, err));
    source->lowered = (tmm_pack_source){.weight = tmm_matrix_operand(weight, weight->ndim == 3),
                                        .workspace = source->options.workspace,
                                        .stream = source->options.stream};
    TMM_TRY(read_shape(source, weight, planned, err));
    if (planned && !source->format->is_lossy) {
        TMM_TRY(check_same_dtype("dtype", weight->dtype, planned->dtype, err));
    }
    TMM_TRY(read_dtype(source, err));
    if (source->format->is_lossy) TMM_TRY(tmm_read_parts(source, planned, err));
    return planned ? check_agreement(&source->packed, planned, err) : TMM_OK;
}
