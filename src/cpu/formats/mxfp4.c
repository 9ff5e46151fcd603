/* The MXFP4 format. */
#include "cpu/formats/bands.h"
#include "cpu/formats/e2m1.h"

static void choose_scale(void *scale, tmm_run_of_values group, float row_scale) {
    (void)row_scale;
    *(uint8_t *)scale = tmm_choose_mxfp4_scale(group);
}

static const tmm_band_codes codes = {
    .bits = 4, .values = e2m1_values, .choose_scale = choose_scale, .round = round_to_e2m1};

const tmm_cpu_format tmm_cpu_mxfp4 = {TMM_BAND_FORMAT(codes)};
