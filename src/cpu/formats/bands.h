/* What the formats with scale groups share. Their bands are followed by the rows' own fp32 scales,
 * in a format that has them, and by the int32 order of the columns, in a weight that has one. */
#ifndef TMM_CPU_FORMATS_BANDS_H
#define TMM_CPU_FORMATS_BANDS_H

#include "cpu/formats/format.h"
#include "format/rounding.h"

/* What sets one such format apart. */
typedef struct tmm_band_codes {
    int bits;
    const uint16_t *values; /* 4-bit codes: what each stands for with a fixed zero, as bf16. */

    /* Quantising. `row_scale` is NULL for a format whose rows have no scales of their own. */
    float (*row_scale)(float largest);
    /* Writes one scale, of the weight's scale dtype. */
    void (*choose_scale)(void *scale, tmm_run_of_values group, float row_scale);
    /* Writes a byte for each code, of the weight's dtype. */
    void (*round)(uint8_t *codes, const float *values, int64_t count, float scale);
} tmm_band_codes;

typedef struct tmm_band_layout {
    tmm_band_encoding encoding;
    uint8_t sign_flip; /* Makes int8 codes and zeros unsigned, and back. */
    int64_t groups, group_bytes, band_bytes;
    int64_t row_scales, order, end; /* Offsets in bytes. */
} tmm_band_layout;

tmm_band_layout tmm_band_layout_of(const tmm_weight *packed);

/* The column at each place of a packed row. NULL for a weight, of any format, that is in order. */
const int32_t *tmm_column_order(const tmm_weight *packed);

/* One row's share of one group. Its codes are 4 bytes in each line. */
typedef struct tmm_group_place {
    uint8_t *scale, *zero, *codes;
    int64_t scale_size, zero_size;
} tmm_group_place;

static inline tmm_group_place group_place(const tmm_weight *packed, const tmm_band_layout *layout,
                                          int64_t row, int64_t group) {
    const tmm_band_encoding *const encoding = &layout->encoding;
    const int64_t lane = row % TMM_BAND_ROWS;
    const int64_t scale_size = encoding->scales_bytes / TMM_BAND_ROWS;
    const int64_t zero_size = encoding->header_bytes / TMM_BAND_ROWS - scale_size;
    uint8_t *const header =
        packed_at(packed, row / TMM_BAND_ROWS * layout->band_bytes + group * layout->group_bytes);
    return (tmm_group_place){header + lane * scale_size,
                             header + encoding->scales_bytes + lane * zero_size,
                             header + encoding->header_bytes + lane * 4, scale_size, zero_size};
}

static inline float widen_at(const void *element, tmm_dtype dtype) {
    return load_float(&(tmm_operand){.data = (void *)element, .dtype = dtype}, 0);
}

/* The entries of tmm_cpu_format. */
int64_t tmm_bands_bytes(const tmm_weight *packed);
tmm_status tmm_pack_bands(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);
void tmm_read_band_codes(void *codes, const tmm_weight *packed, int64_t row, int64_t first,
                         int64_t count);
void tmm_read_band_values(float *values, const tmm_weight *packed, int64_t row, int64_t first,
                          int64_t count);
void tmm_unpack_band_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out);

#define TMM_BAND_FORMAT(band_codes)                                                 \
    .encoding = TMM_AS_BANDS, .codes = &(band_codes), .min_bytes = tmm_bands_bytes, \
    .pack = tmm_pack_bands, .read_codes = tmm_read_band_codes,                      \
    .read_values = tmm_read_band_values, .unpack_part = tmm_unpack_band_part

#endif
