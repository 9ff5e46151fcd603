/* Stands in for the compiler's header, so that the AVX-512 kernels run as portable C. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

/* SIMDe 0.7 gives this name the wrong arguments. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

/* SIMDe rounds the product. In double it is exact, as in the instruction. */
#undef _mm512_fmadd_ps
static inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    typedef double wide __attribute__((vector_size(128)));
    const wide product = __builtin_convertvector(a, wide) * __builtin_convertvector(b, wide);
    return __builtin_convertvector(product + __builtin_convertvector(c, wide), __m512);
}

/* SIMDe 0.7 lacks these. */
#ifndef _mm512_cvtph_ps
static inline __m512 _mm512_cvtph_ps(__m256i halves) {
    const __m256 parts[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                            _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    return _mm512_loadu_ps(parts);
}
#endif

#ifndef _mm512_cvtepu8_epi32
static inline __m512i _mm512_cvtepu8_epi32(__m128i bytes) {
    const __m256i parts[] = {_mm256_cvtepu8_epi32(bytes),
                             _mm256_cvtepu8_epi32(_mm_srli_si128(bytes, 8))};
    return _mm512_loadu_si512(parts);
}
#endif

#ifndef _mm512_cvtepu16_epi32
static inline __m512i _mm512_cvtepu16_epi32(__m256i words) {
    const __m256i parts[] = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(words)),
                             _mm256_cvtepu16_epi32(_mm256_extracti128_si256(words, 1))};
    return _mm512_loadu_si512(parts);
}
#endif

#ifndef _mm512_cvtepi32_ps
static inline __m512 _mm512_cvtepi32_ps(__m512i values) {
    const __m256 parts[] = {_mm256_cvtepi32_ps(_mm512_castsi512_si256(values)),
                            _mm256_cvtepi32_ps(_mm512_extracti64x4_epi64(values, 1))};
    return _mm512_loadu_ps(parts);
}
#endif

#ifndef _mm512_extractf32x8_ps
static inline __m256 _mm512_extractf32x8_ps(__m512 values, int half) {
    return _mm256_loadu_ps((const float *)&values + 8 * half);
}
#endif
