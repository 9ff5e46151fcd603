#include "cuda/plan/layout.h"

enum { SECTION_ALIGNMENT = 128, GROUP_OF_A_UNIT = 128 };

static bool has_one_group(const tmm_weight *packed) { return packed->group_size >= packed->k; }

static bool has_short_entries(const tmm_weight *packed) {
    return packed->scale_dtype != TMM_F32 && packed->zero != TMM_ZERO_OFFSET;
}

static bool has_one_entry_a_unit(const tmm_weight *packed) {
    return has_short_entries(packed) &&
           (packed->group_size == GROUP_OF_A_UNIT || has_one_group(packed));
}

static bool has_short_trailers(const tmm_weight *packed) {
    return has_short_entries(packed) && GROUP_OF_A_UNIT % packed->group_size == 0;
}

/* No default, so that the compiler reports a format that is left out. */
static tmm_encoding encoding_of(const tmm_weight *packed, tmm_dtype x_dtype) {
    switch (packed->format) {
        case TMM_FORMAT_PLAIN:
            break;
        case TMM_FORMAT_TILED:
            return TMM_ENCODING_TILED;
        case TMM_FORMAT_LOSSLESS:
            return TMM_ENCODING_LOSSLESS;
        case TMM_FORMAT_FP8:
            return packed->scaling == TMM_SCALE_PER_BLOCK ? TMM_ENCODING_FP8_BLOCKS
                                                          : TMM_ENCODING_FP8;
        case TMM_FORMAT_INT4:
            if (has_one_entry_a_unit(packed)) return TMM_ENCODING_INT4;
            return has_short_trailers(packed) ? TMM_ENCODING_INT4_STRIPS : TMM_ENCODING_INT4_ANY;
        case TMM_FORMAT_INT8:
            return has_one_entry_a_unit(packed) ? TMM_ENCODING_INT8 : TMM_ENCODING_INT8_ANY;
        case TMM_FORMAT_MXFP4: /* fp16 lacks the range for a code times its scale. */
            return x_dtype == TMM_F16 ? TMM_ENCODING_MXFP4_STRIPS : TMM_ENCODING_MXFP4;
        case TMM_FORMAT_NVFP4:
            return TMM_ENCODING_NVFP4;
    }
    return TMM_ENCODING_PLAIN;
}

static tmm_cuda_layout cut_up(tmm_encoding encoding, int64_t half, int64_t k) {
    const tmm_encoding_traits traits = tmm_traits_of(encoding);
    return (tmm_cuda_layout){
        .encoding = encoding,
        .half = (int32_t)half,
        .panels = (int32_t)tmm_ceil_div(half, TMM_HALF_PANEL),
        .chunks = (int32_t)tmm_ceil_div(k, traits.chunk),
        .unit_bytes = traits.body_bytes + (traits.trailer_varies ? 0 : traits.trailer_bytes)};
}

static void place_entries(tmm_cuda_layout *layout, const tmm_weight *packed) {
    const int64_t chunk = tmm_traits_of(layout->encoding).chunk;
    const int64_t padded_k = chunk * (layout->chunks ? layout->chunks : 1);
    const int64_t group = has_one_group(packed) ? padded_k : packed->group_size;
    const int32_t scale_bytes = packed->scale_dtype == TMM_F32 ? 4 : 2;
    const int32_t zero_bytes[] = {[TMM_ZERO_INTEGER] = 1, [TMM_ZERO_OFFSET] = scale_bytes};
    const int32_t middle = packed->format == TMM_FORMAT_INT4 ? 8 : 128;
    const bool counts_from_0 = packed->zero == TMM_ZERO_OFFSET && packed->dtype == TMM_U8;
    layout->entries =
        (tmm_cuda_entries){.strips = (int32_t)(group / TMM_STRIP),
                           .bytes = (TMM_PANEL * (scale_bytes + zero_bytes[packed->zero])),
                           .scale_bytes = scale_bytes,
                           .scale_dtype = packed->scale_dtype,
                           .zero = packed->zero,
                           .fixed_zero = (counts_from_0 ? 0 : middle)};
    if (chunk % group == 0) {
        layout->unit_bytes += (int32_t)(chunk / group) * layout->entries.bytes;
    } else {
        layout->entries.table_width = (int32_t)tmm_ceil_div(padded_k, group);
    }
}

/* A factor for the sums is fp32, and stands for scales that differ from row to row at most. */
static void count_kept_scales(tmm_cuda_layout *layout, const tmm_weight *packed) {
    if (tmm_traits_of(layout->encoding).row_bytes != sizeof(float)) return;
    layout->scale_rows = packed->scaling == TMM_SCALE_PER_TENSOR ? 1 : (int32_t)packed->n;
    layout->scale_columns = 1;
    if (packed->scaling != TMM_SCALE_PER_BLOCK) return;
    layout->scale_rows = (int32_t)tmm_ceil_div(packed->n, TMM_SCALE_BLOCK);
    layout->scale_columns = (int32_t)tmm_ceil_div(packed->k, TMM_SCALE_BLOCK);
}

tmm_cuda_layout tmm_cuda_packed_layout(const tmm_weight *packed, tmm_dtype x_dtype) {
    tmm_cuda_layout layout =
        cut_up(encoding_of(packed, x_dtype), tmm_ceil_div(packed->n, 2), packed->k);
    const tmm_encoding_traits traits = tmm_traits_of(layout.encoding);
    if (traits.trailer_varies) place_entries(&layout, packed);
    count_kept_scales(&layout, packed);
    const int64_t panels = layout.panels;
    const int64_t place_bytes = packed->flags & TMM_HAS_GROUP_INDEX ? 4 * packed->k : 0;
    layout.row_info = TMM_PACK_WORKSPACE_BYTES;
    layout.scales = layout.row_info + panels * TMM_PANEL * traits.row_bytes;
    layout.places = layout.scales + INT64_C(4) * layout.scale_rows * layout.scale_columns;
    layout.units = tmm_round_up(layout.places + place_bytes, SECTION_ALIGNMENT);
    layout.extra =
        tmm_round_up(layout.units + panels * layout.chunks * layout.unit_bytes, SECTION_ALIGNMENT);
    layout.min_bytes =
        tmm_round_up(layout.extra + panels * layout.entries.table_width * layout.entries.bytes,
                     SECTION_ALIGNMENT);
    return layout;
}

tmm_cuda_layout tmm_cuda_weight_layout(const tmm_problem *problem) {
    if (problem->packed.format != TMM_FORMAT_PLAIN)
        return tmm_cuda_packed_layout(&problem->packed, problem->x.dtype);
    /* Unless they are a gate's, the halves may part anywhere; a multiple of 8 keeps both aligned.
     */
    const int64_t half = tmm_ceil_div(problem->n, 2);
    return cut_up(TMM_ENCODING_PLAIN,
                  problem->gate == TMM_GATE_HALVES ? half : tmm_round_up(half, TMM_HALF_PANEL),
                  problem->k);
}
