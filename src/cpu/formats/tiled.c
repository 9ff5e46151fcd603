/* The tiled format: 16-bit values as they are, in rows of whole steps. */
#include "cpu/formats/format.h"
#include "cpu/formats/visit.h"

static int64_t min_bytes(const tmm_weight *packed) {
    return packed->n * encoded_row_bytes(packed, TMM_AS_WORDS);
}

static void write_row(void *context, int64_t row, const void *values) {
    const tmm_weight *const packed = context;
    uint8_t *const to = encoded_step(packed, TMM_AS_WORDS, row, 0);
    const int64_t used = packed->k * (int64_t)sizeof(uint16_t);
    memcpy(to, values, (size_t)used);
    memset(to + used, 0, (size_t)(encoded_row_bytes(packed, TMM_AS_WORDS) - used));
}

static tmm_status pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    tmm_weight target = *packed;
    return tmm_visit_rows(&source->weight, packed->n, packed->k, write_row, &target, err);
}

static void read_codes(void *codes, const tmm_weight *packed, int64_t row, int64_t first,
                       int64_t count) {
    memcpy(codes, encoded_step(packed, TMM_AS_WORDS, row, first), (size_t)count * sizeof(uint16_t));
}

const tmm_cpu_format tmm_cpu_tiled = {
    .encoding = TMM_AS_WORDS,
    .min_bytes = min_bytes,
    .pack = pack,
    .read_codes = read_codes,
};
