// The ring kernel with mma.sync, which every GPU has. Its warps do not wait for each other, and
// need fewer registers than wgmma's, but each reads x from shared memory for itself.
#pragma once

#include "cuda/formats/multiply.cuh"
#include "cuda/ring/kernel.cuh"

namespace tmm {

// A value that is known only when all of a unit's x has been loaded. The last sum will do, unless
// ptxas reorders the groups of tokens, as it does with eight unscaled ones. test_sass.py checks it.
template <tmm_encoding ENCODING, int COUNT>
TMM_DEVICE uint32_t after_every_load(const float (&sums)[COUNT]) {
    uint32_t bits = __float_as_uint(sums[COUNT - 1]);
    if constexpr (COUNT > 16 && Traits<ENCODING>::SPAN_STRIPS == 0) {
#pragma unroll
        for (int i = 3; i < COUNT - 1; i += 4) bits |= __float_as_uint(sums[i]);
    }
    return bits;
}

template <typename T, tmm_encoding ENCODING, int TOKENS>
__global__ void __maxnreg__(tmm_registers(TMM_FAMILY_TMA, ENCODING, 1, TOKENS))
    ring_mma_kernel(const __grid_constant__ Arguments a, const __grid_constant__ CUtensorMap x_map,
                    const __grid_constant__ CUtensorMap weight_map) {
    run_ring<T, ENCODING, TOKENS, false>(
        a, x_map, weight_map, [&](auto &sums, auto walk, int /*panel*/, auto open_reader) {
            using BlockRing = decltype(walk.ring);
            const auto &reader = open_reader();
            const int line_bytes =
                BlockRing::MAY_FUSE_NORM ? a.block.x_line_bytes : BlockRing::LINE_BYTES;
            const int chunk_bytes = BlockRing::LINES * line_bytes;
            SharedX x = {BlockRing::fuses_norm(a)
                             ? shared_address(walk.ring.shared) + walk.chunk() * chunk_bytes
                             : shared_address(walk.ring.x()),
                         line_bytes, kept_in_register(place_in_x())};
#pragma unroll 1
            while (walk.chunks_left > 0) {
                typename Reader<T, ENCODING>::Unit unit;
                walk.load(reader, unit);
                multiply_unit<T, ENCODING>(sums, reader, unit, x);
                // An arrival can overtake the loads before it, so it is made to depend on them.
                auto stage = walk.advance();
                stage.barrier += after_every_load<ENCODING>(sums) & a.zero;
                walk.hand_back(stage);
                x.address += walk.slices * chunk_bytes;
                if (walk.ring.stage < walk.slices) x.address -= a.block.x_ring_bytes;
            }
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
