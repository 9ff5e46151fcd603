// What came with compute capability 9.0 and has stayed, above all the tensor memory accelerator
// (TMA). For older GPUs these compile to nothing, and are never reached.
#pragma once

#include <cuda.h>

#include "cuda/ptx/portable.cuh"

namespace tmm {

constexpr bool HAS_TMA = false TMM_ON_HOPPER(|| true);

// Consumer Blackwell has a fast path only for copies that name the block's own shared memory, which
// PTX can say from CUDA 12.8 on.
#if CUDA_VERSION >= 12080
#define TMM_OWN_SHARED "shared::cta"
#else
#define TMM_OWN_SHARED "shared::cluster"
#endif

TMM_DEVICE uint64_t evict_normally() {
    uint64_t policy = 0;
    TMM_ON_HOPPER(asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy)));
    return policy;
}

// Copies by the TMA, which count their bytes on a barrier.

TMM_DEVICE void prefetch_map(const CUtensorMap &map) {
    TMM_ON_HOPPER(asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"));
}

TMM_DEVICE void prefetch_box(const CUtensorMap &map, int3 at) {
    TMM_ON_HOPPER(
        asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
                     "r"(at.x), "r"(at.y), "r"(at.z)));
}

TMM_DEVICE void copy_box(uint32_t shared, const CUtensorMap &map, int3 at, uint32_t barrier,
                         uint64_t policy) {
    TMM_ON_HOPPER(asm volatile("cp.async.bulk.tensor.3d." TMM_OWN_SHARED
                               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                               " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared),
                               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
                               : "memory"));
}

// The same two, for a map of [batch][panel][half][row][k].

TMM_DEVICE void prefetch_panels(const CUtensorMap &map, int3 at) {
    TMM_ON_HOPPER(asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %4, %4, %2, %3}];" ::"l"(&map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(0)));
}

TMM_DEVICE void copy_panels(uint32_t shared, const CUtensorMap &map, int3 at, uint32_t barrier,
                            uint64_t policy) {
    TMM_ON_HOPPER(asm volatile("cp.async.bulk.tensor.5d." TMM_OWN_SHARED
                               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                               " [%0], [%1, {%2, %7, %7, %3, %4}], [%5], %6;" ::"r"(shared),
                               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier),
                               "l"(policy), "r"(0)
                               : "memory"));
}

// To the same place, and the same barrier, in each block of the cluster whose bit is set.
TMM_DEVICE void copy_box_to_blocks(uint32_t shared, const CUtensorMap &map, int3 at,
                                   uint32_t barrier, uint16_t blocks) {
    TMM_ON_HOPPER(asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
        "cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(blocks)
        : "memory"));
}

TMM_DEVICE void arrive_in_cluster(uint32_t barrier) {
    TMM_ON_HOPPER(asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier)
                               : "memory"));
}

TMM_DEVICE void copy_bytes(uint32_t shared, const void *global, uint32_t bytes, uint32_t barrier,
                           uint64_t policy) {
    TMM_ON_HOPPER(asm volatile("cp.async.bulk." TMM_OWN_SHARED
                               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                               " [%0], [%1], %2, [%3], %4;" ::"r"(shared),
                               "l"(global), "r"(bytes), "r"(barrier), "l"(policy)
                               : "memory"));
}

// True in one lane. Unlike `lane == 0`, this tells ptxas that what follows is uniform.
TMM_DEVICE bool elect_one() {
    uint32_t elected = threadIdx.x % 32 == 0;
    TMM_ON_HOPPER(asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                               : "=r"(elected)));
    return elected;
}

TMM_DEVICE void show_stores_to_wgmma() {
    TMM_ON_HOPPER(asm volatile("fence.proxy.async.shared::cta;" ::: "memory"));
}

TMM_DEVICE void store_matrices_transposed(uint32_t shared, const uint32_t *r) {
    TMM_ON_HOPPER(asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared),
        "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
        : "memory"));
}

} // namespace tmm
