/* What the CPU back end knows of a packed format. Each format's file defines one of these. */
#ifndef TMM_CPU_FORMATS_FORMAT_H
#define TMM_CPU_FORMATS_FORMAT_H

#include "cpu/kernels/kernels.h"
#include "format/format.h"

/* The most columns that a reader is asked for. They start at a multiple of this. */
#define TMM_READ_WIDTH 512

typedef struct tmm_cpu_format {
    tmm_encoding encoding;
    const struct tmm_band_codes *codes; /* With TMM_AS_BANDS. */

    int64_t (*min_bytes)(const tmm_weight *packed);
    /* Optional, for a size that depends on the values. Sets nbytes, or picks another format. */
    tmm_status (*plan)(tmm_weight *packed, const tmm_operand *weight, tmm_error *err);
    tmm_status (*pack)(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);

    /* These read part of a row in its packed order, and may write on to the end of a step. Codes
     * have the weight's dtype, and a byte each if they are smaller. */
    void (*read_codes)(void *codes, const tmm_weight *packed, int64_t row, int64_t first,
                       int64_t count);
    /* Optional: without it, the codes are the values. */
    void (*read_values)(float *values, const tmm_weight *packed, int64_t row, int64_t first,
                        int64_t count);
    /* Optional, for a format that has parts. */
    void (*unpack_part)(const tmm_weight *packed, tmm_part part, const tmm_operand *out);

    /* Optional. Gives a tile of these rows what it needs beside their steps, from `column` on. */
    void (*start_tile)(tmm_row_tile *tile, const tmm_weight *packed, const int64_t *rows,
                       int64_t column);
    /* Optional. Applies what is left to the finished sums of rows [first, first + count). */
    void (*scale_sums)(float *sums, const tmm_weight *packed, int64_t first, int64_t count,
                       const tmm_kernels *kernels);
} tmm_cpu_format;

#define TMM_DECLARE_FORMAT(constant, name) extern const tmm_cpu_format tmm_cpu_##name;
TMM_PACKED_FORMATS(TMM_DECLARE_FORMAT)

/* To the kernels, a plain weight is a tiled one with strides of its own. */
static inline const tmm_cpu_format *cpu_format_of(const tmm_weight *packed) {
#define TMM_LIST_FORMAT(constant, name) [constant] = &tmm_cpu_##name,
    static const tmm_cpu_format *const formats[] = {[TMM_FORMAT_PLAIN] = &tmm_cpu_tiled,
                                                    TMM_PACKED_FORMATS(TMM_LIST_FORMAT)};
    return formats[packed->format];
}

static inline void *packed_at(const tmm_weight *packed, int64_t offset) {
    return (char *)packed->data + offset;
}

/* The distance between rows, in an encoding that has rows. */
static inline int64_t encoded_row_bytes(const tmm_weight *packed, tmm_encoding encoding) {
    return encoded_bytes(round_up(packed->k, TMM_STEP), encoding);
}

static inline uint8_t *encoded_step(const tmm_weight *packed, tmm_encoding encoding, int64_t row,
                                    int64_t column) {
    return packed_at(packed,
                     row * encoded_row_bytes(packed, encoding) + encoded_bytes(column, encoding));
}

#endif
