// Reads one panel's fragments from a stage of a ring in shared memory, whatever the encoding.
#pragma once

#include "cuda/common/arguments.cuh"
#include "cuda/formats/fragments.cuh"

namespace tmm {

// A panel past the end of the tile repeats the last one, whose trailer is real. Its sums are
// dropped.
TMM_DEVICE int existing(const Tile &tile, int panel) { return min(panel, tile.panels - 1); }

TMM_DEVICE int half_row(const Tile &tile, int panel, int lane) {
    return (tile.first_panel + existing(tile, panel)) * TMM_HALF_PANEL + lane / 4;
}

// Apart from `open`, so that a warp can do other things while this comes from memory.
template <tmm_encoding ENCODING>
TMM_DEVICE uint32_t load_tables(const Arguments &a, const Tile &tile, int panel, int lane) {
    return stored_tables<ENCODING>(a.row_info, half_row(tile, panel, lane));
}

// Block scales differ along k, so each chunk is summed alone and then scaled, in fp32.
template <int COUNT>
TMM_DEVICE void add_scaled(float (&sums)[COUNT], const float (&chunk_sums)[COUNT], float2 scales) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        sums[i] = fmaf(chunk_sums[i], i / 2 % 2 ? scales.y : scales.x, sums[i]);
}

template <typename T, tmm_encoding ENCODING, bool ANY_STRIDES = true>
struct PanelReader {
    PackedReader<T, ENCODING> packed;
    int offset;

    TMM_DEVICE void open(const Arguments &a, const Tile &tile, int /*stage_panels*/, int panel,
                         int lane, uint32_t tables) {
        offset = existing(tile, panel) * TMM_UNIT_BYTES(ENCODING);
        asm volatile("" : "+r"(tables)); // Or the compiler would wait for it where it was loaded.
        packed.open(tables, a.spill, a.half, half_row(tile, panel, lane));
    }

    TMM_DEVICE void read(Fragments &out, const char *stage, int lane) const {
        packed.read(out, stage + offset, lane);
    }

    TMM_DEVICE float2 block_scales(const char *stage) const {
        return {packed.block_scale(stage + offset, 0), packed.block_scale(stage + offset, 1)};
    }
};

// A stage holds the first half's rows and then the second's. Each is a swizzled tile [row][k] or,
// for a [k, n] weight, [k][row]; a tile narrower than 128 bytes is [panel][k][8 rows] instead.
template <typename T, bool ANY_STRIDES>
struct PanelReader<T, TMM_ENCODING_PLAIN, ANY_STRIDES> {
    int offsets[STEPS];
    bool transposed;

    TMM_DEVICE void open(const Arguments &a, const Tile &tile, int stage_panels, int panel,
                         int lane, uint32_t /*tables*/) {
        constexpr int HALF_UNIT = TMM_WIDE_UNIT_BYTES / 2;
        panel = existing(tile, panel);
        transposed = ANY_STRIDES && a.weight_access == TMM_ACCESS_COLUMNS;
        const int line = lane % 8, half = lane / 8 % 2;
#pragma unroll
        for (int s = 0; s < STEPS; s++) {
            const int piece = 2 * s + lane / 16, k = 8 * piece + line;
            const int within = !transposed ? swizzled(panel * TMM_HALF_PANEL + line, piece)
                               : stage_panels == TMM_WGMMA_COLUMN_PANELS
                                   ? swizzled(k, panel)
                                   : panel * HALF_UNIT + k * 16;
            offsets[s] = half * stage_panels * HALF_UNIT + within;
        }
    }

    TMM_DEVICE void read(Fragments &out, const char *stage, int /*lane*/) const {
        const uint32_t base = shared_address(stage);
        if (transposed) {
#pragma unroll
            for (int s = 0; s < STEPS; s++)
                load_matrices_transposed(out + 4 * s, base + offsets[s]);
        } else {
#pragma unroll
            for (int s = 0; s < STEPS; s++) load_matrices(out + 4 * s, base + offsets[s]);
        }
    }
};

} // namespace tmm
