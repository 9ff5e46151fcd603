// Decoding a unit (layout.h) into the tensor cores' A fragments.
//
// Lane 4g + t holds 32 values: row g of each half of the panel, in four steps of 16 k. Quad q is
// its four values of half q % 2 in step q / 2, at k = 2t, 2t + 1, 2t + 8 and 2t + 9. Every encoding
// gives the same fragments, so all sum in the same order.
//
//   tiled     four 16-byte words a lane, one a step: the fragments as they are.
//   fp8       two 16-byte words a lane: the codes of the eight quads. With block scales, the
//             trailer holds two scales a half, since its 8 rows may lie in two blocks.
//   lossless  two 16-byte words with the low bytes of the eight quads, and one with 4 bits a value:
//             the sign, and an index into the row's table of eight high bytes. A high byte that
//             the table lacks is mended by a patch, before the multiplication, so that an infinite
//             x meets the true value. The trailer holds up to eight patches, or names the spill
//             lines that hold them all, two a lane in each.
#pragma once

#include "cuda/plan/layout.h"
#include "cuda/ptx/portable.cuh"

namespace tmm {

constexpr int STEPS = TMM_CHUNK / 16;
constexpr int QUADS = 2 * STEPS;
using Fragments = uint32_t[4 * STEPS];

// The two registers of a quad.
TMM_DEVICE constexpr int fragment_of(int quad, int pair) {
    return quad / 2 * 4 + quad % 2 + 2 * pair;
}

// The k, within its chunk, of value `place` of a lane's quad.
TMM_DEVICE int column_of(int lane, int quad, int place) {
    return quad / 2 * 16 + lane % 4 * 2 + place % 2 + place / 2 * 8;
}

// Reads a lane's words from `first` on, where the lanes' 16-byte pieces take turns.
template <int COUNT>
TMM_DEVICE void read_words(uint32_t (&words)[COUNT], const char *unit, int first, int lane) {
    const uint4 *pieces = reinterpret_cast<const uint4 *>(unit) + first / 4 * 32 + lane;
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++) {
        const uint4 v = pieces[i * 32];
        words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
}

// A row's table is seven consecutive high bytes and a free one (zero, in a pruned row), stored as
// first | free << 8.
constexpr int TABLE_WINDOW = 7;

TMM_DEVICE uint2 expand_table(uint32_t stored) {
    const uint32_t first = (stored & 0xFF) * 0x01010101U;
    return {first + 0x03020100U, permute_bytes(first + 0x07060504U, stored, 0x5210)};
}

// A patch is lane:5 quad:3 place:2 flip:6. It flips bits 1 to 6 of the high byte; the packer gets
// bit 0 right by its choice of index. No flip means no patch, or, in SPILLED, "see the spill
// lines".
constexpr int TRAILER_PATCHES = TMM_TRAILER_BYTES / 2;
constexpr uint32_t SPILLED = 1 << 6;

struct SpillTrailer {
    uint32_t marker, lines;
    uint64_t first_line;
};

TMM_DEVICE uint32_t make_patch(int lane, int quad, int place, uint32_t flip) {
    return lane << 11 | quad << 8 | place << 6 | flip >> 1;
}

// `high` holds the quads from `first_quad` on, counted through all lanes.
TMM_DEVICE void apply_patch(uint32_t (&high)[QUADS], uint32_t patch, int first_quad) {
    const uint32_t flip = (patch & 63) << 1 << (patch >> 3 & 24);
    const uint32_t quads = __funnelshift_lc(0, 1, (patch >> 8) - first_quad); // None past 31.
#pragma unroll
    for (int q = 0; q < QUADS; q++) flip_if(quads & 1 << q, high[q], flip);
}

TMM_DEVICE void apply_patches(uint32_t (&high)[QUADS], const char *trailer, const uint32_t *spill,
                              int first_quad) {
    const SpillTrailer *where = reinterpret_cast<const SpillTrailer *>(trailer);
    if (where->marker == SPILLED) {
#pragma unroll 1
        for (uint32_t line = 0; line < where->lines; line++) {
            const uint32_t two = spill[(where->first_line + line) * 32 + first_quad / QUADS];
            apply_patch(high, two & 0xFFFF, first_quad);
            apply_patch(high, two >> 16, first_quad);
        }
        return;
    }
#pragma unroll 1
    for (int i = 0; i < TRAILER_PATCHES; i++) {
        const uint32_t patch = reinterpret_cast<const uint16_t *>(trailer)[i];
        if (patch == 0) break;
        apply_patch(high, patch, first_quad);
    }
}

// The tables of a half row and its partner.
template <tmm_encoding ENCODING>
TMM_DEVICE uint32_t stored_tables(const void *row_info, int row) {
    return ENCODING == TMM_ENCODING_LOSSLESS ? static_cast<const uint32_t *>(row_info)[row] : 0;
}

// Reads the units of one panel. `row` is the lane's half row in the whole weight.
template <typename T, tmm_encoding ENCODING>
struct PackedReader {
    uint2 tables[2];
    const uint32_t *spill;
    int scale_slots[2];

    TMM_DEVICE void open(uint32_t stored, const uint32_t *spill_lines, int half, int row) {
        if constexpr (ENCODING == TMM_ENCODING_LOSSLESS) {
            tables[0] = expand_table(stored), tables[1] = expand_table(stored >> 16);
            spill = spill_lines;
        } else if constexpr (ENCODING == TMM_ENCODING_FP8_BLOCKS) {
            const int panel_start = half + row / TMM_HALF_PANEL * TMM_HALF_PANEL;
            scale_slots[0] = 0;
            scale_slots[1] = 2 + (half + row) / TMM_SCALE_BLOCK - panel_start / TMM_SCALE_BLOCK;
        }
    }

    TMM_DEVICE void read(Fragments &out, const char *unit, int lane) const {
        if constexpr (ENCODING == TMM_ENCODING_TILED) {
            read_words(out, unit, 0, lane);
        } else if constexpr (ENCODING == TMM_ENCODING_LOSSLESS) {
            read_lossless(out, unit, lane);
        } else {
            read_fp8(out, unit, lane);
        }
    }

    TMM_DEVICE float block_scale(const char *unit, int half) const {
        return reinterpret_cast<const float *>(unit + TMM_FP8_BODY_BYTES)[scale_slots[half]];
    }

   private:
    TMM_DEVICE void read_lossless(Fragments &out, const char *unit, int lane) const {
        const char *trailer = unit + TMM_LOSSLESS_BODY_BYTES;
        const uint32_t patches = *reinterpret_cast<const uint32_t *>(trailer); // The first two.
        // The votes tell ptxas that the warp stays together.
        const bool patched = __any_sync(~0U, patches != 0);
        const bool several = __any_sync(~0U, patches > 0xFFFF || patches == SPILLED);
        uint32_t codes[STEPS], low[QUADS], high[QUADS];
        read_words(codes, unit, QUADS, lane);
        read_words(low, unit, 0, lane);
#pragma unroll
        for (int s = 0; s < STEPS; s++) {
            const uint32_t index = codes[s] & 0x77777777U;
            high[2 * s] = permute_bytes(tables[0].x, tables[0].y, index) | (codes[s] & 0x80808080U);
            high[2 * s + 1] = permute_bytes(tables[1].x, tables[1].y, index >> 16) |
                              (codes[s] << 4 & 0x80808080U);
        }
        if (__builtin_expect(patched, false)) {
            if (__builtin_expect(several, false)) {
                apply_patches(high, trailer, spill, lane * QUADS);
            } else {
                apply_patch(high, patches, lane * QUADS);
            }
        }
#pragma unroll
        for (int q = 0; q < QUADS; q++) {
            out[fragment_of(q, 0)] = permute_bytes(low[q], high[q], 0x5140);
            out[fragment_of(q, 1)] = permute_bytes(low[q], high[q], 0x7362);
        }
    }

    // Moves the fields of two sign-extended codes into place, then corrects the exponent's bias.
    // NaN comes out as 480; the packer makes such a row's factor NaN instead.
    static TMM_DEVICE uint32_t widen(uint32_t codes) {
        uint32_t result;
        if constexpr (is_bf16<T>) {
            asm("fma.rn.bf16x2 %0, %1, %2, %3;"
                : "=r"(result)
                : "r"(codes << 4 & 0x87F087F0U), "r"(0x7B807B80U), "r"(0x80008000U));
        } else {
            asm("mul.f16x2 %0, %1, %2;"
                : "=r"(result)
                : "r"(codes << 7 & 0xBF80BF80U), "r"(0x5C005C00U));
        }
        return result;
    }

    TMM_DEVICE void read_fp8(Fragments &out, const char *unit, int lane) const {
        uint32_t codes[QUADS];
        read_words(codes, unit, 0, lane);
#pragma unroll
        for (int q = 0; q < QUADS; q++) {
            out[fragment_of(q, 0)] = widen(permute_bytes(codes[q], 0, 0x9180));
            out[fragment_of(q, 1)] = widen(permute_bytes(codes[q], 0, 0xB3A2));
        }
    }
};

} // namespace tmm
