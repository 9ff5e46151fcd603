// The ring kernel with mma.sync, which every GPU has. Its warps do not wait for each other, and
// need fewer registers than wgmma's, but each reads x from shared memory for itself.
//
// With 128 tokens those reads are the limit. Warps then work in pairs: each multiplies both their
// panels by half of the tokens, and at the end they trade sums. That changes no sum's order. With
// 64, decoding each panel twice costs more than it saves.
#pragma once

#include "cuda/formats/multiply.cuh"
#include "cuda/ring/kernel.cuh"

namespace tmm {

// A value that is known only when all of a stage has been loaded. A panel's last sum will do,
// unless ptxas reorders the groups of tokens, as it does with many. test_sass.py checks it.
template <int PANELS, int COUNT>
TMM_DEVICE uint32_t after_every_load(const float (&sums)[PANELS][COUNT]) {
    uint32_t bits = __float_as_uint(sums[0][COUNT - 1]);
    if constexpr (COUNT > 16) {
#pragma unroll
        for (int i = 3; i < COUNT; i += 4) bits |= __float_as_uint(sums[PANELS - 1][i]);
    }
    return bits;
}

// Leaves each warp of a pair with all the tokens of its own panel, where it had half of both.
template <int COUNT>
TMM_DEVICE void trade_sums(float (&sums)[2][COUNT], uint32_t shared, int consumers) {
    constexpr int WARP_BYTES = COUNT / 4 * TMM_FRAGMENT_BYTES;
    const int warp = threadIdx.x / 32;
    const bool second = warp % 2;
    const uint32_t place = shared + 16 * lane_index();
    float traded[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) traded[i] = second ? sums[0][i] : sums[1][i];
    sync_threads(CONSUMER_BARRIER, 32 * consumers);
#pragma unroll
    for (int j = 0; j < COUNT / 4; j++)
        store_shared_16(place + warp * WARP_BYTES + j * TMM_FRAGMENT_BYTES, fragment(traded, j));
    sync_threads(CONSUMER_BARRIER, 32 * consumers);
#pragma unroll
    for (int j = 0; j < COUNT / 4; j++) {
        const uint4 got = load_shared_16(place + (warp ^ 1) * WARP_BYTES + j * TMM_FRAGMENT_BYTES);
        const uint32_t bits[] = {got.x, got.y, got.z, got.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (second) sums[0][4 * j + i] = __uint_as_float(bits[i]);
            if (!second) sums[1][4 * j + i] = __uint_as_float(bits[i]);
        }
    }
}

template <typename T, int SUMS, typename Ring, typename Reader, int PANELS>
TMM_DEVICE void consume_by_mma(const Arguments &a, float (&own_sums)[SUMS], Walk<Ring> walk,
                               int panel, const Reader (&readers)[PANELS]) {
    auto &sums = reinterpret_cast<float(&)[PANELS][SUMS / PANELS]>(own_sums);
    const uint32_t shared = shared_address(walk.ring.shared);
    const int line_bytes = Ring::MAY_FUSE_NORM ? a.block.x_line_bytes : Ring::LINE_BYTES;
    const int chunk_bytes = Ring::LINES * line_bytes;
    SharedX x = {
        Ring::fuses_norm(a) ? shared + walk.chunk() * chunk_bytes : shared_address(walk.ring.x()),
        line_bytes, kept_in_register(place_in_x())};
    x.address += panel % PANELS * (Ring::LINE_BYTES / PANELS);
#pragma unroll 1
    while (walk.chunks_left > 0) {
        typename Reader::Unit units[PANELS];
        walk.load(readers[0], units[0]);
        // Code for 8.x has too few registers for two decoded lossless units at once.
        constexpr bool IN_TURN = PANELS > 1 && !HAS_TMA && Traits<Ring::ENCODING>::HAS_TABLES;
        if constexpr (IN_TURN) multiply_unit<T, Ring::ENCODING>(sums[0], readers[0], units[0], x);
        if constexpr (PANELS > 1) readers[1].load(units[1], walk.ring.weights(), walk.chunk());
        if constexpr (IN_TURN) {
            multiply_unit<T, Ring::ENCODING>(sums[1], readers[1], units[1], x);
        } else {
            multiply_units<T, Ring::ENCODING, PANELS>(sums, readers, units, x);
        }
        // An arrival can overtake the loads before it, so it is made to depend on them.
        auto stage = walk.advance();
        stage.barrier += after_every_load(sums) & a.zero;
        walk.hand_back(stage);
        x.address += walk.slices * chunk_bytes;
        if (walk.ring.stage < walk.slices) x.address -= a.block.x_ring_bytes;
    }
    const int consumers =
        walk.slices * tmm_slice_warps(TMM_FAMILY_TMA, a.schedule.panels, Ring::TOKENS);
    if constexpr (PANELS > 1) {
        trade_sums(sums, shared, consumers);
    } else if (tmm_meets_at_end(TMM_FAMILY_TMA, Ring::TOKENS) && walk.slices > 1) {
        sync_threads(CONSUMER_BARRIER, 32 * consumers);
    }
}

template <typename T, tmm_encoding ENCODING, int TOKENS>
__global__ void __maxnreg__(tmm_registers(TMM_FAMILY_TMA, ENCODING, 1, TOKENS, BEFORE_HOPPER))
    ring_mma_kernel(const __grid_constant__ Arguments a, const __grid_constant__ CUtensorMap x_map,
                    const __grid_constant__ CUtensorMap weight_map) {
    run_ring<T, ENCODING, TOKENS, false>(
        a, x_map, weight_map, [&](auto &sums, auto walk, int panel, auto open_readers) {
            consume_by_mma<T>(a, sums, walk, panel, open_readers());
        });
}

template <typename T, tmm_encoding ENCODING>
struct RingMmaFamily {
    template <int TOKENS>
    struct Instance {
        static constexpr auto KERNEL = ring_mma_kernel<T, ENCODING, TOKENS>;
    };

    static tmm_status start(const Launch &launch) {
        return start_ring<Instance, tmm_most_tokens(TMM_FAMILY_TMA, ENCODING)>(launch);
    }
};

} // namespace tmm
