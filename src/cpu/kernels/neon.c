/* Arm NEON, as every 64-bit Arm processor has it. */
#include "cpu/kernels/inline.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define KERNELS tmm_neon_kernels
#define LANES 4
#define GROUP 4
#define CHUNK 1024
#define BAND_VECTORS 4
#define FETCHES_FAR false

typedef float32x4_t floats;
typedef uint16x8_t words;
typedef uint32x4_t ints;

INLINE floats load_floats_at(const float *from) { return vld1q_f32(from); }
INLINE void store_floats_at(float *to, floats values) { vst1q_f32(to, values); }
INLINE words load_words(const uint16_t *from) { return vld1q_u16(from); }
INLINE void store_words(uint16_t *to, words values) { vst1q_u16(to, values); }
INLINE floats splat(float value) { return vdupq_n_f32(value); }
INLINE floats multiply_add(floats sum, floats a, floats b) { return vfmaq_f32(sum, a, b); }
INLINE words spread(words values) { return values; }

INLINE floats widen(words values, int part, tmm_dtype dtype) {
    if (dtype == TMM_F16) {
        const float16x8_t halves = vreinterpretq_f16_u16(values);
        return part ? vcvt_high_f32_f16(halves) : vcvt_f32_f16(vget_low_f16(halves));
    }
    return vreinterpretq_f32_u32(part ? vshll_high_n_u16(values, 16)
                                      : vshll_n_u16(vget_low_u16(values), 16));
}

INLINE void add_lanes(float *totals, floats a, floats b, floats c, floats d) {
    vst1q_f32(totals, vld1q_f32(totals) + vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}

INLINE void decode_patterns(words *pair, const uint8_t *step, int piece, const void *high_bytes) {
    const uint8x16_t both = vld1q_u8(step + TMM_STEP + piece % 2 * 16);
    const uint8x16_t codes = piece < 2 ? vandq_u8(both, vdupq_n_u8(15)) : vshrq_n_u8(both, 4);
    const uint8x16_t high = vqtbl1q_u8(vld1q_u8(high_bytes), codes);
    const uint8x16_t low = vld1q_u8(step + piece * 16);
    pair[0] = vreinterpretq_u16_u8(vzip1q_u8(low, high));
    pair[1] = vreinterpretq_u16_u8(vzip2q_u8(low, high));
}

/* As widen_e4m3 does it: the widening shift keeps the sign, and the mask removes its copy. */
INLINE void decode_e4m3(words *pair, const uint8_t *step, int piece) {
    const words mask = vdupq_n_u16(0xBF80);
    const int8x16_t codes = vreinterpretq_s8_u8(vld1q_u8(step + piece * 16));
    pair[0] = vreinterpretq_u16_s16(vshll_n_s8(vget_low_s8(codes), 7)) & mask;
    pair[1] = vreinterpretq_u16_s16(vshll_high_n_s8(codes, 7)) & mask;
}

INLINE floats load_f16_lanes(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
INLINE ints load_16_bit_lanes(const void *from) { return vmovl_u16(vld1_u16(from)); }

INLINE ints load_8_bit_lanes(const void *from) {
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

/* The values' low bytes, and their high bytes. */
typedef uint8x16x2_t nibble_table;

INLINE nibble_table make_nibble_table(const uint16_t *values) {
    return vld2q_u8((const uint8_t *)values);
}

INLINE void look_up_nibbles(words *pairs, words line, int half, const nibble_table *table) {
    const uint8x16_t both = vreinterpretq_u8_u16(line);
    const uint8x16_t codes = half ? vshrq_n_u8(both, 4) : vandq_u8(both, vdupq_n_u8(15));
    const uint8x16_t low = vqtbl1q_u8(table->val[0], codes);
    const uint8x16_t high = vqtbl1q_u8(table->val[1], codes);
    pairs[0] = vreinterpretq_u16_u8(vtrn1q_u8(low, high));
    pairs[1] = vreinterpretq_u16_u8(vtrn2q_u8(low, high));
}

#include "cpu/kernels/body.h"
#endif
