// The ring kernel with Hopper's wgmma, which reads x from shared memory once for four panels, and
// goes on multiplying while the warps decode what comes next.
#pragma once

#include "cuda/formats/multiply.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring/kernel.cuh"

namespace tmm {

// Starts the wgmmas of COUNT / 4 steps. `x` describes the first of them.
template <typename T, bool ADD, int SUMS, int COUNT>
TMM_DEVICE void start_steps(float (&sums)[SUMS], uint32_t (&w)[COUNT], uint64_t x) {
    pin(w);
    wgmma_fence();
    wgmma<T, 2 * SUMS, ADD>(sums, w, x);
#pragma unroll
    for (int s = 1; s < COUNT / 4; s++) wgmma<T, 2 * SUMS, true>(sums, w + 4 * s, x + 2 * s);
    wgmma_commit();
}

// Describes the x of the stage that a ring is at. Stages differ by a sum, which saves a turn of a
// loop a dozen instructions as long as the compiler cannot take the first description apart.
template <typename Ring>
struct XTiles {
    uint64_t first;

    TMM_DEVICE explicit XTiles(const Ring &ring)
        : first(swizzled_tile(shared_address(ring.shared))) {
        asm volatile("" : "+l"(first));
    }

    TMM_DEVICE uint64_t at(const Ring &ring) const {
        return first + static_cast<uint32_t>(ring.stage * (Ring::X_BYTES / 16));
    }
};

// Leaves a stage whose wgmmas have been started, and hands back one whose wgmmas have ended. With
// many tokens that is the stage before, so that the tensor cores never run dry.
template <typename Ring>
TMM_DEVICE void leave_stage(Walk<Ring> &walk, typename Walk<Ring>::Receipt &running) {
    const auto started = walk.advance();
    wgmma_wait<Ring::WIDE>();
    walk.template hand_back<Ring::WIDE>(Ring::WIDE ? running : started);
    running = started;
}

// Whole panels of plain weights: the tensor cores read them where they lie.
template <typename T, int SUMS, typename Ring>
TMM_DEVICE void consume_in_place(float (&sums)[SUMS], Walk<Ring> walk, int panel) {
    const int first_panel = panel / TMM_PANELS_PER_WARPGROUP * TMM_PANELS_PER_WARPGROUP;
    const XTiles<Ring> tiles(walk.ring);
    typename Walk<Ring>::Receipt running = {};
#pragma unroll 1
    while (walk.chunks_left > 0) {
        walk.ring.wait_until_full();
        const uint64_t w =
            swizzled_tile(shared_address(walk.ring.weights()) + first_panel * TMM_WIDE_UNIT_BYTES);
        const uint64_t x = tiles.at(walk.ring);
        wgmma_fence();
#pragma unroll
        for (int s = 0; s < STEPS; s++) wgmma<T, Ring::TOKENS>(sums, w + 2 * s, x + 2 * s);
        wgmma_commit();
        leave_stage(walk, running);
    }
    wgmma_wait<0>();
}

// Chunks of one line, whose decoded values are exact.
template <typename T, int SUMS, typename Ring, typename Reader>
TMM_DEVICE void consume_lines(float (&sums)[SUMS], Walk<Ring> walk, const Reader &reader) {
    const XTiles<Ring> tiles(walk.ring);
    typename Walk<Ring>::Receipt running = {};
    const auto step = [&](LineReader::Unit &unit) {
        walk.load(reader, unit);
        start_steps<T, true>(sums, unit.fragments, tiles.at(walk.ring));
        leave_stage(walk, running);
    };
    // No third step for an odd count: ptxas 13.0 gives it the registers that are still being read.
    LineReader::Unit even, odd;
#pragma unroll 1
    while (walk.chunks_left > 0) {
        step(even);
        if (Ring::WIDE && walk.chunks_left <= 0) break;
        if (Ring::WIDE) step(odd);
    }
    wgmma_wait<0>();
}

// Chunks of one line, each summed apart and then scaled.
template <typename T, int SUMS, typename Ring, typename Reader>
TMM_DEVICE void consume_scaled_lines(float (&sums)[SUMS], Walk<Ring> walk, const Reader &reader) {
    const XTiles<Ring> tiles(walk.ring);
#pragma unroll 1
    while (walk.chunks_left > 0) {
        float span_sums[SUMS];
        LineReader::Unit unit;
        walk.load(reader, unit);
        start_steps<T, false>(span_sums, unit.fragments, tiles.at(walk.ring));
        const auto stage = walk.advance();
        wgmma_wait<0>();
        walk.hand_back(stage);
        pin(span_sums);
        add_scaled(sums, span_sums, unit.scales.factor);
    }
}

// Chunks of two lines, strip by strip: while one is multiplied, the next is decoded into other
// registers. In longer runs, all warpgroups would decode at once and then all wait for the tensor
// cores. With many tokens a chunk's last strip runs on into the next turn of the loop, at the price
// of handing each stage back later.
template <typename T, int SUMS, typename Ring, typename Reader>
TMM_DEVICE void consume_strips(float (&sums)[SUMS], Walk<Ring> walk, const Reader &reader) {
    using Format = Traits<Ring::ENCODING>;
    constexpr int SPAN = Format::SPAN_STRIPS, LAST = Format::STRIPS - 1;
    constexpr bool SHORT_OF_REGISTERS = SPAN > 0 && Ring::TOKENS > 64;
    // ptxas would wait for every wgmma of the other encoding with short spans.
    constexpr bool RUNS_ON = Ring::WIDE && !SHORT_OF_REGISTERS && !Format::HAS_OFFSETS &&
                             (SPAN != 1 || Format::HAS_ENTRIES);
    static_assert(SPAN <= 1 || SPAN == Format::STRIPS);
    typename Reader::Unit unit;
    Strip w[2];
    Scales running = {};
    float span_sums[SUMS] = {};
    typename Walk<Ring>::Receipt left = {};

    const auto add_span = [&](float2 scales) {
        wgmma_wait<0>();
        if constexpr (SPAN > 0) pin(span_sums), add_scaled(sums, span_sums, scales);
    };

    const XTiles<Ring> tiles(walk.ring);
#pragma unroll 1
    while (walk.chunks_left > 0) {
        walk.load(reader, unit);
        const uint64_t chunk_of_x = tiles.at(walk.ring);
#pragma unroll
        for (int strip = 0; strip <= LAST; strip++) {
            const uint64_t x = chunk_of_x + strip / 2 * (Ring::LINE_BYTES / 16) + strip % 2 * 4;
            Strip &own = w[strip % 2];
            // The compiler drops what each load does not need, so this keeps only part of a unit.
            if constexpr (SHORT_OF_REGISTERS) {
                if (strip > 0 && strip * Format::BODY_BYTES % 2048 == 0)
                    reader.load_words(unit, walk.ring.weights());
            }
            if (strip > 1 ? SPAN != 1 : RUNS_ON && (strip == 0 || SPAN == 0))
                wgmma_wait<1>(); // Frees `own`, unless adding a span has.
            if (SPAN == 0 && RUNS_ON && strip == 1) walk.template hand_back<true>(left);
            const Scales scales = reader.decode(own, unit, strip);
            if (SPAN > 0 && RUNS_ON && strip == 0) {
                pin(own);
                if (left.chunks_left) add_span(running.factor), walk.hand_back(left);
            }
            if (SPAN == 1 && strip > 0 && !Format::HAS_OFFSETS) add_span(running.factor);
            if constexpr (SPAN == 0) {
                start_steps<T, true>(sums, own, x);
            } else if (SPAN == 1 || strip == 0) {
                start_steps<T, false>(span_sums, own, x);
            } else {
                start_steps<T, true>(span_sums, own, x);
            }
            running = scales;
            if constexpr (Format::HAS_OFFSETS) {
                add_span(scales.factor);
                if (!reader.has_offsets()) continue;
                fill_with_ones<T, Ring::ENCODING>(own);
                start_steps<T, false>(span_sums, own, x);
                add_span(scales.offset);
            }
        }
        left = walk.advance();
        if (!RUNS_ON && !Format::HAS_OFFSETS) add_span(running.factor);
        if (!RUNS_ON) walk.hand_back(left);
    }
    if (RUNS_ON) add_span(running.factor);
}

template <typename T, tmm_encoding ENCODING, int TOKENS>
__global__ void __maxnreg__(tmm_registers(TMM_FAMILY_WGMMA, ENCODING, 1, TOKENS, BEFORE_HOPPER))
    wgmma_kernel(const __grid_constant__ Arguments a, const __grid_constant__ CUtensorMap x_map,
                 const __grid_constant__ CUtensorMap weight_map) {
    run_ring<T, ENCODING, TOKENS, true>(
        a, x_map, weight_map, [&](auto &sums, auto walk, int panel, auto open_readers) {
            if (ENCODING == TMM_ENCODING_PLAIN && a.whole_panels) {
                consume_in_place<T>(sums, walk, panel);
            } else if constexpr (Traits<ENCODING>::LINES > 1) {
                consume_strips<T>(sums, walk, open_readers()[0]);
            } else if constexpr (Traits<ENCODING>::SPAN_STRIPS > 0) {
                consume_scaled_lines<T>(sums, walk, open_readers()[0]);
            } else {
                consume_lines<T>(sums, walk, open_readers()[0]);
            }
        });
}

template <typename T, tmm_encoding ENCODING>
struct WgmmaFamily {
    template <int TOKENS>
    struct Instance {
        static constexpr auto KERNEL = wgmma_kernel<T, ENCODING, TOKENS>;
    };

    static tmm_status start(const Launch &launch) {
        return start_ring<Instance, tmm_most_tokens(TMM_FAMILY_WGMMA, ENCODING)>(launch);
    }
};

} // namespace tmm
