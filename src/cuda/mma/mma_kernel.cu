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
#include "cuda/mma/chunk_sources.cuh"

namespace tmm {
namespace {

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
                               const char *x_tile, const char *weights, int lane) {
    uint32_t x[TOKENS / 8][2 * STEPS];
#pragma unroll
    for (int p = 0; p < PANELS; p++) {
        constexpr bool SCALE_CHUNKS = ENCODING == TMM_ENCODING_FP8_BLOCKS;
        Fragments w;
        readers[p].read(w, weights, lane);
        if (p == 0) {
            if (X_MAY_BE_LATE) pin(w), wait_for_copies<0>(), __syncwarp();
#pragma unroll
            for (int i = 0; i < TOKENS / 4; i++) {
                load_matrices(
                    x[i / 2] + i % 2 * 4,
                    shared_address(x_tile) + swizzled(i / 2 * 8 + lane % 8, i % 2 * 4 + lane / 8));
            }
        }
        float chunk_sums[TOKENS / 2] = {};
#pragma unroll
        for (int s = 0; s < STEPS; s++) {
#pragma unroll
            for (int j = 0; j < TOKENS / 8; j++) {
                mma<T>((SCALE_CHUNKS ? chunk_sums : sums[p]) + 4 * j, w + 4 * s, x[j] + 2 * s);
            }
        }
        if constexpr (SCALE_CHUNKS) {
            add_scaled(sums[p], chunk_sums, readers[p].block_scales(weights));
        }
    }
}

template <typename T, tmm_encoding ENCODING, int PANELS, int TOKENS, bool ANY_STRIDES>
__global__ void __maxnreg__(TMM_MMA_REGISTERS(ENCODING, PANELS, TOKENS))
    mma_kernel(const __grid_constant__ Arguments a) {
    constexpr int GROUPS = TOKENS / TMM_GROUP;
    static_assert(PANELS * GROUPS * TMM_FRAGMENT_BYTES <= TOKENS * TMM_ROW_BYTES,
                  "sums reuse a stage");
    extern __shared__ __align__(1024) char shared[];
    let_next_kernel_start();
    const Tile tile(a, PANELS, TOKENS);
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    const int slices = a.schedule.slices, stages = a.schedule.stages, splits = a.schedule.splits;
    const int first = tile.first_chunk + warp, end = tile.first_chunk + tile.chunks;
    const int stage_bytes = a.block.stage_bytes, ring_bytes = stages * stage_bytes;
    const int x_bytes = tile.tokens * TMM_ROW_BYTES;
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
    uint32_t tables[PANELS];
#pragma unroll
    for (int p = 0; p < PANELS; p++) tables[p] = load_tables<ENCODING>(a, tile, p, lane);
    const RowSource<TOKENS, ANY_STRIDES> x(
        {a.x, a.x_access, tile.batch, tile.first_token, tile.tokens, a.k});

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
        x.fetch(stage, chunk);
        if (!early) weights.fetch(stage + x_bytes, chunk);
        if (streams) commit_copies();
    }
    if (!streams) commit_copies();
    if (splits > 1) cluster_wait();
    if (finishes) epilogue.load_terms(a);
    PanelReader<T, ENCODING, ANY_STRIDES> readers[PANELS];
#pragma unroll
    for (int p = 0; p < PANELS; p++) readers[p].open(a, tile, PANELS, p, lane, tables[p]);

    float sums[PANELS][TOKENS / 2] = {};
    stage = ring;
    if (streams) {
#pragma unroll 1
        for (int chunk = first; chunk < end; chunk += slices) {
            wait_for_stage(stages - 1);
            multiply_chunk<T, ENCODING, TOKENS, false>(sums, readers, stage, stage + x_bytes, lane);
            __syncwarp();
            const int next = chunk + stages * slices;
            if (next < end) {
                weights.fetch(stage + x_bytes, next);
                x.fetch(stage, next);
            }
            commit_copies();
            stage = stage + stage_bytes == ring + ring_bytes ? ring : stage + stage_bytes;
        }
    } else {
        wait_for_stage(early ? 1 : 0);
#pragma unroll 1
        for (int chunk = first; chunk < end; chunk += slices, stage += stage_bytes) {
            multiply_chunk<T, ENCODING, TOKENS, true>(sums, readers, stage, stage + x_bytes, lane);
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
        return launch_kernel<mma_kernel<T, ENCODING, PANELS, TOKENS, ANY_STRIDES>>(launch, a);
    }

    static tmm_status start(const Launch &launch) {
        Arguments a = make_arguments(launch.schedule, launch.problem);
        if (!tmm_cuda_has_aligned_rows(&launch.problem)) {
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

} // namespace
} // namespace tmm

tmm_status tmm_cuda_launch_mma(const tmm_cuda_schedule *schedule, const tmm_problem *problem,
                               const tmm_device_info *info, void *stream, tmm_error *err) {
    return tmm::launch_family<tmm::MmaFamily>({*schedule, *problem, *info, stream, err});
}
