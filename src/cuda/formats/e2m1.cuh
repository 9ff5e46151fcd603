// The 4-bit floats of MXFP4 and NVFP4: a sign, two bits of exponent and one of mantissa.
//
// A word holds the four registers of a step, with the bits shuffled so that few instructions bring
// each code to bits 15 and 8 to 6 of its half. There it reads as its value times 2^-126 in bf16,
// and the multiplication that corrects this can apply the scale too.
//
//   register    0          1          2          3
//   sign        15         12         9          14
//   magnitude   8, 7, 6    5, 4, 3    2, 1, 0    11, 10, 13
#pragma once

#include "cuda/formats/coded.cuh"

namespace tmm {
namespace e2m1 {

// In fp16 the pair is its values times 2^-14.
template <typename T>
TMM_DEVICE uint32_t tiny_pair(uint32_t word, int r) {
    if (r == 3) {
        const uint32_t signs = word << 1 & BOTH_SIGNS;
        return is_bf16<T> ? signs | (word >> 3 & 0x01800180U) | (word >> 7 & 0x00400040U)
                          : signs | (word & 0x0C000C00U) | (word >> 4 & 0x02000200U);
    }
    return is_bf16<T> ? word << 3 * r & 0x81C081C0U
                      : (word << 3 * r & BOTH_SIGNS) | (word << (3 * r + 3) & 0x0E000E00U);
}

// `factors` holds those of the lane's two rows, the first half's in its low bits.
template <typename T>
TMM_DEVICE void decode_step(uint32_t *step, uint32_t word, uint32_t factors) {
#pragma unroll
    for (int r = 0; r < 4; r++)
        step[r] = multiply_by_one_of<T>(tiny_pair<T>(word, r), factors, r % 2);
}

// With a byte for each GROUP values in the trailer, as [half row][group][half].
template <int GROUP>
struct Code {
    static constexpr int BITS = 4, BODY_BYTES = 1024, GROUPS = 128 / GROUP; // In a unit.
    static constexpr bool HAS_GROUPS = true;

    static TMM_DEVICE constexpr int word_of(int step, int /*r*/) { return step; }

    static TMM_DEVICE uint32_t spread(uint32_t code, int r, int element) {
        const uint32_t sign = code >> 3, size = code & 7;
        const uint32_t bits = r < 3 ? (sign << 15 | size << 6) >> 3 * r
                                    : sign << 14 | size >> 1 << 10 | (size & 1) << 13;
        return bits << 16 * element;
    }

    static TMM_DEVICE uint32_t extract(uint32_t word, int r, int element) {
        const uint32_t bits = tiny_pair<__nv_bfloat16>(word, r) >> 16 * element;
        return (bits >> 12 & 8) | (bits >> 6 & 7);
    }

    static TMM_DEVICE float value_of(uint32_t code) {
        return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F;
    }

    static TMM_DEVICE uint8_t &scale_byte(const Storage &s, RowPlace place, int group) {
        uint8_t *trailer =
            reinterpret_cast<uint8_t *>(s.unit(place.panel, group / GROUPS)) + BODY_BYTES;
        return trailer[(place.index % TMM_HALF_PANEL * GROUPS + group % GROUPS) * 2 +
                       place.index / TMM_HALF_PANEL];
    }

    // choose(values) gives the scale of a group that is being quantised.
    template <typename Choose>
    static TMM_DEVICE void write_scales(const CodedPacking &p, Choose choose) {
        p.for_groups(p.storage.layout.chunks * GROUPS, [&](RowPlace place, int row, int group) {
            uint8_t byte = 0;
            if (row >= 0 && group * GROUP < p.storage.k) {
                byte = p.quantizing ? choose(p.values(row, group * GROUP, GROUP))
                                    : *element_of<uint8_t>(p.source.scale, row, group);
            }
            scale_byte(p.storage, place, group) = byte;
        });
    }

    static TMM_DEVICE void read_part(const Storage &s, tmm_part, const tmm_operand &out, int row,
                                     int group) {
        *element_of<uint8_t>(out, row, group) = scale_byte(s, s.place_of(row), group);
    }
};

} // namespace e2m1
} // namespace tmm
