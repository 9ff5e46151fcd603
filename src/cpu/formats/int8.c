/* The int8 format. */
#include "cpu/formats/bands.h"

static void choose_scale(void *scale, tmm_run_of_values group, float row_scale) {
    (void)row_scale;
    *(uint16_t *)scale = tmm_choose_integer_scale(group, 8);
}

static void round_values(uint8_t *codes, const float *values, int64_t count, float scale) {
    for (int64_t j = 0; j < count; j++)
        codes[j] = (uint8_t)tmm_round_to_integer(values[j], scale, 8);
}

static const tmm_band_codes codes = {
    .bits = 8, .choose_scale = choose_scale, .round = round_values};

const tmm_cpu_format tmm_cpu_int8 = {TMM_BAND_FORMAT(codes)};
