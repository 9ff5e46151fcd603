// The two warps that fill the ring with cp.async, on GPUs that have no TMA. Each lane arrives at a
// stage's barrier once its own copies have landed.
#pragma once

#include "cuda/common/chunk_sources.cuh"
#include "cuda/ring/ring.cuh"

namespace tmm {

// Calls copy(chunk) for each of the tile's chunks, once its stage is empty.
template <typename Ring, typename Copy>
TMM_DEVICE void copy_chunks(const Arguments &a, const Tile &tile, Ring &ring, Copy copy) {
    if (in_cluster(a)) cluster_wait();
#pragma unroll 1
    for (int i = 0; i < tile.chunks; i++, ring.advance()) {
        if (i >= ring.stages) ring.wait_until_empty();
        copy(tile.first_chunk + i);
        arrive_after_copies(ring.full(ring.stage));
    }
    commit_copies();
    wait_for_copies<0>();
}

template <typename Ring>
TMM_DEVICE void copy_weights(const Arguments &a, const Tile &tile, Ring ring) {
    if (in_cluster(a)) cluster_arrive();
    let_next_kernel_start();
    if constexpr (Ring::ENCODING == TMM_ENCODING_PLAIN) {
        const int rows = a.schedule.panels * TMM_HALF_PANEL;
        const AlignedRows<0> first(half_of_tile(a, tile, 0, rows)),
            second(half_of_tile(a, tile, 1, rows));
        if (!a.static_weight) wait_for_previous_kernel();
        copy_chunks(a, tile, ring, [&](int chunk) {
            first.fetch(ring.weights(), chunk);
            second.fetch(ring.weights() + ring.weight_bytes / 2, chunk);
        });
    } else {
        const PanelSource<Ring::ENCODING, 0, false> units(a, tile);
        copy_chunks(a, tile, ring, [&](int chunk) { units.fetch(ring.weights(), chunk); });
    }
}

template <typename Ring>
TMM_DEVICE void copy_x(const Arguments &a, const Tile &tile, Ring ring) {
    if (in_cluster(a)) cluster_arrive();
    const AlignedRows<Ring::TOKENS> x(
        {a.x, a.x_access, tile.batch, tile.first_token, tile.tokens, a.k});
    wait_for_previous_kernel();
    copy_chunks(a, tile, ring, [&](int chunk) {
#pragma unroll 1
        for (int i = 0; i < Ring::LINES; i++) {
            char *target = ring.x() + i * Ring::LINE_BYTES;
            const int line = chunk * Ring::LINES + i;
            if (a.aligned_x) {
                x.fetch(target, line);
            } else {
                gather_rows(target, a.x, tile.batch, tile.first_token, tile.tokens, line, a.k);
                __threadfence_block(); // The arrival orders only the asynchronous copies.
            }
        }
    });
}

} // namespace tmm
