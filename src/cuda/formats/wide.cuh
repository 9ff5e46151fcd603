// Unpacking a format of 16-bit values: a warp decodes one unit into shared memory, as it would for
// a multiplication, and writes its rows 16 bytes a lane. Prefill unpacks whole layers, so this runs
// at the speed of a copy.
#pragma once

#include "cuda/formats/packing.cuh"

namespace tmm {

constexpr int WIDE_WARPS = 8;
constexpr int WIDE_PITCH = TMM_LINE + 8; // The padding keeps fragment stores free of conflicts.
using WideTile = uint16_t[TMM_PANEL][WIDE_PITCH];

struct WideUnpacking {
    Storage storage;
    PackedMatrix matrix;
    tmm_operand out, rows;
    bool aligned;

    template <tmm_encoding ENCODING>
    TMM_DEVICE void decode(WideTile &tile, int panel, int chunk) const {
        const PackedWeight weight = {&matrix, 0};
        Reader<__nv_bfloat16, ENCODING> reader;
        LineReader::Unit unit;
        reader.open(weight, panel, fetch_row_info<ENCODING>(weight, panel));
        reader.load(unit, storage.unit(panel, chunk), chunk);
        for_lane_values<TMM_LINE>([&](int step, int r, int element, int index, int column) {
            if (element == 0)
                reinterpret_cast<uint32_t &>(tile[index][column]) = unit.fragments[4 * step + r];
        });
        __syncwarp();
    }

    // Writes eight values from `column` on.
    TMM_DEVICE void write(uint4 piece, int out_row, int column) const {
        if (column >= storage.k) return;
        uint16_t *target = element_of<uint16_t>(out, out_row, column);
        if (aligned && column + 8 <= storage.k) {
            *reinterpret_cast<uint4 *>(target) = piece;
            return;
        }
        uint16_t values[8];
        memcpy(values, &piece, sizeof piece);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (column + i < storage.k) target[i * out.column_stride] = values[i];
        }
    }

    template <tmm_encoding ENCODING>
    TMM_DEVICE void unpack_panel(WideTile &tile, int panel, int chunk) const {
        const int lane = lane_index();
        decode<ENCODING>(tile, panel, chunk);
#pragma unroll
        for (int i = 0; i < TMM_PANEL; i += 4) {
            const int index = i + lane / 8, row = storage.row_at({panel, index});
            if (row < 0) continue;
            write(reinterpret_cast<const uint4 *>(tile[index])[lane % 8], row,
                  chunk * TMM_LINE + lane % 8 * 8);
        }
    }

    template <tmm_encoding ENCODING>
    TMM_DEVICE void unpack_row(WideTile &tile, int out_row, int chunk) const {
        const int lane = lane_index();
        const int64_t row = chosen_row(rows, out_row);
        uint4 piece = {~0U, ~0U, ~0U, ~0U}; // NaN in either dtype.
        if (row >= 0 && row < storage.n) {
            const RowPlace place = storage.place_of(static_cast<int>(row));
            decode<ENCODING>(tile, place.panel, chunk);
            piece = reinterpret_cast<const uint4 *>(tile[place.index])[lane % 8];
        }
        if (lane < 8) write(piece, out_row, chunk * TMM_LINE + lane * 8);
    }
};

template <tmm_encoding ENCODING>
__global__ void __launch_bounds__(WIDE_WARPS * 32)
    unpack_wide(const __grid_constant__ WideUnpacking u) {
    __shared__ __align__(16) WideTile tiles[WIDE_WARPS];
    const int warp = threadIdx.x / 32;
    for (int chunk = blockIdx.y * WIDE_WARPS + warp; chunk < u.storage.layout.chunks;
         chunk += gridDim.y * WIDE_WARPS) {
        if (u.rows.dtype == TMM_DTYPE_NONE) {
            u.unpack_panel<ENCODING>(tiles[warp], blockIdx.x, chunk);
        } else {
            u.unpack_row<ENCODING>(tiles[warp], blockIdx.x, chunk);
        }
        __syncwarp();
    }
}

template <tmm_encoding ENCODING>
struct WidePacker {
    static void unpack(const Storage &s, const tmm_unpack_target &target) {
        const WideUnpacking u = {s, PackedMatrix::at(s.data, s.layout), target.out, target.rows,
                                 takes_16_byte_stores(target.out)};
        unpack_wide<ENCODING><<<unpacking_grid(s, target, WIDE_WARPS * TMM_LINE), WIDE_WARPS * 32,
                                0, static_cast<cudaStream_t>(target.stream)>>>(u);
    }

    static constexpr std::nullptr_t unpack_part = nullptr;
};

// Calls visit(step, register, element, row index, bits) for the lane's values that exist, in the
// block's panel.
template <typename Visit>
TMM_DEVICE void for_wide_values(const Storage &s, const tmm_operand &weight, int chunk,
                                Visit visit) {
    for_lane_values<TMM_LINE>([&](int step, int r, int element, int index, int offset) {
        const int row = s.row_at({static_cast<int>(blockIdx.x), index});
        const int column = chunk * TMM_LINE + offset;
        if (row >= 0 && column < s.k)
            visit(step, r, element, index, uint32_t{*element_of<uint16_t>(weight, row, column)});
    });
}

} // namespace tmm
