/* The int4 format. */
#include "cpu/formats/bands.h"

/* -8 to 7, as bf16. */
static const uint16_t centred[16] = {0xC100, 0xC0E0, 0xC0C0, 0xC0A0, 0xC080, 0xC040,
                                     0xC000, 0xBF80, 0x0000, 0x3F80, 0x4000, 0x4040,
                                     0x4080, 0x40A0, 0x40C0, 0x40E0};

static void choose_scale(void *scale, tmm_run_of_values group, float row_scale) {
    (void)row_scale;
    *(uint16_t *)scale = tmm_choose_integer_scale(group, 4);
}

static void round_values(uint8_t *codes, const float *values, int64_t count, float scale) {
    for (int64_t j = 0; j < count; j++)
        codes[j] = (uint8_t)(tmm_round_to_integer(values[j], scale, 4) + 8);
}

static const tmm_band_codes codes = {
    .bits = 4, .values = centred, .choose_scale = choose_scale, .round = round_values};

const tmm_cpu_format tmm_cpu_int4 = {TMM_BAND_FORMAT(codes)};
