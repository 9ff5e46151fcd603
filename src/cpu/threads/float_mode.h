/* How a thread rounds, and whether it flushes subnormals. A new thread inherits its starter's mode.
 *
 * fenv.h has no word for flushing, and saving its whole environment is too slow for every loop.
 */
#ifndef TMM_CPU_FLOAT_MODE_H
#define TMM_CPU_FLOAT_MODE_H

#include <stdint.h>

typedef uint64_t tmm_float_mode;

#ifdef __x86_64__
#define TMM_IEEE_FLOAT_MODE 0x1F80 /* MXCSR, with every exception masked. */

static inline tmm_float_mode tmm_get_float_mode(void) {
    enum { RAISED_EXCEPTIONS = 0x3F };
    return __builtin_ia32_stmxcsr() & ~(unsigned)RAISED_EXCEPTIONS;
}

static inline void tmm_set_float_mode(tmm_float_mode mode) {
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
#elif defined(__aarch64__)
#define TMM_IEEE_FLOAT_MODE 0 /* FPCR. */

static inline tmm_float_mode tmm_get_float_mode(void) {
    tmm_float_mode mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void tmm_set_float_mode(tmm_float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#define TMM_IEEE_FLOAT_MODE 0 /* Other processors' threads keep the mode that they have. */

static inline tmm_float_mode tmm_get_float_mode(void) { return TMM_IEEE_FLOAT_MODE; }

static inline void tmm_set_float_mode(tmm_float_mode mode) { (void)mode; }
#endif

/* Returns the mode that it replaces. Setting one stalls the core, so an equal one is left alone. */
static inline tmm_float_mode tmm_swap_float_mode(tmm_float_mode mode) {
    const tmm_float_mode previous = tmm_get_float_mode();
    if (mode != previous) tmm_set_float_mode(mode);
    return previous;
}

#endif
