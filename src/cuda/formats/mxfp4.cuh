// The MXFP4 format: e2m1 codes times a power of two for each 32. bf16 holds every such value that
// fp32 does, so there the scale goes into the fragments. With fp16 it multiplies each strip's sum.
#pragma once

#include "cuda/formats/e2m1.cuh"

namespace tmm {
namespace mxfp4 {

struct Code : e2m1::Code<TMM_STRIP> {
    static constexpr bool NEEDS_LARGEST = false;

    struct Group {
        float scale;

        TMM_DEVICE Group(const Storage &s, RowPlace place, int column)
            : scale(widen_e8m0(scale_byte(s, place, column / TMM_STRIP))) {}

        TMM_DEVICE float value(uint32_t code) const { return value_of(code) * scale; }
        TMM_DEVICE uint32_t round(float value) const { return tmm_round_to_e2m1(value, scale); }
    };

    static TMM_DEVICE void write_parts(const CodedPacking &p) {
        if (blockIdx.x >= p.storage.layout.panels) return;
        write_scales(p, [](tmm_run_of_values group) { return tmm_choose_mxfp4_scale(group); });
    }
};

template <tmm_encoding>
using Packer = CodedPacker<TMM_ENCODING_MXFP4, Code>;

struct Loader {
    struct Unit {
        uint32_t words[8];
        uint2 exponents;
        bool has_large;

        // Those of the lane's two rows, 16 bits apart.
        TMM_DEVICE uint32_t exponents_of(int strip) const {
            return permute_bytes(strip < 2 ? exponents.x : exponents.y, 0,
                                 strip % 2 ? 0x4342 : 0x4140);
        }
    };

    TMM_DEVICE void open(const PackedWeight &, int /*panel*/, uint32_t /*row_info*/) {}

    TMM_DEVICE void load(Unit &unit, const char *address, int /*chunk*/) const {
        unit.exponents =
            reinterpret_cast<const uint2 *>(address + Code::BODY_BYTES)[lane_index() / 4];
        read_words(unit.words, address);
        unit.has_large = __any_sync(~0U, (unit.exponents.x | unit.exponents.y) & 0x80808080U);
    }
};

} // namespace mxfp4

template <typename T>
struct Reader<T, TMM_ENCODING_MXFP4> : mxfp4::Loader {
    // A scale 2^(e - 127) and the correction 2^126 make 2^(e - 1), which is finite up to e = 128.
    static TMM_DEVICE uint32_t factors_of(uint32_t exponents) {
        return exponents * 128 + 0x3F003F00U;
    }

    // Trained weights have no scale of 2 or more, so this is seldom needed.
    static TMM_DEVICE void decode_large(uint32_t *strip, const uint32_t *words,
                                        uint32_t exponents) {
        const uint32_t small = __vminu2(exponents, 0x007F007FU);
        const uint32_t nans = __vcmpeq2(exponents, 0x00FF00FFU);
        const uint32_t rest = __vmaxu2(exponents, 0x007F007FU) * 128 | nans;
#pragma unroll
        for (int s = 0; s < 2; s++)
            e2m1::decode_step<T>(strip + 4 * s, words[s], factors_of(small));
#pragma unroll
        for (int i = 0; i < 8; i++) strip[i] = multiply_by_one_of<T>(strip[i], rest, i % 2);
    }

    TMM_DEVICE Scales decode(uint32_t *strip, const Unit &unit, int index) const {
        const uint32_t exponents = unit.exponents_of(index), *words = unit.words + 2 * index;
        if (__builtin_expect(unit.has_large, false)) {
            decode_large(strip, words, exponents);
        } else {
#pragma unroll
            for (int s = 0; s < 2; s++)
                e2m1::decode_step<T>(strip + 4 * s, words[s], factors_of(exponents));
        }
        return {};
    }
};

template <typename T>
struct Reader<T, TMM_ENCODING_MXFP4_STRIPS> : mxfp4::Loader {
    TMM_DEVICE Scales decode(uint32_t *strip, const Unit &unit, int index) const {
        constexpr uint32_t CORRECTION = 0x74007400U; // 2^14
#pragma unroll
        for (int s = 0; s < 2; s++)
            e2m1::decode_step<T>(strip + 4 * s, unit.words[2 * index + s], CORRECTION);
        const uint32_t exponents = unit.exponents_of(index);
        return {{widen_e8m0(exponents & 0xFF), widen_e8m0(exponents >> 16)}};
    }
};

} // namespace tmm
