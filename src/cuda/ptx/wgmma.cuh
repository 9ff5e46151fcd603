// Warpgroup multiplication, which only sm_90a has.
#pragma once

#include "cuda/ptx/portable.cuh"

namespace tmm {

TMM_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TMM_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
TMM_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Describes rows of 128 swizzled bytes, in groups of 8 that lie 1024 bytes apart.
TMM_DEVICE uint64_t swizzled_tile(uint32_t shared) {
    return (shared & 0x3FFFF) >> 4 | 1ULL << 16 | (1024ULL >> 4) << 32 | 1ULL << 62;
}

// clang-format off
#define TMM_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define TMM_SUMS_8(i) TMM_SUMS_4(i), TMM_SUMS_4(i + 4)
#define TMM_SUMS_16(i) TMM_SUMS_8(i), TMM_SUMS_8(i + 8)
#define TMM_SUMS_32(i) TMM_SUMS_16(i), TMM_SUMS_16(i + 16)
#define TMM_SUMS_64(i) TMM_SUMS_32(i), TMM_SUMS_32(i + 32)
#define TMM_NAMES_4 "%0, %1, %2, %3"
#define TMM_NAMES_8 TMM_NAMES_4 ", %4, %5, %6, %7"
#define TMM_NAMES_16 TMM_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TMM_NAMES_32 TMM_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23" \
                                  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TMM_NAMES_64 TMM_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39" \
                                  ", %40, %41, %42, %43, %44, %45, %46, %47" \
                                  ", %48, %49, %50, %51, %52, %53, %54, %55" \
                                  ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TMM_WGMMA_OF(type, tokens, count, rest, ...)                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type \
                 " {" TMM_NAMES_##count "}, " rest ";" : TMM_SUMS_##count(0) : __VA_ARGS__)
#define TMM_WGMMA(tokens, ...)                                                               \
    if constexpr (TOKENS == tokens && is_bf16<T>) TMM_WGMMA_OF("bf16", tokens, __VA_ARGS__); \
    if constexpr (TOKENS == tokens && !is_bf16<T>) TMM_WGMMA_OF("f16", tokens, __VA_ARGS__)
#define TMM_FROM_REGISTERS(tokens, count, inputs)                                            \
    TMM_WGMMA(tokens, count, inputs ", 1, 1, 0",                                             \
              "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{ADD}))
#define TMM_FROM_SHARED(tokens, count, inputs) \
    TMM_WGMMA(tokens, count, inputs ", 1, 1, 1, 0, 0", "l"(a), "l"(b))
// clang-format on

// sums (+)= a [64, 16], from registers, times the transpose of b [TOKENS, 16], from shared memory.
template <typename T, int TOKENS, bool ADD>
TMM_DEVICE void wgmma(float *sums, const uint32_t *a, uint64_t b) {
    TMM_FROM_REGISTERS(8, 4, "{%4, %5, %6, %7}, %8, %9");
    TMM_FROM_REGISTERS(16, 8, "{%8, %9, %10, %11}, %12, %13");
    TMM_FROM_REGISTERS(32, 16, "{%16, %17, %18, %19}, %20, %21");
    TMM_FROM_REGISTERS(64, 32, "{%32, %33, %34, %35}, %36, %37");
    TMM_FROM_REGISTERS(128, 64, "{%64, %65, %66, %67}, %68, %69");
}

// The same, with both in shared memory.
template <typename T, int TOKENS>
TMM_DEVICE void wgmma(float *sums, uint64_t a, uint64_t b) {
    TMM_FROM_SHARED(8, 4, "%4, %5");
    TMM_FROM_SHARED(16, 8, "%8, %9");
    TMM_FROM_SHARED(32, 16, "%16, %17");
    TMM_FROM_SHARED(64, 32, "%32, %33");
    TMM_FROM_SHARED(128, 64, "%64, %65");
}

} // namespace tmm
