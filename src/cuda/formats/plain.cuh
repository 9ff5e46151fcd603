// A plain weight, once a kernel has copied its rows into shared memory.
#pragma once

#include "cuda/formats/unit.cuh"

namespace tmm {

// A stage holds the first half's rows of all its panels, and then the second's. Each is a swizzled
// tile [row][k] or, for a [k, n] weight, [k][row]; if that is narrower than 128 bytes, it is
// [panel][k][8 rows] instead.
template <typename T>
struct Reader<T, TMM_ENCODING_PLAIN> : LineReader {
    int offsets[STEPS];
    bool transposed;

    // `panel` is counted in the stage, and `load` takes the address of the stage.
    TMM_DEVICE void open(int stage_panels, int panel, bool stored_as_columns) {
        constexpr int HALF_UNIT = TMM_WIDE_UNIT_BYTES / 2;
        const int lane = lane_index(), line = lane % 8, half = lane / 8 % 2;
        transposed = stored_as_columns;
#pragma unroll
        for (int s = 0; s < STEPS; s++) {
            const int piece = 2 * s + lane / 16, k = 8 * piece + line;
            const int within = !transposed ? swizzled(panel * TMM_HALF_PANEL + line, piece)
                               : stage_panels * TMM_HALF_PANEL == TMM_LINE
                                   ? swizzled(k, panel)
                                   : panel * HALF_UNIT + k * 16;
            offsets[s] = half * stage_panels * HALF_UNIT + within;
        }
    }

    TMM_DEVICE void load(Unit &unit, const char *stage, int /*chunk*/) const {
        const uint32_t base = shared_address(stage);
        if (transposed) {
#pragma unroll
            for (int s = 0; s < STEPS; s++)
                load_matrices_transposed(unit.fragments + 4 * s, base + offsets[s]);
        } else {
#pragma unroll
            for (int s = 0; s < STEPS; s++)
                load_matrices(unit.fragments + 4 * s, base + offsets[s]);
        }
    }
};

} // namespace tmm
