/* The codes of MXFP4 and NVFP4. */
#ifndef TMM_CPU_FORMATS_E2M1_H
#define TMM_CPU_FORMATS_E2M1_H

#include "format/rounding.h"

/* 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives, as bf16. */
static const uint16_t e2m1_values[16] = {0x0000, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040,
                                         0x4080, 0x40C0, 0x8000, 0xBF00, 0xBF80, 0xBFC0,
                                         0xC000, 0xC040, 0xC080, 0xC0C0};

static inline void round_to_e2m1(uint8_t *codes, const float *values, int64_t count, float scale) {
    for (int64_t j = 0; j < count; j++) codes[j] = (uint8_t)tmm_round_to_e2m1(values[j], scale);
}

#endif
