#include "pack/check.h"

#include <string.h>

#include "backend/lookup.h"
#include "backend/options.h"
#include "error/fail.h"

tmm_tensor tmm_packed_bytes(const tmm_weight *packed) {
    return tmm_vector(packed->data, packed->device, TMM_U8, packed->nbytes);
}

static tmm_status refuse(const char *field, int64_t value, const char *problem, tmm_error *err) {
    return TMM_FAIL(err, PACKED_INVALID, field, value, problem);
}

static tmm_status check_struct_size(const tmm_weight *given, tmm_error *err) {
    const size_t first_size = offsetof(tmm_weight, flags) + sizeof given->flags;
    if (given->struct_size >= first_size && given->struct_size <= TMM_LARGEST_STRUCT) return TMM_OK;
    return refuse("struct_size", (int64_t)given->struct_size, "not sizeof(tmm_weight)", err);
}

tmm_status tmm_read_packed(tmm_weight *packed, const tmm_weight *given, tmm_error *err) {
    TMM_TRY(check_struct_size(given, err));
    TMM_TRY(tmm_read_options(packed, sizeof *packed, 0, given, err));
    packed->struct_size = sizeof *packed;
    return TMM_OK;
}

tmm_status tmm_write_packed(tmm_weight *given, const tmm_weight *packed, tmm_error *err) {
    TMM_TRY(check_struct_size(given, err));
    const size_t size = given->struct_size;
    memset(given, 0, size);
    memcpy(given, packed, size < sizeof *packed ? size : sizeof *packed);
    given->struct_size = size;
    return TMM_OK;
}

static bool has_valid_group_size(const tmm_weight *packed, const tmm_format_traits *format) {
    const int64_t size = packed->group_size;
    if (format->group_size || !tmm_has_groups(format)) return size == format->group_size;
    return size > 0 && size <= TMM_MAX_EXTENT && size % TMM_GROUP_MULTIPLE == 0;
}

static bool has_valid_scale_dtype(const tmm_weight *packed, const tmm_format_traits *format) {
    if (format->kept_scales || !format->is_lossy) return packed->scale_dtype == format->kept_scales;
    return tmm_is_in(format->scale_dtypes, packed->scale_dtype);
}

static bool has_valid_zero(const tmm_weight *packed, const tmm_format_traits *format) {
    if (packed->zero == TMM_ZERO_INTEGER) return tmm_is_in(format->optional_parts, TMM_PART_ZERO);
    if (packed->zero == TMM_ZERO_OFFSET) return tmm_is_in(format->optional_parts, TMM_PART_OFFSET);
    return packed->zero == TMM_ZERO_FIXED;
}

static tmm_status check_encoding(const tmm_weight *packed, tmm_error *err) {
    const char *const foreign = "which its format cannot have";
    const tmm_format_traits *format = tmm_format_of(packed->format);
    if (!format) return refuse("format", packed->format, "which is no packed format", err);
    if (!tmm_is_in(format->dtypes, packed->dtype))
        return refuse("dtype", packed->dtype, "which its format cannot hold", err);
    if (!tmm_is_in(format->scalings, packed->scaling))
        return refuse("scaling", packed->scaling, foreign, err);
    if (!has_valid_scale_dtype(packed, format))
        return refuse("scale_dtype", packed->scale_dtype, foreign, err);
    if (!has_valid_group_size(packed, format))
        return refuse("group_size", packed->group_size, foreign, err);
    if (!has_valid_zero(packed, format)) return refuse("zero", packed->zero, foreign, err);
    const bool may_reorder = tmm_is_in(format->optional_parts, TMM_PART_GROUP_INDEX);
    if (packed->flags & ~(uint32_t)(may_reorder ? TMM_HAS_GROUP_INDEX : 0))
        return refuse("flags", packed->flags, foreign, err);
    return TMM_OK;
}

static tmm_status check_extent(const char *field, int64_t extent, tmm_error *err) {
    if (extent >= 0 && extent <= TMM_MAX_EXTENT) return TMM_OK;
    return refuse(field, extent, "outside 0 to 2^30", err);
}

static tmm_status check_memory(const tmm_weight *packed, const tmm_backend *backend,
                               tmm_error *err) {
    const tmm_weight matrix = packed->experts ? tmm_expert_of(packed, 0) : *packed;
    if (packed->nbytes < 0 || matrix.nbytes < backend->packed_min_bytes(&matrix))
        return refuse("nbytes", packed->nbytes, "too few for its shape", err);
    if (packed->experts && packed->nbytes % (packed->experts * TMM_EXPERT_ALIGNMENT))
        return refuse("nbytes", packed->nbytes, "no multiple of 128 for each expert", err);
    if (!packed->data && packed->nbytes > 0) return TMM_FAIL(err, NULL_ARGUMENT, "packed->data");
    if ((uintptr_t)packed->nbytes > UINTPTR_MAX - (uintptr_t)packed->data)
        return refuse("nbytes", packed->nbytes, "too many for its address", err);
    const int64_t misalignment = (int64_t)((uintptr_t)packed->data % TMM_PACK_ALIGNMENT);
    if (misalignment) return refuse("address modulo 16", misalignment, "not 0", err);
    return TMM_OK;
}

tmm_status tmm_check_packed(const tmm_weight *packed, const tmm_backend *backend, tmm_error *err) {
    TMM_TRY(check_encoding(packed, err));
    TMM_TRY(check_extent("experts", packed->experts, err));
    TMM_TRY(check_extent("n", packed->n, err));
    TMM_TRY(check_extent("k", packed->k, err));
    return check_memory(packed, backend, err);
}

tmm_status tmm_open_packed(tmm_weight *packed, const tmm_backend **backend, const tmm_weight *given,
                           tmm_error *err) {
    if (!given) return TMM_FAIL(err, NULL_ARGUMENT, "packed");
    TMM_TRY(tmm_read_packed(packed, given, err));
    TMM_TRY(tmm_find_backend(backend, packed->device, err));
    return tmm_check_packed(packed, *backend, err);
}

tmm_status tmm_weight_expert(tmm_weight *expert, const tmm_weight *stack, int64_t index,
                             tmm_error *err) {
    if (!expert) return TMM_FAIL(err, NULL_ARGUMENT, "expert");
    tmm_weight packed;
    const tmm_backend *backend;
    TMM_TRY(tmm_open_packed(&packed, &backend, stack, err));
    if (index < 0 || index >= packed.experts) {
        return TMM_FAIL(err, EXPERT_INDEX, index, packed.experts);
    }
    const tmm_weight matrix = tmm_expert_of(&packed, index);
    return tmm_write_packed(expert, &matrix, err);
}
