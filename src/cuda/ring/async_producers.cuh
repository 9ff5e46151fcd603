// The warps that fill the ring with cp.async, on GPUs that have no TMA. Each lane arrives at a
// stage's barrier once its own copies have landed.
#pragma once

#include "cuda/common/chunk_sources.cuh"
#include "cuda/ring/ring.cuh"

namespace tmm {

// The barrier of a stage at which its copies arrive.
enum class Arrival { FULL, LANDED };

// Calls copy(chunk) for each of the tile's chunks, once its stage is empty.
template <Arrival AT = Arrival::FULL, typename Ring, typename Copy>
TMM_DEVICE void copy_chunks(const Arguments &a, const Tile &tile, Ring &ring, Copy copy) {
    if (in_cluster(a)) cluster_wait();
#pragma unroll 1
    for (int i = 0; i < tile.chunks; i++, ring.advance()) {
        if (i >= ring.stages) ring.wait_until_empty();
        copy(tile.first_chunk + i);
        arrive_after_copies(AT == Arrival::FULL ? ring.full(ring.stage) : ring.landed(ring.stage));
    }
    commit_copies();
    wait_for_copies<0>();
}

// A copy holds its address registers for a while, so copies go in runs that share them.
constexpr int ROWS_A_RUN = 32, PIECES_A_RUN = 8;
constexpr int PARTS = tmm_producers(TMM_FAMILY_ASYNC);

// `part` tells an operand's producers apart.
template <typename Ring>
TMM_DEVICE void copy_weights(const Arguments &a, const Tile &tile, Ring ring, int part) {
    if (in_cluster(a)) cluster_arrive();
    let_next_kernel_start();
    if constexpr (Ring::ENCODING == TMM_ENCODING_PLAIN) {
        static_assert(PARTS == 2, "one for each half of the panels");
        const int count = a.schedule.panels * TMM_HALF_PANEL;
        const AlignedRows<ROWS_A_RUN> half(half_of_tile(a, tile, part, count));
        if (!a.static_weight) wait_for_previous_kernel();
        copy_chunks(a, tile, ring, [&](int chunk) {
            auto rows = half;
#pragma unroll 1
            for (int row = 0; row < count; row += ROWS_A_RUN, rows.move_to_next_rows())
                rows.fetch(ring.weights() + (part * count + row) * TMM_ROW_BYTES, chunk);
        });
    } else {
        constexpr int STRIDE = PARTS * 32 * 16;
        const int unit = unit_bytes<Ring::ENCODING>(a.matrix), bytes = tile.panels * unit;
        const int place = (32 * part + lane_index()) * 16;
        const char *units = tile.packed(a).units() + int64_t{tile.first_panel} * unit + place;
        const int64_t chunk_bytes = int64_t{a.panels} * unit;
        copy_chunks(a, tile, ring, [&](int chunk) {
            const char *source = units + chunk * chunk_bytes;
            const uint32_t target = shared_address(ring.weights()) + place;
#pragma unroll 1
            for (int run = 0; run < bytes; run += PIECES_A_RUN * STRIDE) {
#pragma unroll
                for (int i = 0; i < PIECES_A_RUN * STRIDE; i += STRIDE) {
                    copy_or_clear_16(i < bytes - run - place, target + run + i, source + run + i,
                                     false);
                }
            }
        });
    }
}

template <typename Ring>
TMM_DEVICE void copy_x(const Arguments &a, const Tile &tile, Ring ring, int part) {
    constexpr int SHARE = Ring::TOKENS > TMM_GROUP ? Ring::TOKENS / PARTS : TMM_GROUP;
    if (in_cluster(a)) cluster_arrive();
    const int first = tile.first_token + part * SHARE;
    const int tokens = min(SHARE, tile.tokens - part * SHARE);
    const AlignedRows<SHARE> x({a.x, a.x_access, tile.batch, first, tokens, a.k});
    wait_for_previous_kernel();
    copy_chunks(a, tile, ring, [&](int chunk) {
#pragma unroll 1
        for (int i = 0; i < Ring::LINES; i++) {
            char *target = ring.x() + i * Ring::LINE_BYTES + part * SHARE * TMM_ROW_BYTES;
            const int line = chunk * Ring::LINES + i;
            if (a.aligned_x) {
                x.fetch(target, line);
            } else {
                gather_rows(target, a.x, tile.batch, first, tokens, line, a.k);
                __threadfence_block(); // The arrival orders only the asynchronous copies.
            }
        }
    });
}

} // namespace tmm
