// Reads and writes single values of any dtype that a call may come with.
//
// Loads go to L2: some are made before the kernel's wait, when L1 may hold older values.
#pragma once

#include "backend/experts.h"
#include "cuda/ptx/portable.cuh"

namespace tmm {

TMM_DEVICE int64_t offset_in(const tmm_operand &operand, int batch, int row, int column) {
    return batch * operand.batch_stride + row * operand.row_stride + column * operand.column_stride;
}

// An element's bits. Nothing waits for them until they are converted, which is why each size of
// load has a register of its own.
struct Fetched {
    uint32_t narrow, low, high;
};

TMM_DEVICE Fetched fetch_element(const tmm_operand &operand, int64_t offset) {
    const int size = operand.dtype == TMM_I64 ? 8 : operand.dtype <= TMM_F16 ? 2 : 4;
    Fetched bits = {};
    asm volatile(
        "{ .reg .pred p, q; setp.eq.u32 p, %4, 2; setp.eq.u32 q, %4, 8;"
        "  @p ld.global.cg.u16 %0, [%3]; @!p ld.global.cg.u32 %1, [%3];"
        "  @q ld.global.cg.u32 %2, [%3 + 4]; }"
        : "+r"(bits.narrow), "+r"(bits.low), "+r"(bits.high)
        : "l"(static_cast<const char *>(operand.data) + size * offset), "r"(size)
        : "memory");
    return bits;
}

TMM_DEVICE float as_number(Fetched bits, tmm_dtype dtype) {
    return dtype == TMM_F16 ? __half2float(__ushort_as_half(bits.narrow))
                            : __uint_as_float(bits.narrow << 16 | bits.low);
}

// Returns -1 for an id that is no expert's.
TMM_DEVICE int as_expert(Fetched bits, uint32_t experts) {
    return bits.high == 0 && bits.low < experts ? static_cast<int>(bits.low) : -1;
}

TMM_DEVICE float load_number(const tmm_operand &operand, int64_t offset) {
    return as_number(fetch_element(operand, offset), operand.dtype);
}

TMM_DEVICE int load_expert(const tmm_operand &ids, int token, int slot, int experts) {
    return as_expert(fetch_element(ids, offset_in(ids, 0, token, slot)), experts);
}

TMM_DEVICE void store_number(const tmm_operand &operand, int64_t offset, float value) {
    if (operand.dtype == TMM_F32) {
        static_cast<float *>(operand.data)[offset] = value;
    } else if (operand.dtype == TMM_BF16) {
        static_cast<__nv_bfloat16 *>(operand.data)[offset] = __float2bfloat16_rn(value);
    } else {
        static_cast<__half *>(operand.data)[offset] = __float2half_rn(value);
    }
}

// The sum of `value` over the block's earlier threads, and in `total` over all. `warp_totals` has a
// place for each warp, and must not be written again before the block has met once more.
TMM_DEVICE uint32_t sum_of_earlier(uint32_t value, uint32_t *warp_totals, uint32_t &total) {
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    uint32_t through = value;
#pragma unroll
    for (uint32_t distance = 1; distance < 32; distance *= 2) {
        const uint32_t below = __shfl_up_sync(~0U, through, distance);
        if (lane >= distance) through += below;
    }
    if (lane == 31) warp_totals[warp] = through;
    __syncthreads();
    const uint32_t of_warp = lane < blockDim.x / 32 ? warp_totals[lane] : 0;
    total = __reduce_add_sync(~0U, of_warp);
    return __reduce_add_sync(~0U, lane < warp ? of_warp : 0) + through - value;
}

} // namespace tmm
