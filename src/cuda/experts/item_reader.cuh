// Multiplies a warp's panels of one item by its group's tokens, a chunk at a time.
#pragma once

#include "cuda/experts/crew.cuh"
#include "cuda/formats/multiply.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace tmm {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;
#else
constexpr bool HAS_WGMMA = false;
#endif

// As multiply_unit, but for four warps together, which then read x from shared memory only once.
// Each strip is waited for, which saves registers: the multiprocessor's other warps fill the gaps.
template <typename T, tmm_encoding ENCODING, int COUNT>
TMM_DEVICE void multiply_in_warpgroup(float (&sums)[COUNT], const Reader<T, ENCODING> &reader,
                                      typename Reader<T, ENCODING>::Unit &unit, const SharedX &x) {
    using Format = Traits<ENCODING>;
    constexpr int SPAN = Format::SPAN_STRIPS ? Format::SPAN_STRIPS : Format::STRIPS;
    Strip w;
    float span_sums[COUNT];
    const auto start = [&](int strip, bool adds) {
        const uint64_t place = swizzled_tile(x.address + strip / 2 * x.line_bytes) + strip % 2 * 4;
        float *target = Format::SPAN_STRIPS ? span_sums : sums;
        pin(w);
        wgmma_fence();
        if (adds) {
            wgmma<T, 2 * COUNT, true>(target, w, place);
        } else {
            wgmma<T, 2 * COUNT, false>(target, w, place);
        }
        wgmma<T, 2 * COUNT, true>(target, w + 4, place + 2);
        wgmma_commit();
        wgmma_wait<0>();
    };
    const auto add_span = [&](float2 scales) {
        pin(span_sums);
        add_scaled(sums, span_sums, scales);
    };
#pragma unroll
    for (int strip = 0; strip < Format::STRIPS; strip++) {
        const Scales scales = reader.decode(w, unit, strip);
        start(strip, !Format::SPAN_STRIPS || strip % SPAN > 0);
        if (Format::SPAN_STRIPS && (strip + 1) % SPAN == 0) add_span(scales.factor);
        if constexpr (Format::HAS_OFFSETS) {
            if (!reader.has_offsets()) continue;
            fill_with_ones<T, ENCODING>(w);
            start(strip, false);
            add_span(scales.offset);
        }
    }
    if (!Format::SPAN_STRIPS) pin(sums);
}

// A panel that is past the end repeats the warp's first, whose trailer is real.
template <typename T, tmm_encoding ENCODING, int PANELS>
struct ItemReader {
    static constexpr bool PLAIN = ENCODING == TMM_ENCODING_PLAIN;

    Reader<T, ENCODING> readers[PANELS];
    float2 factors[PANELS];
    int offsets[PANELS];

    // `units` is the warp's part of the item's first stage.
    TMM_DEVICE void open(const StreamArguments &a, Group group, int first_panel,
                         const char *units) {
#pragma unroll
        for (int p = 0; p < PANELS; p++) {
            factors[p] = {Traits<ENCODING>::FIRST_GAIN, Traits<ENCODING>::SECOND_GAIN};
            if constexpr (PLAIN) {
                offsets[p] = 0;
                readers[p].open(PANELS, p, PANELS > 1 && a.access == TMM_ACCESS_COLUMNS);
            } else {
                const int own = first_panel + p < a.panels ? p : 0;
                const int unit = unit_bytes<ENCODING>(a.matrix), row = half_row(own);
                const void *info = units + PANELS * unit;
                offsets[p] = own * unit;
                // 8.x would spill without this, and 12.0 with it.
                if (PANELS > 1 && BEFORE_HOPPER) offsets[p] = same_in_warp(offsets[p]);
                if (UnitSource<ENCODING, PANELS>::INFO_BYTES == TMM_PANEL * sizeof(float))
                    factors[p] = static_cast<const float2 *>(info)[row];
                readers[p].open(
                    {&a.matrix, group.expert() * a.expert_bytes}, first_panel + own,
                    Traits<ENCODING>::HAS_TABLES ? static_cast<const uint32_t *>(info)[row] : 0);
            }
        }
    }

    template <int COUNT>
    TMM_DEVICE void multiply(float (&sums)[PANELS][COUNT], int tokens, const char *units,
                             const SharedX &x, int chunk) const {
        if constexpr (PANELS > 1) {
            if (tokens > 16) return multiply_groups<4>(sums, units, x, chunk);
        }
        if constexpr (COUNT > 4) {
            if (tokens > 8) return multiply_groups<2>(sums, units, x, chunk);
        }
        if (tokens > 0) multiply_groups<1>(sums, units, x, chunk);
    }

    template <int COUNT>
    TMM_DEVICE void multiply_together(float (&sums)[PANELS][COUNT], const char *units,
                                      const SharedX &x, int chunk) const {
        if constexpr (HAS_WGMMA) {
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
                typename Reader<T, ENCODING>::Unit unit;
                readers[p].load(unit, units + offsets[p], chunk);
                multiply_in_warpgroup(sums[p], readers[p], unit, x);
            }
        }
    }

   private:
    template <int GROUPS, int COUNT>
    TMM_DEVICE void multiply_groups(float (&sums)[PANELS][COUNT], const char *units,
                                    const SharedX &x, int chunk) const {
        constexpr int STRIPS = Traits<ENCODING>::STRIPS;
        const auto multiply_panels = [&](const auto &tokens) {
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
                typename Reader<T, ENCODING>::Unit unit;
                // With a scale for each strip, ptxas would overlap the panels until it spills.
                if (GROUPS > 2 && Traits<ENCODING>::SPAN_STRIPS == 1 && !HAS_WGMMA) __syncwarp();
                readers[p].load(unit, units + offsets[p], chunk);
                multiply_unit<T, ENCODING>(reinterpret_cast<float(&)[4 * GROUPS]>(sums[p]),
                                           readers[p], unit, tokens);
            }
        };
        if constexpr (PANELS > 1 && GROUPS * STRIPS <= 4) { // More would take too many registers.
            HeldX<GROUPS, STRIPS> held;
            held.load(x);
            multiply_panels(held);
        } else {
            multiply_panels(x);
        }
    }
};

} // namespace tmm
