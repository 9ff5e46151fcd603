// Unpacking: a warp decodes one unit into shared memory and writes its rows 16 bytes a lane.
// Prefill unpacks whole layers, so this runs at the speed of a copy.
#include <cuda_fp8.h>

#include "cuda/common/arguments.cuh"
#include "cuda/formats/fragments.cuh"
#include "cuda/formats/pack.h"
#include "cuda/runtime/runtime.h"

namespace tmm {
namespace {

constexpr int WARPS = 8;
constexpr int PITCH = TMM_CHUNK + 8; // The padding keeps fragment stores free of conflicts.

struct Unpacking {
    const char *packed;
    tmm_cuda_layout layout;
    tmm_operand out, rows;
    int n, k;
    bool aligned; // Out takes 16-byte stores.

    TMM_DEVICE float scale(int row, int column) const {
        const bool blocks = layout.encoding == TMM_ENCODING_FP8_BLOCKS;
        const int64_t at = blocks ? int64_t{row / TMM_SCALE_BLOCK} * layout.scale_columns +
                                        column / TMM_SCALE_BLOCK
                                  : min(row, layout.scale_rows - 1);
        return reinterpret_cast<const float *>(packed + layout.scales)[at];
    }
};

// Leaves the unit's values, or its fp8 codes, in `tile`.
template <tmm_encoding ENCODING>
TMM_DEVICE void decode_unit(uint16_t (*tile)[PITCH], const Unpacking &u, int panel, int chunk,
                            int lane) {
    const char *unit =
        u.packed + u.layout.units +
        (int64_t{chunk} * u.layout.panels + panel) * TMM_UNIT_BYTES(u.layout.encoding);
    Fragments fragments;
    if constexpr (ENCODING == TMM_ENCODING_FP8) {
        uint32_t codes[QUADS];
        read_words(codes, unit, 0, lane);
#pragma unroll
        for (int q = 0; q < QUADS; q++) {
            fragments[fragment_of(q, 0)] = permute_bytes(codes[q], 0, 0x4140);
            fragments[fragment_of(q, 1)] = permute_bytes(codes[q], 0, 0x4342);
        }
    } else {
        PackedReader<__nv_bfloat16, ENCODING> reader;
        const int row = panel * TMM_HALF_PANEL + lane / 4;
        reader.open(stored_tables<ENCODING>(u.packed + u.layout.row_info, row),
                    reinterpret_cast<const uint32_t *>(u.packed + u.layout.spill), u.layout.half,
                    row);
        reader.read(fragments, unit, lane);
    }
#pragma unroll
    for (int q = 0; q < QUADS; q++) {
#pragma unroll
        for (int pair = 0; pair < 2; pair++) {
            uint16_t *at = &tile[lane / 4 + q % 2 * TMM_HALF_PANEL][column_of(lane, q, 2 * pair)];
            *reinterpret_cast<uint32_t *>(at) = fragments[fragment_of(q, pair)];
        }
    }
}

TMM_DEVICE float fp8_value(uint16_t code) {
    return __half2float(__nv_cvt_fp8_to_halfraw(static_cast<uint8_t>(code), __NV_E4M3));
}

// Writes eight decoded values of weight row `row`, from `column` on, to row `out_row`.
template <tmm_encoding ENCODING>
TMM_DEVICE void write_piece(const Unpacking &u, uint4 piece, int row, int out_row, int column) {
    if (column >= u.k) return;
    const int count = min(8, u.k - column);
    uint16_t values[8];
    memcpy(values, &piece, sizeof piece);
    if constexpr (ENCODING == TMM_ENCODING_FP8) {
        const float scale = u.scale(row, column);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float value = fp8_value(values[i]) * scale;
            if (u.out.dtype == TMM_BF16) {
                values[i] = __bfloat16_as_ushort(__float2bfloat16(value));
            } else if (u.out.dtype == TMM_F16) {
                values[i] = __half_as_ushort(__float2half(value));
            } else if (i < count && u.out.dtype == TMM_F32) {
                *element_at<float>(u.out, 0, out_row, column + i) = value;
            } else if (i < count) {
                *element_at<uint8_t>(u.out, 0, out_row, column + i) =
                    static_cast<uint8_t>(values[i]);
            }
        }
        if (u.out.dtype != TMM_BF16 && u.out.dtype != TMM_F16) return;
        memcpy(&piece, values, sizeof piece);
    }
    uint16_t *target = element_at<uint16_t>(u.out, 0, out_row, column);
    if (u.aligned && count == 8) {
        *reinterpret_cast<uint4 *>(target) = piece;
        return;
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        if (i < count) target[i * u.out.column_stride] = values[i];
    }
}

template <tmm_encoding ENCODING>
TMM_DEVICE void unpack_panel(uint16_t (*tile)[PITCH], const Unpacking &u, int panel, int chunk,
                             int lane) {
    decode_unit<ENCODING>(tile, u, panel, chunk, lane);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * TMM_HALF_PANEL; i += 4) {
        const int index = i + lane / 8, half_row = panel * TMM_HALF_PANEL + index % TMM_HALF_PANEL;
        const int row = half_row + index / TMM_HALF_PANEL * u.layout.half;
        if (half_row >= u.layout.half || row >= u.n) continue;
        write_piece<ENCODING>(u, reinterpret_cast<const uint4 *>(tile[index])[lane % 8], row, row,
                              chunk * TMM_CHUNK + lane % 8 * 8);
    }
}

template <tmm_encoding ENCODING>
TMM_DEVICE void unpack_row(uint16_t (*tile)[PITCH], const Unpacking &u, int out_row, int chunk,
                           int lane) {
    const int64_t row = u.rows.dtype == TMM_I32 ? *element_at<int32_t>(u.rows, 0, 0, out_row)
                                                : *element_at<int64_t>(u.rows, 0, 0, out_row);
    const int column = chunk * TMM_CHUNK + lane * 8;
    if (row < 0 || row >= u.n) {
        // All ones is NaN in every format.
        if (lane < 8) write_piece<ENCODING>(u, {~0U, ~0U, ~0U, ~0U}, 0, out_row, column);
        return;
    }
    const int second = row >= u.layout.half,
              half_row = static_cast<int>(row) - second * u.layout.half;
    decode_unit<ENCODING>(tile, u, half_row / TMM_HALF_PANEL, chunk, lane);
    __syncwarp();
    const uint16_t *values = tile[half_row % TMM_HALF_PANEL + second * TMM_HALF_PANEL];
    if (lane < 8)
        write_piece<ENCODING>(u, reinterpret_cast<const uint4 *>(values)[lane], row, out_row,
                              column);
}

// Grid x walks over panels or chosen rows, and grid y and the warps over chunks.
template <tmm_encoding ENCODING>
__global__ void __launch_bounds__(WARPS * 32) unpack(const Unpacking u) {
    __shared__ __align__(16) uint16_t tiles[WARPS][2 * TMM_HALF_PANEL][PITCH];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (int chunk = blockIdx.y * WARPS + warp; chunk < u.layout.chunks;
         chunk += gridDim.y * WARPS) {
        if (u.rows.dtype == TMM_DTYPE_NONE) {
            unpack_panel<ENCODING>(tiles[warp], u, blockIdx.x, chunk, lane);
        } else {
            unpack_row<ENCODING>(tiles[warp], u, blockIdx.x, chunk, lane);
        }
        __syncwarp();
    }
}

__global__ void unpack_scales(const float *scales, tmm_operand out, int64_t count, int columns) {
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += gridDim.x * blockDim.x) {
        *element_at<float>(out, 0, i / columns, i % columns) = scales[i];
    }
}

} // namespace
} // namespace tmm

using namespace tmm;

tmm_status tmm_cuda_unpack(const tmm_weight *packed, const tmm_unpack_target *target,
                           tmm_error *err) {
    const tmm_operand &out = target->out;
    const bool aligned = reinterpret_cast<uintptr_t>(out.data) % 16 == 0 &&
                         out.column_stride == 1 && out.row_stride % 8 == 0;
    const Unpacking u = {static_cast<const char *>(packed->data),
                         tmm_cuda_packed_layout(packed),
                         out,
                         target->rows,
                         static_cast<int>(packed->n),
                         static_cast<int>(packed->k),
                         aligned};
    const int64_t chunk_groups = tmm_ceil_div(u.layout.chunks, WARPS);
    const dim3 grid(target->rows.dtype == TMM_DTYPE_NONE ? u.layout.panels : target->count,
                    chunk_groups < 65535 ? chunk_groups : 65535);
    const auto kernel = packed->format == TMM_FORMAT_TILED      ? unpack<TMM_ENCODING_TILED>
                        : packed->format == TMM_FORMAT_LOSSLESS ? unpack<TMM_ENCODING_LOSSLESS>
                                                                : unpack<TMM_ENCODING_FP8>;
    kernel<<<grid, WARPS * 32, 0, static_cast<cudaStream_t>(target->stream)>>>(u);
    return tmm_cuda_check(cudaGetLastError(), "unpack a weight", err);
}

tmm_status tmm_cuda_unpack_scale(const tmm_weight *packed, const tmm_operand *out, void *stream,
                                 tmm_error *err) {
    const tmm_cuda_layout layout = tmm_cuda_packed_layout(packed);
    unpack_scales<<<64, 256, 0, static_cast<cudaStream_t>(stream)>>>(
        reinterpret_cast<const float *>(static_cast<const char *>(packed->data) + layout.scales),
        *out, int64_t{layout.scale_rows} * layout.scale_columns, layout.scale_columns);
    return tmm_cuda_check(cudaGetLastError(), "unpack the scales", err);
}
