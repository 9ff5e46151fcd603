// What every multiplication kernel is told.
#pragma once

#include "cuda/formats/unit.cuh"
#include "cuda/plan/schedule.h"

namespace tmm {

// Each 64 bytes cost a cache miss, so what the first request for weights needs comes first.
struct Arguments {
    int panels, half;
    int chunks_per_split, longer_splits; // The first `longer_splits` take one chunk more.
    int first_row_tile, first_batch;     // Of this launch, where one grid cannot hold them all.
    int m, n, k;
    bool static_weight, grouped;
    bool gate;         // In halves, so that the output has only the first.
    bool interleaved;  // A gate's partner is the next row.
    bool whole_panels; // A plain weight that one box of the TMA can fetch, panel after panel.
    bool only_bias;    // Nothing else to finish, and a 16-bit output.
    bool vector_out;   // A 16-bit output whose half panels are aligned 16-byte pieces.
    bool aligned_x;
    uint8_t zero;   // Which the compiler cannot know (mma_consumers.cuh).
    uint8_t x_rows; // In a box of the TMA, counted over all sharers.
    uint16_t pace;  // Cycles between a block's first requests for weights (tma_producers.cuh).
    tmm_cuda_schedule schedule;
    tmm_block_layout block;
    tmm_access weight_access, x_access;
    tmm_activation activation;
    uint32_t half_inverse_of_round; // 2^31 over the panels in a round of owners (mailbox.cuh).
    PackedMatrix matrix;
    tmm_operand x, out;
    tmm_operand weight; // Of a packed one, only the bytes from one expert to the next.
    tmm_operand bias, residual;
    float activation_constants[2];
    const tmm_row_group *groups;
    tmm_norm norm; // Read only if the schedule fuses it.
    const int32_t *listed_rows;
};

template <typename Element>
TMM_DEVICE Element *element_at(const tmm_operand &operand, int batch, int row, int column) {
    return static_cast<Element *>(operand.data) + batch * operand.batch_stride +
           row * operand.row_stride + column * operand.column_stride;
}

TMM_DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(~0U, value, distance);
    return value;
}

// The slow path, for any strides: a warp copies one line of `rows` rows into a swizzled tile.
TMM_DEVICE void gather_rows(char *tile, const tmm_operand &operand, int batch, int first_row,
                            int rows, int line, int k) {
#pragma unroll 4
    for (int i = lane_index(); i < rows * TMM_LINE; i += 32) {
        const int row = i / TMM_LINE, offset = i % TMM_LINE, column = line * TMM_LINE + offset;
        reinterpret_cast<uint16_t *>(tile + swizzled(row, offset / 8))[offset % 8] =
            column < k ? *element_at<uint16_t>(operand, batch, first_row + row, column) : 0;
    }
}

} // namespace tmm
