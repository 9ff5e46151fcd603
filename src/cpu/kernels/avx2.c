/* AVX2 with FMA and F16C. Sixteen registers hold the sums of two rows of x. */
#include "cpu/kernels/inline.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS tmm_avx2_kernels
#define LANES 8
#define GROUP 2
#define CHUNK 1024
#define BAND_VECTORS 4
#define FETCHES_FAR false

typedef __m256 floats;
typedef __m256i words;
typedef uint32_t ints __attribute__((vector_size(32)));

INLINE floats load_floats_at(const float *from) { return _mm256_loadu_ps(from); }
INLINE void store_floats_at(float *to, floats values) { _mm256_storeu_ps(to, values); }
INLINE words load_words(const void *from) { return _mm256_loadu_si256(from); }
INLINE void store_words(void *to, words values) { _mm256_storeu_si256(to, values); }
INLINE floats splat(float value) { return _mm256_set1_ps(value); }
INLINE floats multiply_add(floats sum, floats a, floats b) { return _mm256_fmadd_ps(a, b, sum); }
INLINE words spread(words values) { return _mm256_permute4x64_epi64(values, 0xD8); }

INLINE floats widen(words values, int part, tmm_dtype dtype) {
    if (dtype == TMM_F16) {
        return _mm256_cvtph_ps(part ? _mm256_extracti128_si256(values, 1)
                                    : _mm256_castsi256_si128(values));
    }
    const words zero = _mm256_setzero_si256();
    return (floats)(part ? _mm256_unpackhi_epi16(zero, values)
                         : _mm256_unpacklo_epi16(zero, values));
}

/* Shuffles and shifts compete with multiply-adds for their ports, which a mask hardly does. */
#define HAS_SPLIT
INLINE floats split(words values, int part) {
    if (part == 0) return (floats)_mm256_slli_epi32(values, 16);
    return (floats)(values & _mm256_set1_epi32(-65536));
}

#define WIDENS_F16_FROM_MEMORY
INLINE floats load_f16_lanes(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE ints load_16_bit_lanes(const void *from) {
    return (ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}
INLINE ints load_8_bit_lanes(const void *from) {
    return (ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

#define HAS_OUTER
/* Left to pick the instruction's form, GCC moves the sums between registers and then spills them.
 */
INLINE floats accumulate_in_place(floats sum, floats a, floats b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
INLINE floats broadcast_unit(const float *from) { return splat(*from); }
INLINE void add_units(const floats *sums) { (void)sums; }

INLINE void add_lanes(float *totals, floats a, floats b, floats c, floats d) {
    const floats ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const floats cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const floats all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    const __m128 sums = _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
    _mm_storeu_ps(totals, _mm_loadu_ps(totals) + sums);
}

INLINE void decode_patterns(words *pair, const uint8_t *step, int piece, const void *high_bytes) {
    const words table = _mm256_broadcastsi128_si256(_mm_loadu_si128(high_bytes));
    const words both = load_words(step + TMM_STEP);
    const words codes = (piece ? _mm256_srli_epi16(both, 4) : both) & _mm256_set1_epi8(15);
    const words high = _mm256_shuffle_epi8(table, codes);
    const words low = load_words(step + piece * 32);
    pair[0] = _mm256_unpacklo_epi8(low, high);
    pair[1] = _mm256_unpackhi_epi8(low, high);
}

/* As widen_e4m3 does it: the arithmetic shift keeps the sign, and the mask removes its copy. */
INLINE void decode_e4m3(words *pair, const uint8_t *step, int piece) {
    const words mask = _mm256_set1_epi16((int16_t)0xBF80);
    const words codes = load_words(step + piece * 32);
    pair[0] = _mm256_srai_epi16(_mm256_unpacklo_epi8(codes, codes), 1) & mask;
    pair[1] = _mm256_srai_epi16(_mm256_unpackhi_epi8(codes, codes), 1) & mask;
}

typedef struct nibble_table {
    words low_bytes, high_bytes;
} nibble_table;

/* Within each 128 bits. */
INLINE words even_bytes_first(words bytes) {
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
}

INLINE nibble_table make_nibble_table(const uint16_t *values) {
    const words sorted = even_bytes_first(load_words(values));
    return (nibble_table){_mm256_permute4x64_epi64(sorted, 0x88),
                          _mm256_permute4x64_epi64(sorted, 0xDD)};
}

INLINE void look_up_nibbles(words *pairs, words line, int half, const nibble_table *table) {
    const words both = even_bytes_first(line);
    const words codes = (half ? _mm256_srli_epi16(both, 4) : both) & _mm256_set1_epi8(15);
    const words low = _mm256_shuffle_epi8(table->low_bytes, codes);
    const words high = _mm256_shuffle_epi8(table->high_bytes, codes);
    pairs[0] = _mm256_unpacklo_epi8(low, high);
    pairs[1] = _mm256_unpackhi_epi8(low, high);
}

#define DIGIT_VECTORS 2

/* The sums have 16 bits: 8 times two products of a code and a digit just fit. */
INLINE words add_byte_products(words sums, words codes, words digits) {
    __asm__("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(codes, digits)));
    return sums;
}

INLINE ints total_byte_products(words sums) {
    return (ints)_mm256_madd_epi16(sums, _mm256_set1_epi16(1));
}
INLINE floats to_floats(words values) { return _mm256_cvtepi32_ps(values); }

#include "cpu/kernels/body.h"
#endif
