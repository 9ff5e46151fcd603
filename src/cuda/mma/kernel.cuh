// The kernel for small weights, for any strides, and for every GPU from compute capability 8.0 on.
//
// A small weight is already in shared memory when the previous kernel ends, so what counts is the
// time from there to the last store. A block therefore takes only one or two panels and gives each
// warp its own chunks of k, in a private ring filled by cp.async: no warp waits for another until
// the sums are added. On Hopper, k is also split over a cluster, so that few rows still fill the
// GPU.
//
// The price: every block reads its tokens of x again, which is too much traffic for large weights.
#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mailbox.cuh"
#include "cuda/common/panel_reader.cuh"
#include "cuda/formats/multiply.cuh"
#pragma once

#include "cuda/common/chunk_sources.cuh"

namespace tmm {

// Waits until at most `pending` of the lane's groups of copies are in flight.
TMM_DEVICE void wait_for_stage(int pending) {
    static_assert(TMM_MMA_MAX_STAGES == 4);
    wait_for_copies<3>();
    if (pending < 3) wait_for_copies<2>();
    if (pending < 2) wait_for_copies<1>();
    if (pending < 1) wait_for_copies<0>();
    __syncwarp();
}

// With X_MAY_BE_LATE the first panel is decoded while x is still on its way.
template <typename T, tmm_encoding ENCODING, int TOKENS, bool X_MAY_BE_LATE, int PANELS,
          typename Reader>
TMM_DEVICE void multiply_chunk(float (&sums)[PANELS][TOKENS / 2], const Reader (&readers)[PANELS],
                               SharedX x, const char *weights, int chunk) {
    constexpr int STRIPS = Traits<ENCODING>::STRIPS, GROUPS = TOKENS / TMM_GROUP;
    constexpr bool HOLDS_X = STRIPS == 2 || (PANELS > 1 && GROUPS == 1); // As registers allow.
    HeldX<GROUPS, STRIPS> held;
#pragma unroll
    for (int p = 0; p < PANELS; p++) {
        typename Reader::Unit unit;
        readers[p].load(unit, weights, chunk);
        if constexpr (X_MAY_BE_LATE && STRIPS > 2 && PANELS == 1 &&
                      !Traits<ENCODING>::HAS_OFFSETS) {
            const DecodedUnit<STRIPS> decoded(readers[p], unit);
            typename DecodedUnit<STRIPS>::Unit nothing;
            wait_for_copies<0>(), __syncwarp();
            return multiply_unit<T, ENCODING>(sums[p], decoded, nothing, x);
        }
        if (p == 0 && X_MAY_BE_LATE) {
            if constexpr (STRIPS == 2) pin(unit.fragments);
            wait_for_copies<0>(), __syncwarp();
        }
        if constexpr (HOLDS_X) {
            if (p == 0) held.load(x);
            multiply_unit<T, ENCODING>(sums[p], readers[p], unit, held);
        } else {
            multiply_unit<T, ENCODING>(sums[p], readers[p], unit, x);
        }
    }
}

template <typename T, tmm_encoding ENCODING, int PANELS, int TOKENS, bool ANY_STRIDES>
__global__ void __maxnreg__(tmm_registers(TMM_FAMILY_MMA, ENCODING, PANELS, TOKENS, BEFORE_HOPPER))
    mma_kernel(const __grid_constant__ Arguments a) {
    constexpr int GROUPS = TOKENS / TMM_GROUP, LINES = Traits<ENCODING>::LINES;
    static_assert(PANELS * GROUPS * TMM_FRAGMENT_BYTES <= TOKENS * TMM_ROW_BYTES,
                  "sums reuse a stage");
    extern __shared__ __align__(1024) char shared[];
    let_next_kernel_start();
    constexpr bool FOR_GROUPS = ANY_STRIDES || TOKENS >= TMM_WIDE_TOKENS;
    const Tile tile(a, PANELS, TOKENS, FOR_GROUPS);
    if (FOR_GROUPS && tile.tokens <= 0) return;
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    const int slices = a.schedule.slices, stages = a.schedule.stages, splits = a.schedule.splits;
    const int first = tile.first_chunk + warp, end = tile.first_chunk + tile.chunks;
    const int stage_bytes = a.block.stage_bytes, ring_bytes = stages * stage_bytes;
    const int line_bytes = tile.tokens * TMM_ROW_BYTES, x_bytes = LINES * line_bytes;
    const int ringful_end = min(end, first + stages * slices);
    const bool early = ENCODING != TMM_ENCODING_PLAIN || a.static_weight;
    char *const ring = shared + warp * ring_bytes;
    const PanelSource<ENCODING, PANELS, ANY_STRIDES> weights(a, tile);

    if (early) {
        char *stage = ring + x_bytes;
#pragma unroll 1
        for (int chunk = first; chunk < ringful_end; chunk += slices, stage += stage_bytes) {
            weights.fetch(stage, chunk);
        }
    } else {
#pragma unroll 1
        for (int chunk = first; chunk < ringful_end; chunk += slices) {
            weights.template fetch<true>(nullptr, chunk);
        }
    }
    uint32_t row_info[PANELS];
#pragma unroll
    for (int p = 0; p < PANELS; p++) row_info[p] = fetch_row_info<ENCODING>(a, tile, p);
    const RowSource<TOKENS, ANY_STRIDES> x(
        {a.x, a.x_access, tile.batch, tile.first_token, tile.tokens, a.k});
    const auto fetch_x = [&](char *stage, int chunk) {
#pragma unroll(ANY_STRIDES ? 1 : LINES)
        for (int i = 0; i < LINES; i++) x.fetch(stage + i * line_bytes, chunk * LINES + i);
    };

    // The first warps each finish one fragment of the tile.
    const int own_panel = warp / GROUPS, own_group = warp % GROUPS;
    const int own_tokens = min(TMM_GROUP, tile.tokens - own_group * TMM_GROUP);
    const bool finishes = own_panel < tile.panels && own_tokens > 0;
    const Mailbox<TMM_FAMILY_MMA, 1> mailbox(a, tile, shared, 0, 1, own_panel, own_group, GROUPS,
                                             own_tokens, finishes);
    if (splits > 1) cluster_arrive();
    Epilogue<T, ENCODING, 1> epilogue(a, tile, own_panel, own_group * TMM_GROUP,
                                      finishes && mailbox.owned);
    const uint32_t own_sums = kept_in_register(shared_address(ring) + 16 * lane);
    uint32_t parts = kept_in_register(shared_address(shared) + 16 * threadIdx.x);
    const bool streams = tile.chunks > stages * slices;

    commit_copies();
    wait_for_previous_kernel();
    char *stage = ring;
#pragma unroll 1
    for (int chunk = first; chunk < ringful_end; chunk += slices, stage += stage_bytes) {
        fetch_x(stage, chunk);
        if (!early) weights.fetch(stage + x_bytes, chunk);
        if (streams) commit_copies();
    }
    if (!streams) commit_copies();
    if (splits > 1) cluster_wait();
    if (finishes) epilogue.load_terms(a);
    PanelReader<T, ENCODING, ANY_STRIDES> readers[PANELS];
#pragma unroll
    for (int p = 0; p < PANELS; p++) readers[p].open(a, tile, PANELS, p, row_info[p]);

    float sums[PANELS][TOKENS / 2] = {};
    stage = ring;
    if (streams) {
#pragma unroll 1
        for (int chunk = first; chunk < end; chunk += slices) {
            wait_for_stage(stages - 1);
            multiply_chunk<T, ENCODING, TOKENS, false>(
                sums, readers, {shared_address(stage), line_bytes}, stage + x_bytes, chunk);
            __syncwarp();
            const int next = chunk + stages * slices;
            if (next < end) {
                weights.fetch(stage + x_bytes, next);
                fetch_x(stage, next);
            }
            commit_copies();
            stage = stage + stage_bytes == ring + ring_bytes ? ring : stage + stage_bytes;
        }
    } else {
        wait_for_stage(early ? 1 : 0);
#pragma unroll 1
        for (int chunk = first; chunk < end; chunk += slices, stage += stage_bytes) {
            multiply_chunk<T, ENCODING, TOKENS, true>(
                sums, readers, {shared_address(stage), line_bytes}, stage + x_bytes, chunk);
        }
        __syncwarp();
    }

#pragma unroll
    for (int i = 0; i < PANELS * GROUPS; i++) {
        store_shared_16(own_sums + i * TMM_FRAGMENT_BYTES, fragment(sums[i / GROUPS], i % GROUPS));
    }
    __syncthreads();
    if (finishes) {
        float total[4] = {};
        if (slices == 4) {
            add_parts<4>(total, parts, ring_bytes);
        } else {
            add_parts<8>(total, parts, ring_bytes);
            if (slices == 16) add_parts<8>(total, parts, ring_bytes);
        }
        if (mailbox.add_up(total)) {
            epilogue.finish(a, total);
            epilogue.write(a, total);
        }
    }
}

template <typename T, tmm_encoding ENCODING>
struct MmaFamily {
    template <int PANELS, int TOKENS, bool ANY_STRIDES = false>
    static tmm_status start_tile(const Launch &launch, Arguments &a) {
        return launch_grids<mma_kernel<T, ENCODING, PANELS, TOKENS, ANY_STRIDES>>(launch, a);
    }

    static tmm_status start(const Launch &launch) {
        Arguments a = make_arguments(launch);
        if (!a.aligned_x || !tmm_cuda_weight_is_aligned(&launch.problem)) {
            return start_tile<TMM_MMA_STRIDED_PANELS, TMM_MMA_STRIDED_TOKENS, true>(launch, a);
        }
        const int tokens = launch.schedule.tokens;
        if (launch.schedule.panels == 1) {
            return tokens == 8 ? start_tile<1, 8>(launch, a) : start_tile<1, 16>(launch, a);
        }
        return tokens == 8    ? start_tile<2, 8>(launch, a)
               : tokens == 16 ? start_tile<2, 16>(launch, a)
                              : start_tile<2, 32>(launch, a);
    }
};

} // namespace tmm
