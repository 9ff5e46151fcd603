// The PTX instructions that the kernels use, one function each.
//
// Global memory is never read with ld.global.nc: ptxas may move such a load above
// griddepcontrol.wait. So no __ldg and no `const __restrict__` in these kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#define TMM_ON_HOPPER(...)
#define TMM_TRY_WAIT "test_wait"
#else
#define TMM_ON_HOPPER(...) __VA_ARGS__
#define TMM_TRY_WAIT "try_wait"
#endif

#define TMM_DEVICE __device__ __forceinline__

namespace tmm {

constexpr bool BEFORE_HOPPER = true TMM_ON_HOPPER(&&false);

template <typename T>
constexpr bool is_bf16 = std::is_same_v<T, __nv_bfloat16>;

TMM_DEVICE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The L2 policy of weights. They are read once, and should not push out x or the kernels' code.
TMM_DEVICE uint64_t evict_first() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

TMM_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

// (bits & mask) | others. With two constants, the compiler would take two instructions for it.
TMM_DEVICE uint32_t mask_and_merge(uint32_t bits, uint32_t mask, uint32_t others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(others));
    return bits;
}

// The bits of `chosen` where the mask is set, and those of `others` elsewhere.
TMM_DEVICE uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xE2;" : "+r"(chosen) : "r"(mask), "r"(others));
    return chosen;
}

// Arithmetic on pairs of T. sm_80 has only the fused multiply-add for bf16.

template <typename T>
TMM_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    if constexpr (is_bf16<T>) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000U));
    } else {
        asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
}

template <typename T>
TMM_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (is_bf16<T>) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
}

template <typename T>
TMM_DEVICE constexpr uint32_t power_of_two_pair(int exponent) {
    return 0x00010001U * (is_bf16<T> ? (127 + exponent) << 7 : (15 + exponent) << 10);
}

constexpr uint32_t BOTH_SIGNS = 0x80008000U;

// The low or the high one of a pair, in both places. ptxas folds this into the arithmetic.
TMM_DEVICE uint32_t twice(uint32_t pair, bool high) {
    if (high) {
        asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h}; }" : "+r"(pair));
    } else {
        asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l}; }" : "+r"(pair));
    }
    return pair;
}

template <typename T>
TMM_DEVICE uint32_t multiply_by_one_of(uint32_t pair, uint32_t factors, bool high) {
    return multiply_pairs<T>(pair, twice(factors, high));
}

template <typename T>
TMM_DEVICE uint32_t round_pair(float low, float high) {
    uint32_t pair;
    if constexpr (is_bf16<T>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

// Has an address worked out here. The compiler would rather do it at each use, after the wait.
template <typename Element>
TMM_DEVICE void pin(Element *&pointer) {
    asm volatile("" : "+l"(pointer));
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <typename Register, int COUNT>
TMM_DEVICE void pin(Register (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        if constexpr (std::is_same_v<Register, float>) {
            asm volatile("" : "+f"(registers[i])::"memory");
        } else {
            asm volatile("" : "+r"(registers[i])::"memory");
        }
    }
}

// ptxas works shared addresses out again from special registers, at 50 cycles each, unless it has
// lost track of them.
TMM_DEVICE uint32_t kept_in_register(uint32_t value) {
    return __shfl_sync(~0U, value, threadIdx.x % 32);
}

TMM_DEVICE uint32_t cycle() { return static_cast<uint32_t>(clock()); }

// For a cycle that is near: the count wraps around.
TMM_DEVICE void wait_for_cycle(uint32_t wanted) {
    while (static_cast<int32_t>(cycle() - wanted) < 0) {
    }
}

// Programmatic dependent launch.

TMM_DEVICE void let_next_kernel_start() {
    TMM_ON_HOPPER(asm volatile("griddepcontrol.launch_dependents;"));
}

TMM_DEVICE void wait_for_previous_kernel() {
    TMM_ON_HOPPER(asm volatile("griddepcontrol.wait;" ::: "memory"));
}

// L2 is coherent, so a prefetch is safe even while the memory is being written.

TMM_DEVICE void prefetch_line(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

TMM_DEVICE uint4 load_shared_16(uint32_t shared) {
    uint4 v;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared)
                 : "memory");
    return v;
}

TMM_DEVICE void store_shared_4(uint32_t shared, uint32_t value) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(shared), "r"(value) : "memory");
}

TMM_DEVICE void store_shared_16(uint32_t shared, float4 v) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(shared), "f"(v.x), "f"(v.y),
                 "f"(v.z), "f"(v.w)
                 : "memory");
}

// Written as predicated instructions, since the compiler would branch around each one.

template <int BYTES>
TMM_DEVICE void load_shared_if(bool wanted, uint32_t &value, uint32_t shared) {
#define TMM_LOAD_IF(type)                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.shared." type " %0, [%2]; }" \
                 : "+r"(value)                                                             \
                 : "r"(int{wanted}), "r"(shared)                                           \
                 : "memory")
    if constexpr (BYTES == 2) {
        TMM_LOAD_IF("u16");
    } else {
        TMM_LOAD_IF("u32");
    }
#undef TMM_LOAD_IF
}

TMM_DEVICE void flip_if(uint32_t wanted, uint32_t &value, uint32_t bits) {
    asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p xor.b32 %0, %0, %2; }"
        : "+r"(value)
        : "r"(wanted), "r"(bits));
}

template <typename Element>
TMM_DEVICE void store_if(bool wanted, Element *global, Element value) {
    if constexpr (sizeof(Element) == 4) {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int{wanted}),
            "l"(global), "f"(value)
            : "memory");
    } else {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int{wanted}),
            "l"(global), "h"(reinterpret_cast<uint16_t &>(value))
            : "memory");
    }
}

TMM_DEVICE void store_if(bool wanted, char *global, uint4 v) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            int{wanted}),
        "l"(global), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
        : "memory");
}

template <typename Element>
TMM_DEVICE Element load_or_zero(bool wanted, const Element *global) {
    Element value = {};
    if constexpr (sizeof(Element) == 4) {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.f32 %0, [%2]; }"
                     : "+f"(value)
                     : "r"(int{wanted}), "l"(global)
                     : "memory");
    } else {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.b16 %0, [%2]; }"
                     : "+h"(reinterpret_cast<uint16_t &>(value))
                     : "r"(int{wanted}), "l"(global)
                     : "memory");
    }
    return value;
}

// Asynchronous copies of 16 bytes. ptxas 13.0 encodes them wrongly if given a cache policy.

TMM_DEVICE void copy_or_clear_16(bool wanted, uint32_t shared, const void *global, bool clear) {
    asm volatile(
        "{ .reg .pred p, q; setp.ne.u32 p, %0, 0; setp.ne.u32 q, %3, 0;"
        "  @p cp.async.cg.shared.global.L2::128B [%1], [%2], 16, q; }" ::"r"(int{wanted}),
        "r"(shared), "l"(global), "r"(int{clear})
        : "memory");
}

// The bytes past `valid_bytes` become zero.
TMM_DEVICE void copy_up_to_16(uint32_t shared, const void *global, int valid_bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(valid_bytes)
                 : "memory");
}

TMM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
TMM_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Barriers of threads.

enum NamedBarrier { CONSUMER_BARRIER = 1, FIRST_WARPGROUP_BARRIER };

TMM_DEVICE void sync_threads(int barrier, int count) {
    __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

TMM_DEVICE void sync_warpgroup() { sync_threads(FIRST_WARPGROUP_BARRIER + threadIdx.x / 128, 128); }

// Barriers in shared memory.

TMM_DEVICE void init_barrier(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

TMM_DEVICE void publish_barriers() {
    TMM_ON_HOPPER(asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"));
}

TMM_DEVICE void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once the thread's earlier asynchronous copies have landed.
TMM_DEVICE void arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

TMM_DEVICE void arrive_expecting(uint32_t barrier, uint32_t bytes) {
    TMM_ON_HOPPER(
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                     : "memory"));
}

TMM_DEVICE void wait_for_phase(uint32_t barrier, uint32_t parity) {
    asm volatile("{ .reg .pred done; retry: mbarrier." TMM_TRY_WAIT
                 ".parity.shared.b64 done, [%0], %1;"
                 "  @!done bra retry; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// Clusters. A launch without them has clusters of one block.

TMM_DEVICE int2 place_in_cluster() {
    int2 place = {};
    TMM_ON_HOPPER(asm("mov.u32 %0, %%cluster_ctaid.x; mov.u32 %1, %%cluster_ctaid.y;"
                      : "=r"(place.x), "=r"(place.y)));
    return place;
}

TMM_DEVICE int cluster_index_x() {
    int index = blockIdx.x;
    TMM_ON_HOPPER(asm("mov.u32 %0, %%clusterid.x;" : "=r"(index)));
    return index;
}

TMM_DEVICE void cluster_arrive() {
    TMM_ON_HOPPER(asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"));
}

TMM_DEVICE void cluster_wait() {
    TMM_ON_HOPPER(asm volatile("barrier.cluster.wait;" ::: "memory"));
}

TMM_DEVICE uint32_t address_in_block(int rank, uint32_t shared) {
    TMM_ON_HOPPER(asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(shared) : "r"(rank)));
    return shared;
}

// Stores into the shared memory of another block, and counts the bytes on a barrier there.
TMM_DEVICE void send(uint32_t target, uint32_t barrier, float4 v) {
    TMM_ON_HOPPER(
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, "
                     "%3, %4, %5}, [%1];" ::"r"(target),
                     "r"(barrier), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
                     : "memory"));
}

// Tensor cores, one warp at a time.

TMM_DEVICE void load_matrices(uint32_t *r, uint32_t shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared)
                 : "memory");
}

TMM_DEVICE void load_matrices_transposed(uint32_t *r, uint32_t shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared)
                 : "memory");
}

TMM_DEVICE uint32_t transposed_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

#define TMM_MMA(type)                                                          \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <typename T>
TMM_DEVICE void mma(float *sums, const uint32_t *a, const uint32_t *b) {
    if constexpr (is_bf16<T>) {
        TMM_MMA("bf16");
    } else {
        TMM_MMA("f16");
    }
}

} // namespace tmm
