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

template <typename Ring>
TMM_DEVICE uint64_t describe_x(const Ring &ring) {
    return swizzled_tile(shared_address(ring.x()));
}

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
    typename Walk<Ring>::Receipt running = {};
#pragma unroll 1
    while (walk.chunks_left > 0) {
        walk.ring.wait_until_full();
        const uint64_t w =
            swizzled_tile(shared_address(walk.ring.weights()) + first_panel * TMM_WIDE_UNIT_BYTES);
        const uint64_t x = describe_x(walk.ring);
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
    typename Walk<Ring>::Receipt running = {};
    const auto step = [&](LineReader::Unit &unit) {
        walk.load(reader, unit);
        start_steps<T, true>(sums, unit.fragments, describe_x(walk.ring));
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
#pragma unroll 1
    while (walk.chunks_left > 0) {
        float span_sums[SUMS];
        LineReader::Unit unit;
        walk.load(reader, unit);
        start_steps<T, false>(span_sums, unit.fragments, describe_x(walk.ring));
        const auto stage = walk.advance();
        wgmma_wait<0>();
        walk.hand_back(stage);
        pin(span_sums);
        add_scaled(sums, span_sums, unit.scales.factor);
    }
}

// Chunks of two lines, strip by strip: while one is multiplied, the next is decoded into other
// registers. In longer runs, all warpgroups would decode at once and then all wait for the tensor
// cores. With many tokens this goes on across chunks, at the price of handing each stage back
// later.
template <typename T, int SUMS, typename Ring, typename Reader>
TMM_DEVICE void consume_strips(float (&sums)[SUMS], Walk<Ring> walk, const Reader &reader) {
    using Format = Traits<Ring::ENCODING>;
    constexpr int SPAN = Format::SPAN_STRIPS, LAST = Format::STRIPS - 1;
    constexpr bool SHORT_OF_REGISTERS = SPAN > 0 && Ring::TOKENS > 64;
    constexpr bool LOOKS_AHEAD = Ring::WIDE && !SHORT_OF_REGISTERS;
    typename Reader::Unit unit;
    Strip w[2];
    Scales decoded;
    float span_sums[SUMS];
    typename Walk<Ring>::Receipt left = {};

    const auto decode = [&](int strip) { decoded = reader.decode(w[strip % 2], unit, strip); };
    const auto add_span = [&](float2 scales) {
        wgmma_wait<0>();
        pin(span_sums);
        add_scaled(sums, span_sums, scales);
    };

    if (LOOKS_AHEAD && walk.chunks_left > 0) walk.load(reader, unit), decode(0);
#pragma unroll 1
    while (walk.chunks_left > 0) {
        if (!LOOKS_AHEAD) walk.load(reader, unit), decode(0);
        const uint64_t chunk_of_x = describe_x(walk.ring);
#pragma unroll
        for (int strip = 0; strip <= LAST; strip++) {
            const uint64_t x = chunk_of_x + strip / 2 * (Ring::LINE_BYTES / 16) + strip % 2 * 4;
            const Scales scales = decoded;
            Strip &own = w[strip % 2];
            if constexpr (SPAN == 0) {
                start_steps<T, true>(sums, own, x);
            } else if (strip % SPAN == 0) {
                start_steps<T, false>(span_sums, own, x);
            } else {
                start_steps<T, true>(span_sums, own, x);
            }
            if (strip == LAST) left = walk.advance();
            const bool goes_on = strip < LAST || (LOOKS_AHEAD && walk.chunks_left > 0);
            if (strip == LAST && goes_on) walk.load(reader, unit);
            // The compiler drops what each load does not need, so this keeps only half a unit at
            // hand.
            if (SHORT_OF_REGISTERS && strip < LAST && (strip + 1) * Format::BODY_BYTES % 2048 == 0)
                reader.load(unit, walk.ring.weights(), walk.chunk());
            if (SPAN != 1) wgmma_wait<1>(); // Frees the other set of registers.
            if (SPAN == 0 && LOOKS_AHEAD && strip == 0) walk.template hand_back<true>(left);
            if (goes_on) decode((strip + 1) % Format::STRIPS);
            if constexpr (SPAN > 0) {
                if ((strip + 1) % SPAN == 0) add_span(scales.factor);
            }
            if constexpr (Format::HAS_OFFSETS) {
                if (!reader.has_offsets()) continue;
                fill_with_ones<T, Ring::ENCODING>(own);
                start_steps<T, false>(span_sums, own, x);
                add_span(scales.offset);
            }
        }
        if (SPAN == 0 && !LOOKS_AHEAD) wgmma_wait<0>();
        if (SPAN > 0 || !LOOKS_AHEAD) walk.hand_back(left);
    }
    wgmma_wait<0>();
}

template <typename T, tmm_encoding ENCODING, int TOKENS>
__global__ void __maxnreg__(tmm_registers(TMM_FAMILY_WGMMA, ENCODING, 1, TOKENS))
    wgmma_kernel(const __grid_constant__ Arguments a, const __grid_constant__ CUtensorMap x_map,
                 const __grid_constant__ CUtensorMap weight_map) {
    run_ring<T, ENCODING, TOKENS, true>(
        a, x_map, weight_map, [&](auto &sums, auto walk, int panel, auto open_reader) {
            if (ENCODING == TMM_ENCODING_PLAIN && a.whole_panels) {
                consume_in_place<T>(sums, walk, panel);
            } else if constexpr (Traits<ENCODING>::LINES > 1) {
                consume_strips<T>(sums, walk, open_reader());
            } else if constexpr (Traits<ENCODING>::SPAN_STRIPS > 0) {
                consume_scaled_lines<T>(sums, walk, open_reader());
            } else {
                consume_lines<T>(sums, walk, open_reader());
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
