/* Kernels are specialised by inlining constants into unrolled loops. */
#ifndef TMM_CPU_KERNELS_INLINE_H
#define TMM_CPU_KERNELS_INLINE_H

#include "cpu/kernels/kernels.h"

#ifdef TMM_KERNELS_UNSPECIALISED /* Sanitized or emulated kernels would take minutes to compile. \
                                  */
#define INLINE static inline
#define UNROLLED
#elif defined(__clang__) /* Given a count, it unrolls too early, and the sums stay in memory. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#endif

#define ROLLED _Pragma("GCC unroll 1")

/* Makes the compiler load again, where keeping a vector would push sums out of their registers. */
#define BARRIER() __asm__ volatile("" ::: "memory")

/* Keeps the compiler from loading a vector once for each use. */
#if defined(__x86_64__) && !defined(TMM_KERNELS_UNSPECIALISED)
#define KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define KEEP_IN_REGISTER(vector) (void)(vector)
#endif

INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

/* Into the level 2 cache alone, where the processor tells the two apart. */
INLINE void prefetch_far(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

INLINE void fetch_ahead(tmm_fetcher *fetcher) {
    for (fetcher->credit += fetcher->credit_per_step; fetcher->credit > 0;
         fetcher->credit -= TMM_LINE_COST) {
        uintptr_t address = fetcher->next;
        UNROLLED for (int r = 0; r < TMM_TILE; r++) {
            prefetch_far(address);
            address += (uintptr_t)fetcher->row_bytes;
        }
        fetcher->next += TMM_CACHE_LINE;
    }
}

#endif
