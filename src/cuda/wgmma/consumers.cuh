// The warps that multiply what is in the wgmma kernel's ring.
#pragma once

#include "cuda/common/panel_reader.cuh"
#include "cuda/wgmma/ring.cuh"

namespace tmm {

// Takes a warp through every `slices`-th chunk, and hands stages back to the producers.
//
// Every lane says so in its own block, which costs no more than one and is what racecheck follows.
// Lane i also tells the i-th other sharer, but only of a stage that will be filled again: otherwise
// that block may have ended.
template <tmm_encoding ENCODING, int TOKENS>
struct Walk {
    struct Release {
        uint32_t barrier; // 0 for none.
        bool tells_sharer;
    };

    Ring<ENCODING, TOKENS> ring;
    const int slices;
    int chunks_left;
    uint32_t to_sharer; // From a barrier here to the same one there.
    int last_refilled;
    Release running = {};

    static TMM_DEVICE int arrivals_a_warp(const Arguments &a) {
        return 32 + sharers_of<TOKENS>(a) - 1;
    }

    TMM_DEVICE Walk(const Arguments &a, const Tile &tile, Ring<ENCODING, TOKENS> start, int slice)
        : ring(start), slices(a.schedule.slices), chunks_left(tile.chunks - slice) {
        const int lane = threadIdx.x % 32, sharers = sharers_of<TOKENS>(a);
        const int sharer = (tile.sharer + lane) & (sharers - 1);
        ring.stage = slice;
        to_sharer = address_in_block(sharer * a.schedule.splits + tile.split, ring.empty(0)) -
                    ring.empty(0);
        last_refilled = lane > 0 && lane < sharers ? ring.stages : INT_MAX;
    }

    // Calls start(stage), which starts a chunk's wgmmas, and releases a stage whose wgmmas have
    // ended. With OVERLAP that is the stage before, so that the tensor cores never run dry; it pays
    // once they have many tokens to multiply.
    template <bool OVERLAP, typename Start>
    TMM_DEVICE void step(Start start) {
        ring.wait_until_full();
        start(ring);
        const Release started = {ring.empty(ring.stage), chunks_left > last_refilled};
        ring.advance(slices);
        chunks_left -= slices;
        wgmma_wait<OVERLAP>();
        const Release ended = OVERLAP ? running : started;
        if (!OVERLAP || ended.barrier) arrive(ended.barrier);
        if (ended.tells_sharer) arrive_in_cluster(ended.barrier + to_sharer);
        running = started;
    }
};

template <typename T, int TOKENS, bool ADD>
TMM_DEVICE void start_chunk(float (&sums)[TOKENS / 2], Fragments &w, const char *x_tile) {
    const uint64_t x = swizzled_tile(shared_address(x_tile));
    pin(w);
    wgmma_fence();
    wgmma<T, TOKENS, ADD>(sums, w, x);
#pragma unroll
    for (int s = 1; s < STEPS; s++) wgmma<T, TOKENS, true>(sums, w + 4 * s, x + 2 * s);
    wgmma_commit();
}

// Whole panels of plain weights: the tensor cores read them where they lie.
template <typename T, tmm_encoding ENCODING, int TOKENS>
TMM_DEVICE void consume_in_place(float (&sums)[TOKENS / 2], Walk<ENCODING, TOKENS> walk,
                                 int panel) {
    const int first_panel = panel / TMM_PANELS_PER_WARPGROUP * TMM_PANELS_PER_WARPGROUP;
#pragma unroll 1
    while (walk.chunks_left > 0) {
        walk.template step<TOKENS >= TMM_WGMMA_WIDE_TOKENS>([&](const auto &stage) {
            const uint64_t w =
                swizzled_tile(shared_address(stage.weights()) + first_panel * TMM_WIDE_UNIT_BYTES);
            const uint64_t x = swizzled_tile(shared_address(stage.x()));
            wgmma_fence();
#pragma unroll
            for (int s = 0; s < STEPS; s++) wgmma<T, TOKENS>(sums, w + 2 * s, x + 2 * s);
            wgmma_commit();
        });
    }
    wgmma_wait<0>();
}

template <typename T, tmm_encoding ENCODING, int TOKENS>
TMM_DEVICE void consume_decoded(float (&sums)[TOKENS / 2], Walk<ENCODING, TOKENS> walk,
                                const PanelReader<T, ENCODING> &reader) {
    constexpr bool OVERLAP = TOKENS >= TMM_WGMMA_WIDE_TOKENS;
    const auto step = [&](Fragments &w) {
        walk.template step<OVERLAP>([&](const auto &stage) {
            reader.read(w, stage.weights(), threadIdx.x % 32);
            start_chunk<T, TOKENS, true>(sums, w, stage.x());
        });
    };
    // No third step for an odd count: ptxas 13.0 gives it the registers that are still being read.
    Fragments even, odd;
#pragma unroll 1
    while (walk.chunks_left > 0) {
        step(even);
        if (OVERLAP && walk.chunks_left <= 0) break;
        if (OVERLAP) step(odd);
    }
    wgmma_wait<0>();
}

template <typename T, tmm_encoding ENCODING, int TOKENS>
TMM_DEVICE void consume_scaled(float (&sums)[TOKENS / 2], Walk<ENCODING, TOKENS> walk,
                               const PanelReader<T, ENCODING> &reader) {
#pragma unroll 1
    while (walk.chunks_left > 0) {
        float chunk_sums[TOKENS / 2];
        float2 scales;
        Fragments w;
        walk.template step<false>([&](const auto &stage) {
            // First, so that they arrive with the fragments: a release can overtake a load.
            scales = reader.block_scales(stage.weights());
            __syncwarp();
            reader.read(w, stage.weights(), threadIdx.x % 32);
            start_chunk<T, TOKENS, false>(chunk_sums, w, stage.x());
        });
        pin(chunk_sums);
        add_scaled(sums, chunk_sums, scales);
    }
}

} // namespace tmm
