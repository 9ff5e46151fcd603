/* The NVFP4 format. A row's own scale multiplies its finished sums. */
#include "cpu/formats/bands.h"
#include "cpu/formats/e2m1.h"

static void choose_scale(void *scale, tmm_run_of_values group, float row_scale) {
    *(uint8_t *)scale = tmm_choose_nvfp4_scale(group, row_scale);
}

static void scale_sums(float *sums, const tmm_weight *packed, int64_t first, int64_t count,
                       const tmm_kernels *kernels) {
    (void)kernels;
    const float *const scales = packed_at(packed, tmm_band_layout_of(packed).row_scales);
    for (int64_t j = 0; j < count; j++) sums[j] *= scales[first + j];
}

static const tmm_band_codes codes = {.bits = 4,
                                     .values = e2m1_values,
                                     .row_scale = tmm_nvfp4_row_scale,
                                     .choose_scale = choose_scale,
                                     .round = round_to_e2m1};

const tmm_cpu_format tmm_cpu_nvfp4 = {TMM_BAND_FORMAT(codes), .scale_sums = scale_sums};
