/* The scales and other parts that come with codes: their shapes, dtypes and groups. */
#include <stdio.h>

#include "error/fail.h"
#include "pack/source.h"
#include "tensor/layout.h"

enum { USUAL_GROUP_SIZE = 128, WHOLE_ROW = -1 };

/* One expert's share of a part. Its extents are -1 if it cannot be seen as a matrix. */
typedef struct share {
    int32_t ndim;
    tmm_extents extents;
} share;

static share share_of(const tmm_tensor *part, const tmm_weight *packed) {
    const int32_t first = packed->experts > 0;
    const int32_t ndim = part->ndim - first;
    if (ndim <= 2 && tmm_element_count(part) == 1) return (share){ndim, {1, 1}};
    if (ndim < 0 || ndim > 2 || (first && part->shape[0] != packed->experts)) {
        return (share){ndim, {-1, -1}};
    }
    return (share){ndim,
                   {ndim > 0 ? part->shape[first] : 1, ndim > 1 ? part->shape[first + 1] : 1}};
}

static bool has_extents(share found, tmm_extents extents) {
    return found.extents.rows == extents.rows && found.extents.columns == extents.columns;
}

static bool is_one_value(share found) { return has_extents(found, (tmm_extents){1, 1}); }

static tmm_operand lower(const tmm_source *source, const tmm_tensor *part) {
    return tmm_matrix_operand(part, source->packed.experts > 0);
}

static tmm_text weight_text(const tmm_weight *packed) {
    const tmm_tensor values = tmm_rows_outline(packed, packed->n, TMM_F32);
    return tmm_shape_text(&values);
}

static tmm_status check_dtype(const tmm_source *source, tmm_part part, tmm_set dtypes,
                              tmm_error *err) {
    const tmm_dtype dtype = tmm_given_part(&source->options, part)->dtype;
    if (tmm_is_in(dtypes, dtype)) return TMM_OK;
    return TMM_FAIL(err, PACK_SCALE_DTYPE, tmm_part_name(part), tmm_dtype_name(dtype),
                    tmm_dtypes_text(dtypes).text);
}

static tmm_status refuse_shape(const tmm_source *source, tmm_part part, tmm_error *err) {
    const tmm_weight *packed = &source->packed;
    const tmm_tensor expected = tmm_part_outline(packed, part);
    return TMM_FAIL(err, PACK_PART_SHAPE, tmm_part_name(part),
                    tmm_shape_text(tmm_given_part(&source->options, part)).text,
                    source->format->name, weight_text(packed).text, packed->group_size,
                    tmm_shape_text(&expected).text);
}

static bool scale_fits(share scale, const tmm_source *source, tmm_scaling scaling) {
    /* A vector could lie along either side of the blocks, so it never counts as blocks. */
    return tmm_is_in(source->format->scalings, scaling) &&
           (scale.ndim == 2 || scaling != TMM_SCALE_PER_BLOCK) &&
           has_extents(scale, tmm_scale_extents(&source->packed, scaling));
}

/* Where shapes coincide the kinds mean the same: the planned one is taken, or else the simplest. */
static tmm_status find_scaling(tmm_source *source, const tmm_weight *planned, tmm_error *err) {
    tmm_weight *packed = &source->packed;
    const tmm_tensor *scale = source->options.scale;
    packed->scaling = TMM_SCALE_PER_CHANNEL;
    if (!scale) return TMM_OK;
    const share found = share_of(scale, packed);
    if (planned && scale_fits(found, source, planned->scaling)) {
        packed->scaling = planned->scaling;
        return TMM_OK;
    }
    for (tmm_scaling kind = TMM_SCALE_PER_TENSOR; kind <= TMM_SCALE_PER_BLOCK; kind++) {
        packed->scaling = kind;
        if (scale_fits(found, source, kind)) return TMM_OK;
    }
    const tmm_tensor blocks = tmm_part_outline(packed, TMM_PART_SCALE);
    return TMM_FAIL(err, PACK_SCALE_SHAPE, tmm_shape_text(scale).text, weight_text(packed).text,
                    tmm_shape_text(&blocks).text);
}

static tmm_status infer_group_size(int64_t *size, const tmm_source *source, tmm_error *err) {
    const tmm_tensor *scale = source->options.scale;
    const int64_t k = source->packed.k;
    const int64_t groups = share_of(scale, &source->packed).extents.columns;
    *size = groups > 1 ? k / groups : WHOLE_ROW;
    if (groups <= 1 || (k && k % (groups * TMM_GROUP_MULTIPLE) == 0)) return TMM_OK;
    return TMM_FAIL(err, PACK_GROUPS, tmm_shape_text(scale).text, groups,
                    weight_text(&source->packed).text);
}

static tmm_status find_group_size(tmm_source *source, const tmm_weight *planned, tmm_error *err) {
    const tmm_format_traits *format = source->format;
    tmm_weight *packed = &source->packed;
    int64_t size = source->options.group_size;
    packed->group_size = format->group_size;
    if (format->group_size) {
        if (!size || size == format->group_size) return TMM_OK;
        char choices[64];
        (void)snprintf(choices, sizeof choices, "%d for %s, or leave it out", format->group_size,
                       format->name);
        return TMM_FAIL(err, OPTION_VALUE, "group_size", tmm_number_text(size).text, choices);
    }
    if (!size && planned) size = planned->group_size;
    if (!size && !source->options.scale) size = USUAL_GROUP_SIZE;
    if (!size) TMM_TRY(infer_group_size(&size, source, err));
    if (size == WHOLE_ROW || size >= packed->k) {
        const int64_t columns = packed->k ? packed->k : 1;
        size = (columns + TMM_GROUP_MULTIPLE - 1) / TMM_GROUP_MULTIPLE * TMM_GROUP_MULTIPLE;
    }
    packed->group_size = size;
    if (size > 0 && size % TMM_GROUP_MULTIPLE == 0) return TMM_OK;
    return TMM_FAIL(err, OPTION_VALUE, "group_size", tmm_number_text(size).text,
                    "a multiple of 32, or -1 for one group in each row");
}

static tmm_status read_groups(tmm_source *source, const tmm_weight *planned, tmm_error *err) {
    tmm_weight *packed = &source->packed;
    packed->scaling = TMM_SCALE_PER_GROUP;
    TMM_TRY(find_group_size(source, planned, err));
    if (!source->options.scale) return TMM_OK;
    const share found = share_of(source->options.scale, packed);
    const tmm_extents groups = tmm_scale_extents(packed, packed->scaling);
    if (has_extents(found, groups) || (is_one_value(found) && groups.columns == 1)) return TMM_OK;
    return refuse_shape(source, TMM_PART_SCALE, err);
}

/* For the zero, the offset and the row scale, which need the description to name them already. */
static tmm_status read_part(tmm_operand *operand, const tmm_source *source, tmm_part part,
                            tmm_error *err) {
    const tmm_tensor *given = tmm_given_part(&source->options, part);
    if (!given) return TMM_OK;
    const tmm_tensor expected = tmm_part_outline(&source->packed, part);
    TMM_TRY(check_dtype(source, part, TMM_ONLY(expected.dtype), err));
    const share found = share_of(given, &source->packed);
    if (!is_one_value(found) && !has_extents(found, share_of(&expected, &source->packed).extents)) {
        return refuse_shape(source, part, err);
    }
    *operand = lower(source, given);
    return TMM_OK;
}

static tmm_status check_group_index(const tmm_source *source, tmm_error *err) {
    const tmm_tensor *index = source->options.group_index;
    if (!index) return TMM_OK;
    TMM_TRY(check_dtype(source, TMM_PART_GROUP_INDEX, TMM_ONLY(TMM_I32) | TMM_ONLY(TMM_I64), err));
    const int64_t experts = source->packed.experts;
    const bool has_rank =
        index->ndim == 1 || (index->ndim == 2 && experts && index->shape[0] == experts);
    if (has_rank && index->shape[index->ndim - 1] == source->packed.k) return TMM_OK;
    return refuse_shape(source, TMM_PART_GROUP_INDEX, err);
}

tmm_status tmm_read_parts(tmm_source *source, const tmm_weight *planned, tmm_error *err) {
    const tmm_format_traits *format = source->format;
    const tmm_pack_options *options = &source->options;
    tmm_weight *packed = &source->packed;
    tmm_pack_source *lowered = &source->lowered;
    if (options->scale) {
        TMM_TRY(check_dtype(source, TMM_PART_SCALE, format->scale_dtypes, err));
        lowered->scale = lower(source, options->scale);
        if (lowered->scale.dtype == TMM_U8) lowered->scale.dtype = format->kept_scales;
    }
    packed->scale_dtype = options->scale ? lowered->scale.dtype : lowered->weight.dtype;
    if (format->kept_scales) packed->scale_dtype = format->kept_scales;
    TMM_TRY(tmm_has_groups(format) ? read_groups(source, planned, err)
                                   : find_scaling(source, planned, err));

    if (options->zero) packed->zero = TMM_ZERO_INTEGER;
    if (options->offset) packed->zero = TMM_ZERO_OFFSET;
    TMM_TRY(read_part(&lowered->zero, source, TMM_PART_ZERO, err));
    TMM_TRY(read_part(&lowered->zero, source, TMM_PART_OFFSET, err));
    TMM_TRY(read_part(&lowered->row_scale, source, TMM_PART_ROW_SCALE, err));
    return check_group_index(source, err);
}
