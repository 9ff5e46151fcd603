#include "cuda/plan/layout.h"

enum { SECTION_ALIGNMENT = 128 };

static tmm_encoding encoding_of(const tmm_weight *packed) {
    if (packed->format == TMM_FORMAT_TILED) return TMM_ENCODING_TILED;
    if (packed->format == TMM_FORMAT_LOSSLESS) return TMM_ENCODING_LOSSLESS;
    return packed->scaling == TMM_SCALE_PER_BLOCK ? TMM_ENCODING_FP8_BLOCKS : TMM_ENCODING_FP8;
}

static tmm_cuda_layout cut_up(tmm_encoding encoding, int64_t half, int64_t k) {
    return (tmm_cuda_layout){.encoding = encoding,
                             .half = (int32_t)half,
                             .panels = (int32_t)tmm_ceil_div(half, TMM_HALF_PANEL),
                             .chunks = (int32_t)tmm_ceil_div(k, TMM_CHUNK)};
}

tmm_cuda_layout tmm_cuda_packed_layout(const tmm_weight *packed) {
    tmm_cuda_layout layout = cut_up(encoding_of(packed), tmm_ceil_div(packed->n, 2), packed->k);
    int64_t info_bytes_per_row = layout.encoding == TMM_ENCODING_LOSSLESS ? 2 : 0;
    if (packed->format == TMM_FORMAT_FP8) {
        info_bytes_per_row = 4;
        layout.scale_rows = packed->scaling == TMM_SCALE_PER_CHANNEL ? (int32_t)packed->n : 1;
        layout.scale_columns = 1;
    }
    if (layout.encoding == TMM_ENCODING_FP8_BLOCKS) {
        layout.scale_rows = (int32_t)tmm_ceil_div(packed->n, TMM_SCALE_BLOCK);
        layout.scale_columns = (int32_t)tmm_ceil_div(packed->k, TMM_SCALE_BLOCK);
    }
    const int64_t info_bytes = info_bytes_per_row * 2 * TMM_HALF_PANEL * layout.panels;
    const int64_t scale_bytes = INT64_C(4) * layout.scale_rows * layout.scale_columns;
    const int64_t units = (int64_t)layout.panels * layout.chunks;
    layout.row_info = TMM_PACK_WORKSPACE_BYTES;
    layout.scales = layout.row_info + info_bytes;
    layout.units = tmm_round_up(layout.scales + scale_bytes, SECTION_ALIGNMENT);
    layout.spill =
        tmm_round_up(layout.units + units * TMM_UNIT_BYTES(layout.encoding), SECTION_ALIGNMENT);
    return layout;
}

tmm_cuda_layout tmm_cuda_weight_layout(const tmm_problem *problem) {
    if (problem->packed.format != TMM_FORMAT_PLAIN) return tmm_cuda_packed_layout(&problem->packed);
    /* Without a gate the halves may part anywhere, and a multiple of 8 keeps both aligned. */
    const int64_t half = tmm_ceil_div(problem->n, 2);
    return cut_up(TMM_ENCODING_PLAIN, problem->gate ? half : tmm_round_up(half, TMM_HALF_PANEL),
                  problem->k);
}
