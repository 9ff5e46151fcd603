/* The layout of bands, and reading them in portable C. */
#include "cpu/formats/bands.h"

#include "cpu/common/gather.h"

/* 0 to 15, as bf16. */
static const uint16_t unsigned_nibbles[16] = {0x0000, 0x3F80, 0x4000, 0x4040, 0x4080, 0x40A0,
                                              0x40C0, 0x40E0, 0x4100, 0x4110, 0x4120, 0x4130,
                                              0x4140, 0x4150, 0x4160, 0x4170};

static tmm_band_encoding encoding_of(const tmm_weight *packed, const tmm_band_codes *codes) {
    const int64_t scales_bytes = TMM_BAND_ROWS * (int64_t)tmm_dtype_size(packed->scale_dtype);
    const int64_t zeros_bytes[] = {
        [TMM_ZERO_FIXED] = 0, [TMM_ZERO_INTEGER] = TMM_BAND_ROWS, [TMM_ZERO_OFFSET] = scales_bytes};
    const bool is_fixed = packed->zero == TMM_ZERO_FIXED;
    return (tmm_band_encoding){
        .code_bits = codes->bits,
        .values = is_fixed ? codes->values : unsigned_nibbles,
        .fixed_zero = codes->bits == 8 && (is_fixed || packed->dtype == TMM_I8) ? 128 : 0,
        .zero = packed->zero,
        .scale_dtype = packed->scale_dtype,
        .scales_bytes = scales_bytes,
        .header_bytes = scales_bytes + zeros_bytes[packed->zero],
        .group_size = max64(packed->group_size, TMM_ROUND), /* An empty row's may be 0. */
        .columns = round_up(packed->k, TMM_ROUND)};
}

tmm_band_layout tmm_band_layout_of(const tmm_weight *packed) {
    const tmm_band_codes *const codes = cpu_format_of(packed)->codes;
    const tmm_band_encoding encoding = encoding_of(packed, codes);
    const int64_t column_bytes = TMM_BAND_ROWS * codes->bits / 8;
    tmm_band_layout layout = {
        .encoding = encoding,
        .sign_flip = packed->dtype == TMM_I8 ? 0x80 : 0,
        .groups = ceil_div(packed->k, encoding.group_size),
        .group_bytes = encoding.header_bytes + encoding.group_size * column_bytes};
    layout.band_bytes = layout.groups * encoding.header_bytes + encoding.columns * column_bytes;
    layout.row_scales = ceil_div(packed->n, TMM_BAND_ROWS) * layout.band_bytes;
    layout.order = layout.row_scales + (codes->row_scale ? packed->n * (int64_t)sizeof(float) : 0);
    layout.end = layout.order;
    if (packed->flags & TMM_HAS_GROUP_INDEX) layout.end += packed->k * (int64_t)sizeof(int32_t);
    return layout;
}

int64_t tmm_bands_bytes(const tmm_weight *packed) { return tmm_band_layout_of(packed).end; }

const int32_t *tmm_column_order(const tmm_weight *packed) {
    if (!(packed->flags & TMM_HAS_GROUP_INDEX) || packed->k == 0) return NULL;
    return packed_at(packed, tmm_band_layout_of(packed).order);
}

/* Reads whole rounds of a row's codes, as they are stored but with a byte each. */
static void read_lines(uint8_t *codes, const uint8_t *line, int64_t count, int bits) {
    for (int64_t j = 0; j < count; j += TMM_ROUND, line += TMM_LINE_BYTES) {
        uint32_t halves[2];
        memcpy(&halves[0], line, 4);
        if (bits == 8) {
            memcpy(&halves[1], line += TMM_LINE_BYTES, 4);
        } else {
            const uint32_t sorted = swap_middle_bytes(halves[0]);
            halves[0] = sorted & 0x0F0F0F0F, halves[1] = sorted >> 4 & 0x0F0F0F0F;
        }
        memcpy(codes + j, halves, sizeof halves);
    }
}

static void read_stored_codes(uint8_t *codes, const tmm_weight *packed,
                              const tmm_band_layout *layout, int64_t row, int64_t first,
                              int64_t count) {
    const int64_t size = layout->encoding.group_size;
    const int bits = layout->encoding.code_bits;
    for (int64_t group = first / size, j = 0; j < count; group++) {
        const int64_t skipped = first + j - group * size;
        const int64_t length = min64(size - skipped, count - j);
        const uint8_t *const lines = group_place(packed, layout, row, group).codes;
        read_lines(codes + j, lines + skipped * bits / 8 * TMM_BAND_ROWS, length, bits);
        j += length;
    }
}

void tmm_read_band_codes(void *codes, const tmm_weight *packed, int64_t row, int64_t first,
                         int64_t count) {
    const tmm_band_layout layout = tmm_band_layout_of(packed);
    read_stored_codes(codes, packed, &layout, row, first, count);
    for (int64_t j = 0; j < count; j++) ((uint8_t *)codes)[j] ^= layout.sign_flip;
}

static void decode_group(float *values, const uint8_t *codes, int64_t count,
                         const tmm_band_encoding *encoding, tmm_group_place place) {
    const float scale = widen_at(place.scale, encoding->scale_dtype);
    const float zero = encoding->zero == TMM_ZERO_INTEGER ? *place.zero : encoding->fixed_zero;
    if (encoding->code_bits == 8) {
        for (int64_t j = 0; j < count; j++) values[j] = (float)codes[j] - zero;
    } else {
        for (int64_t j = 0; j < count; j++)
            values[j] = widen_bf16(encoding->values[codes[j]]) - zero;
    }
    if (encoding->zero == TMM_ZERO_OFFSET) {
        const float offset = widen_at(place.zero, encoding->scale_dtype);
        for (int64_t j = 0; j < count; j++) values[j] = fmaf(values[j], scale, offset);
    } else {
        for (int64_t j = 0; j < count; j++) values[j] *= scale;
    }
}

void tmm_read_band_values(float *values, const tmm_weight *packed, int64_t row, int64_t first,
                          int64_t count) {
    const tmm_band_layout layout = tmm_band_layout_of(packed);
    const int64_t size = layout.encoding.group_size;
    uint8_t codes[TMM_READ_WIDTH];
    read_stored_codes(codes, packed, &layout, row, first, count);
    for (int64_t group = first / size, j = 0; j < count; group++) {
        const int64_t end = min64((group + 1) * size - first, count);
        decode_group(values + j, codes + j, end - j, &layout.encoding,
                     group_place(packed, &layout, row, group));
        j = end;
    }
    if (!cpu_format_of(packed)->codes->row_scale) return;
    const float row_scale = ((const float *)packed_at(packed, layout.row_scales))[row];
    for (int64_t j = 0; j < count; j++) values[j] *= row_scale;
}

static void unpack_group_part(const tmm_weight *packed, const tmm_band_layout *layout,
                              tmm_part part, const tmm_operand *out) {
    const int64_t size = (int64_t)tmm_dtype_size(out->dtype);
    for (int64_t row = 0; row < packed->n; row++) {
        for (int64_t group = 0; group < layout->groups; group++) {
            const tmm_group_place place = group_place(packed, layout, row, group);
            uint8_t *const to = (uint8_t *)out->data + offset_of(out, 0, row, group) * size;
            copy_element(to, part == TMM_PART_SCALE ? place.scale : place.zero, size);
            if (part == TMM_PART_ZERO) *to ^= layout->sign_flip;
        }
    }
}

void tmm_unpack_band_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out) {
    const tmm_band_layout layout = tmm_band_layout_of(packed);
    if (part == TMM_PART_ROW_SCALE) {
        for (int64_t row = 0; row < packed->n; row++) {
            const float *const scales = packed_at(packed, layout.row_scales);
            store_float(out, offset_of(out, 0, row, 0), scales[row]);
        }
    } else if (part == TMM_PART_GROUP_INDEX) {
        const int32_t *const order = tmm_column_order(packed);
        for (int64_t place = 0; place < packed->k; place++) {
            ((int32_t *)out->data)[offset_of(out, 0, column_at(order, place, packed->k), 0)] =
                (int32_t)(place / packed->group_size);
        }
    } else {
        unpack_group_part(packed, &layout, part, out);
    }
}
