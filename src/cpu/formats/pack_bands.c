/* Writing bands, from a checkpoint's codes and scales or by quantising. */
#include <stdatomic.h>

#include "cpu/common/gather.h"
#include "cpu/formats/bands.h"
#include "cpu/formats/visit.h"
#include "error/fail.h"

/* Codes that are rounded or reordered at once. */
#define BATCH 256

typedef struct pack_job {
    const tmm_weight *packed;
    const tmm_pack_source *source;
    const tmm_band_codes *codes;
    tmm_band_layout layout;
    _Atomic uint16_t largest; /* Of the values to quantise, as bits. */
    float row_scale;          /* Likewise. */
} pack_job;

static uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    const uint32_t differences = (word ^ word >> distance) & mask;
    return word ^ differences ^ differences << distance;
}

/* Takes four bytes of a row of codes, as a checkpoint has them, to their form in a line. */
static uint32_t encode_word(uint32_t word, int bits, uint8_t sign_flip) {
    if (bits == 8) return word ^ sign_flip * 0x01010101U;
    return swap_bits(word, 0x0000F0F0, 12); /* Nibbles 0 to 7 become 0 4 2 6 1 5 3 7. */
}

/* Writes `count` codes in a checkpoint's form, and pads them to a whole round. */
static inline void write_codes(uint8_t *line, const uint8_t *codes, int64_t count, int bits,
                               uint8_t sign_flip) {
    const int64_t whole = (int64_t)((uint64_t)count / TMM_ROUND) * bits;
    for (int64_t j = 0; j < whole; j += 4, line += TMM_LINE_BYTES) {
        uint32_t word;
        memcpy(&word, codes + j, sizeof word);
        word = encode_word(word, bits, sign_flip);
        memcpy(line, &word, sizeof word);
    }
    if (count % TMM_ROUND == 0) return;
    uint32_t rest[2] = {0};
    memcpy(rest, codes + whole, (size_t)ceil_div(count % TMM_ROUND * bits, 8));
    for (int i = 0; i < bits / 4; i++) {
        const uint32_t word = encode_word(rest[i], bits, sign_flip);
        memcpy(line + i * TMM_LINE_BYTES, &word, sizeof word);
    }
}

/* Writes codes that have a byte each, from column `first` of a group on. */
static void write_batch(uint8_t *lines, int64_t first, uint8_t *codes, int64_t count,
                        const pack_job *job) {
    const int bits = job->codes->bits;
    uint8_t pairs[BATCH / 2];
    if (bits == 4) {
        if (count % 2) codes[count] = 0;
        for (int64_t j = 0; j < ceil_div(count, 2); j++) {
            pairs[j] = (uint8_t)(codes[2 * j] | codes[2 * j + 1] << 4);
        }
    }
    write_codes(lines + first * bits / 8 * TMM_BAND_ROWS, bits == 4 ? pairs : codes, count, bits,
                job->layout.sign_flip);
}

static void quantize_group(void *scale_bits, uint8_t *lines, const uint16_t *values, int64_t count,
                           const pack_job *job) {
    const tmm_dtype dtype = job->source->weight.dtype;
    job->codes->choose_scale(scale_bits, (tmm_run_of_values){values, 1, count, dtype},
                             job->row_scale);
    const float scale = widen_at(scale_bits, job->packed->scale_dtype) * job->row_scale;
    for (int64_t first = 0; first < count; first += BATCH) {
        const int64_t length = min64(BATCH, count - first);
        float wide[BATCH];
        uint8_t codes[BATCH];
        widen_all(wide, values + first, length, dtype);
        job->codes->round(codes, wide, length, scale);
        write_batch(lines, first, codes, length, job);
    }
}

static void reorder_group(uint8_t *lines, const uint8_t *row, const int32_t *order, int64_t count,
                          const pack_job *job) {
    const bool has_nibbles = job->codes->bits == 4;
    for (int64_t first = 0; first < count; first += BATCH) {
        const int64_t length = min64(BATCH, count - first);
        uint8_t codes[BATCH];
        for (int64_t j = 0; j < length; j++) {
            const uint32_t column = (uint32_t)order[first + j];
            codes[j] = has_nibbles ? row[column / 2] >> column % 2 * 4 & 15 : row[column];
        }
        write_batch(lines, first, codes, length, job);
    }
}

/* Copies a row's scales or zeros, of `size` bytes each, to its places in every group's header. */
static void copy_part(uint8_t *to, const tmm_operand *part, int64_t row, int64_t size, uint8_t flip,
                      const tmm_band_layout *layout) {
    const int64_t groups = layout->groups;
    const int64_t to_stride = layout->group_bytes;
    const int64_t stride = part->column_stride * size;
    const char *const from = (const char *)part->data + offset_of(part, 0, row, 0) * size;
    for (int64_t group = 0; group < groups; group++) {
        copy_element(to + group * to_stride, from + group * stride, size);
        if (flip) to[group * to_stride] ^= flip;
    }
}

static bool quantizes(const pack_job *job) {
    return job->source->weight.dtype != job->packed->dtype;
}

static void write_groups(const pack_job *job, int64_t to_row, int64_t row, const void *values) {
    const tmm_band_layout *const layout = &job->layout;
    const int64_t k = job->packed->k;
    const int64_t size = layout->encoding.group_size;
    const int bits = job->codes->bits;
    const bool has_codes = !quantizes(job);
    const int32_t *const order =
        job->packed->flags & TMM_HAS_GROUP_INDEX ? job->source->order : NULL;
    if (k == 0) return;
    const tmm_group_place place = group_place(job->packed, layout, to_row, 0);
    if (has_codes) copy_part(place.scale, &job->source->scale, row, place.scale_size, 0, layout);
    if (place.zero_size > 0) {
        const uint8_t flip = job->packed->zero == TMM_ZERO_INTEGER ? layout->sign_flip : 0;
        copy_part(place.zero, &job->source->zero, row, place.zero_size, flip, layout);
    }
    for (int64_t first = 0, offset = 0; first < k; first += size, offset += layout->group_bytes) {
        const int64_t count = min64(size, k - first);
        uint8_t *const lines = place.codes + offset;
        if (!has_codes) {
            quantize_group(place.scale + offset, lines, (const uint16_t *)values + first, count,
                           job);
        } else if (order) {
            reorder_group(lines, values, order + first, count, job);
        } else {
            write_codes(lines, (const uint8_t *)values + (first * bits >> 3), count, bits,
                        layout->sign_flip);
        }
    }
}

static void write_row(void *context, int64_t row, const void *values) {
    const pack_job *const job = context;
    /* The last row also fills the rest of its band. */
    const int64_t end = row + 1 < job->packed->n ? row + 1 : round_up(row + 1, TMM_BAND_ROWS);
    for (int64_t to_row = row; to_row < end; to_row++) write_groups(job, to_row, row, values);
    if (!job->codes->row_scale) return;
    const tmm_operand *const given = &job->source->row_scale;
    ((float *)packed_at(job->packed, job->layout.row_scales))[row] =
        given->dtype ? load_float(given, offset_of(given, 0, row, 0)) : job->row_scale;
}

static void note_largest(void *context, int64_t row, const void *values) {
    (void)row;
    pack_job *const job = context;
    const uint16_t found = tmm_largest_finite(values, job->packed->k, job->source->weight.dtype);
    uint16_t known = job->largest;
    while (found > known && !atomic_compare_exchange_weak(&job->largest, &known, found)) {
    }
}

tmm_status tmm_pack_bands(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    const tmm_operand *const weight = &source->weight;
    pack_job job = {packed, source, cpu_format_of(packed)->codes, tmm_band_layout_of(packed),
                    0,      1.0F};
    const int64_t width = quantizes(&job) ? packed->k : ceil_div(packed->k * job.codes->bits, 8);
    if (quantizes(&job) && job.codes->row_scale) {
        TMM_TRY(tmm_visit_rows(weight, packed->n, width, note_largest, &job, err));
        job.row_scale = job.codes->row_scale(tmm_widen_16(job.largest, weight->dtype));
    }
    TMM_TRY(tmm_visit_rows(weight, packed->n, width, write_row, &job, err));
    const int64_t order_bytes = job.layout.end - job.layout.order;
    if (order_bytes)
        memcpy(packed_at(packed, job.layout.order), source->order, (size_t)order_bytes);
    return TMM_OK;
}
