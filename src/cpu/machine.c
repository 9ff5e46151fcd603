#include "cpu/machine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/common/numbers.h"
#include "cpu/common/text_file.h"
#include "error/fail.h"

#if defined(__x86_64__)
#include <cpuid.h>

static const char *const level_names[] = {"generic", "avx2", "avx512", "avx512_bf16"};
static const char level_choices[] = "generic, avx2, avx512 or avx512_bf16";

typedef struct cpuid_leaf {
    unsigned eax, ebx, ecx, edx;
} cpuid_leaf;

/* All zero where the processor has no such leaf. */
static cpuid_leaf cpuid(unsigned leaf, unsigned subleaf) {
    cpuid_leaf result = {0};
    (void)__get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static tmm_level highest_level(void) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xE6, AVX512_BF16 = 1 << 5 };
    if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) {
        return TMM_LEVEL_GENERIC;
    }
    unsigned saved_by_os = 0;
    __asm__("xgetbv" : "=a"(saved_by_os) : "c"(0) : "edx");
    const cpuid_leaf extended = cpuid(7, 0);
    if (!has_all(saved_by_os, SAVES_YMM) || !has_all(extended.ebx, bit_AVX2)) {
        return TMM_LEVEL_GENERIC;
    }
    if (!has_all(saved_by_os, SAVES_ZMM) ||
        !has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
        return TMM_LEVEL_AVX2;
    }
    const bool has_dot = extended.eax >= 1 && has_all(cpuid(7, 1).eax, AVX512_BF16);
    return has_dot && has_all(extended.ecx, bit_AVX512VBMI | bit_AVX512VNNI) ? TMM_LEVEL_AVX512_BF16
                                                                             : TMM_LEVEL_AVX512;
}

static void read_name(char *name, size_t size) {
    const cpuid_leaf parts[] = {
        cpuid(0x80000002, 0), cpuid(0x80000003, 0), cpuid(0x80000004, 0), {0}};
    const char *brand = (const char *)parts;
    brand += strspn(brand, " ");
    int length = (int)strlen(brand);
    while (length > 0 && brand[length - 1] == ' ') length--;
    if (length > 0) (void)snprintf(name, size, "%.*s", length, brand);
}
#elif defined(__aarch64__)
static const char *const level_names[] = {"generic", "neon"};
static const char level_choices[] = "generic or neon";
#else
static const char *const level_names[] = {"generic"};
static const char level_choices[] = "generic";
#endif

#if defined(__APPLE__)
#include <sys/sysctl.h>

static int64_t largest_cache(void) {
    static const char *const keys[] = {"hw.l2cachesize", "hw.perflevel0.l2cachesize",
                                       "hw.l3cachesize"};
    int64_t largest = 0;
    for (size_t i = 0; i < sizeof keys / sizeof keys[0]; i++) {
        int64_t bytes = 0;
        size_t size = sizeof bytes;
        if (sysctlbyname(keys[i], &bytes, &size, NULL, 0) == 0) largest = max64(largest, bytes);
    }
    return largest;
}
#else
static int64_t largest_cache(void) {
    int64_t largest = 0;
    for (int index = 0;; index++) {
        char text[64];
        (void)snprintf(text, sizeof text, "/sys/devices/system/cpu/cpu0/cache/index%d/size", index);
        if (!tmm_read_text(text, sizeof text, text)) return largest;
        largest = max64(largest, strtoll(text, NULL, 10) * 1024);
    }
}
#endif

static tmm_device_info machine = {.name = "CPU"};
static char unknown_level[48];

static void read_machine(void) {
    machine.capability = TMM_LEVEL_COUNT - 1;
#if defined(__x86_64__)
    machine.capability = (int32_t)highest_level();
    read_name(machine.name, sizeof machine.name);
#elif defined(__APPLE__)
    size_t size = sizeof machine.name - 1;
    (void)sysctlbyname("machdep.cpu.brand_string", machine.name, &size, NULL, 0);
#endif
    const char *forced = getenv("THINMM_ISA");
    if (forced && *forced) {
        int32_t level = 0;
        while (level < TMM_LEVEL_COUNT && strcmp(forced, level_names[level]) != 0) level++;
        if (level == TMM_LEVEL_COUNT) {
            (void)snprintf(unknown_level, sizeof unknown_level, "%s", forced);
        }
        if (level < machine.capability) machine.capability = level;
    }
    (void)snprintf(machine.isa, sizeof machine.isa, "%s", level_names[machine.capability]);
    machine.cache_bytes = largest_cache();
    if (machine.cache_bytes == 0) machine.cache_bytes = INT64_C(32) << 20; /* A common size. */
}

tmm_status tmm_describe_machine(tmm_device_info *info, tmm_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, read_machine);
    if (unknown_level[0]) return TMM_FAIL(err, UNKNOWN_ISA, unknown_level, level_choices);
    *info = machine;
    return TMM_OK;
}
