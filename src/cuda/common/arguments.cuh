// What both multiplication kernels are told, and the part of the problem that a block takes from
// it.
#pragma once

#include "cuda/plan/schedule.h"
#include "cuda/ptx/portable.cuh"

namespace tmm {

// Each 64 bytes cost a cache miss, so what the first request for weights needs comes first.
struct Arguments {
    int panels, half;
    int chunks_per_split, longer_splits; // The first `longer_splits` take one chunk more.
    int first_row_tile, first_batch;     // Of this launch, where one grid cannot hold them all.
    int m, n, k;
    bool static_weight, gate;
    bool whole_panels; // A plain weight that one box of the TMA can fetch, panel after panel.
    bool only_bias;    // Nothing else to finish, and a 16-bit output.
    bool vector_out;   // A 16-bit output whose half panels are aligned 16-byte pieces.
    uint16_t pace;     // Cycles between a block's first requests for weights (producers.cuh).
    tmm_cuda_schedule schedule;
    tmm_block_layout block;
    tmm_access weight_access, x_access;
    tmm_activation activation;
    tmm_operand weight, x, out, bias, residual; // A packed weight's data is its first unit.
    uint32_t half_inverse_of_round; // 2^31 over the panels in a round of owners (mailbox.cuh).
    const void *row_info;
    const uint32_t *spill;
};

struct Tile {
    int split, sharer, batch;
    bool spare;              // It only fills up a cluster, and repeats the last panel.
    int first_panel, panels; // Without those past the end of the weight.
    int first_token, tokens; // Likewise.
    int first_chunk, chunks;

    TMM_DEVICE Tile(const Arguments &a, int tile_panels, int tile_tokens)
        : split(place_in_cluster().x),
          sharer(place_in_cluster().y),
          batch(a.first_batch + blockIdx.z),
          spare(static_cast<int>(a.first_row_tile + blockIdx.y) * tile_panels >= a.panels),
          first_panel(
              min(static_cast<int>(a.first_row_tile + blockIdx.y) * tile_panels, a.panels - 1)),
          panels(min(tile_panels, a.panels - first_panel)),
          first_token(cluster_index_x() * tile_tokens),
          tokens(min(tile_tokens, a.m - first_token)),
          first_chunk(split * a.chunks_per_split + min(split, a.longer_splits)),
          chunks(a.chunks_per_split + (split < a.longer_splits)) {}

    TMM_DEVICE int first_row() const { return first_panel * TMM_HALF_PANEL; }
};

template <typename Element>
TMM_DEVICE Element *element_at(const tmm_operand &operand, int batch, int row, int column) {
    return static_cast<Element *>(operand.data) + batch * operand.batch_stride +
           row * operand.row_stride + column * operand.column_stride;
}

// Where 16-byte piece `piece` of a 128-byte row lies in a tile: the TMA's 128-byte swizzle.
TMM_DEVICE int swizzled(int row, int piece) {
    return row * TMM_ROW_BYTES + (piece ^ (row & 7)) * 16;
}

// The slow path, for any strides: a warp copies one chunk of `rows` rows into a swizzled tile.
TMM_DEVICE void gather_rows(char *tile, const tmm_operand &operand, int batch, int first_row,
                            int rows, int chunk, int k) {
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < rows * TMM_CHUNK; i += 32) {
        const int row = i / TMM_CHUNK, offset = i % TMM_CHUNK, column = chunk * TMM_CHUNK + offset;
        reinterpret_cast<uint16_t *>(tile + swizzled(row, offset / 8))[offset % 8] =
            column < k ? *element_at<uint16_t>(operand, batch, first_row + row, column) : 0;
    }
}

} // namespace tmm
