/* Takes a block of weight rows through the band or the digit kernel.
 *
 * A tile has one band from each part of the block, and the next tile has the bands after those, so
 * that the block is read as a few long streams. The sums are [row of x][weight row], from the start
 * of the block's first band.
 */
#include "cpu/formats/bands.h"

#include "cpu/walks/walk.h"

#define HEAD_BYTES 768

/* A block that starts inside a band may need a tile more. The extra line keeps the rows of sums in
 * different cache sets. */
int64_t tmm_band_sums_pitch(const tmm_kernels *kernels, int64_t count) {
    return round_up(count, kernels->band_tile) + kernels->band_tile + TMM_BAND_ROWS;
}

void tmm_walk_bands(const tmm_panel *panel, const tmm_block *block) {
    const tmm_weight *const packed = &panel->problem->packed;
    if (packed->k == 0) return;
    const tmm_band_layout layout = tmm_band_layout_of(packed);
    const int64_t first = block->first / TMM_BAND_ROWS;
    const int64_t count = ceil_div(block->first + block->count, TMM_BAND_ROWS) - first;
    const int64_t streams = panel->kernels->band_tile / TMM_BAND_ROWS;
    const int64_t tiles = ceil_div(count, streams);
    const uint8_t *const bands = packed_at(packed, first * layout.band_bytes);
    tmm_band_tile tile = {.encoding = layout.encoding,
                          .x = panel->x,
                          .x_sums = panel->x_sums,
                          .digits = panel->digits,
                          .m = panel->rows,
                          .row_pitch = tmm_band_sums_pitch(panel->kernels, block->count),
                          .band_pitch = tiles * TMM_BAND_ROWS,
                          .stage = block->room->band_stage};
    /* The kernel fetches ahead of itself, which leaves the start of each stream. */
    for (int64_t offset = 0; offset < HEAD_BYTES; offset += TMM_CACHE_LINE) {
        for (int64_t band = 0; band < count; band += tiles) {
            __builtin_prefetch(
                (const void *)((uintptr_t)bands + band * layout.band_bytes + offset));
        }
    }
    for (int64_t index = 0; index < tiles; index++) {
        for (int64_t stream = 0; stream < streams; stream++) {
            /* A short tile repeats its first band, into sums that nobody collects. */
            const int64_t band = index + stream * tiles;
            tile.bands[stream] = bands + (band < count ? band : index) * layout.band_bytes;
        }
        tile.sums = block->sums + index * TMM_BAND_ROWS;
        (panel->digits ? panel->kernels->multiply_digits : panel->kernels->multiply_bands)(&tile);
    }
}

void tmm_collect_bands(tmm_lines lines, const tmm_panel *panel, const tmm_block *block, int64_t row,
                       int64_t first) {
    const int64_t pitch = tmm_band_sums_pitch(panel->kernels, block->count);
    const float *const sums = block->sums + row * pitch + block->first % TMM_BAND_ROWS + first;
    for (int64_t i = 0; i < min64(TMM_LINES, panel->rows - row); i++) {
        memcpy(lines[i], sums + i * pitch, (size_t)block->count * sizeof *sums);
    }
}
