// The Hopper kernel for all but the smallest weights: TMA into a ring, and wgmma out of it.
//
// The time goes into reading the weight, so the aim is never to let the memory idle, not even
// between kernels. Where a block takes only half of a multiprocessor, the next kernel's block
// starts in the other half and fills its ring while this one drains, adds up its sums and ends.
//
// One warp requests weights and one requests x, since only x has to wait for the previous kernel.
// Each of the others takes one panel of the 64-row operand of its warpgroup, so that 8 tokens cost
// no more tensor time than they need. k may be split over a cluster and over a block's warpgroups.
// With many tokens, x is most of what L2 has to deliver, so blocks of a cluster fetch it together.
//
// The price: a block has 64 rows at least, which leaves most of the GPU idle on a narrow weight.
#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mailbox.cuh"
#include "cuda/wgmma/consumers.cuh"
#include "cuda/wgmma/producers.cuh"
#include "cuda/wgmma/staged_store.cuh"
#include "cuda/wgmma/tensor_maps.cuh"

namespace tmm {
namespace {

template <typename T, tmm_encoding ENCODING, int TOKENS>
__global__ void __maxnreg__(TMM_WGMMA_REGISTERS(ENCODING, TOKENS))
    wgmma_kernel(const __grid_constant__ Arguments a, const __grid_constant__ CUtensorMap x_map,
                 const __grid_constant__ CUtensorMap weight_map) {
    extern __shared__ __align__(1024) char shared[];
    if (ENCODING == TMM_ENCODING_PLAIN) prefetch_map(weight_map);
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    const int consumers = a.block.warps - TMM_WGMMA_PRODUCERS;
    const int slice_warps = (a.schedule.panels + 3) & ~3, slices = a.schedule.slices;
    const Tile tile(a, a.schedule.panels, TOKENS);
    Ring<ENCODING, TOKENS> ring(a, shared);
    const WeightSource<ENCODING> weights{a, tile, weight_map};

    if (warp == consumers) {
        request_first_weights(weights, ring);
    } else if (warp > consumers) {
        if (a.x_access == TMM_ACCESS_ROWS) prefetch_map(x_map);
    } else if (elect_one()) { // A warp initialises one barrier at a time, so they share the work.
#pragma unroll 1
        for (int s = warp; s < ring.stages; s += consumers) {
            if (s > 0) init_barrier(ring.full(s), TMM_WGMMA_PRODUCERS);
            init_barrier(ring.empty(s), slice_warps * Walk<ENCODING, TOKENS>::arrivals_a_warp(a));
        }
        publish_barriers();
    }
    __syncthreads();
    if (warp == consumers) return produce_weights(weights, ring);
    if (warp > consumers) return produce_x(a, tile, x_map, ring);

    const int slice = (warp >= slice_warps) + (warp >= 2 * slice_warps) + (warp >= 3 * slice_warps);
    const int panel = warp - slice * slice_warps;
    const bool used = panel < tile.panels && !tile.spare;
    const uint32_t tables = load_tables<ENCODING>(a, tile, panel, lane);
    // The sharers' requests for x wait for the cluster, so it meets as early as the mailboxes
    // allow.
    const bool gets_mail = a.schedule.splits > 1;
    if (in_cluster(a) && !gets_mail) cluster_arrive();
    const Mailbox<TMM_FAMILY_WGMMA, TOKENS / TMM_GROUP> mailbox(a, tile, shared, slice, slices,
                                                                panel, 0, 1, tile.tokens, used);
    if (slices > 1) sync_threads(CONSUMER_BARRIER, 32 * consumers);
    if (gets_mail) cluster_arrive();
    Epilogue<T, ENCODING, TOKENS / TMM_GROUP> epilogue(a, tile, panel, 0, used && mailbox.owned);
    const StagedStore<T, TOKENS> output(a, tile, shared, [&](int p) {
        return p < tile.panels && !tile.spare &&
               Owners(a, TMM_FAMILY_WGMMA).of(tile.first_panel + p) == tile.split;
    });
    if (in_cluster(a)) cluster_wait();
    wait_for_previous_kernel();
    epilogue.load_terms(a);
    const Walk<ENCODING, TOKENS> walk(a, tile, ring, slice);

    float sums[TOKENS / 2] = {};
    pin(sums);
    if (ENCODING == TMM_ENCODING_PLAIN && a.whole_panels) {
        consume_in_place<T>(sums, walk, panel);
    } else {
        PanelReader<T, ENCODING> reader;
        reader.open(a, tile, a.schedule.panels, panel, lane, tables);
        if constexpr (ENCODING == TMM_ENCODING_FP8_BLOCKS) {
            consume_scaled(sums, walk, reader);
        } else {
            consume_decoded(sums, walk, reader);
        }
    }
    pin(sums);
    const bool staged = TOKENS >= TMM_WGMMA_WIDE_TOKENS && a.vector_out;
    const bool has_totals = used && mailbox.add_up(sums);
    if (has_totals) epilogue.finish(a, sums);
    if (has_totals && !staged) epilogue.write(a, sums);
    if constexpr (TOKENS >= TMM_WGMMA_WIDE_TOKENS) {
        if (staged) {
            sync_threads(CONSUMER_BARRIER, 32 * consumers);
            if (slice == 0) output.store(a, sums);
        }
    }
}

template <typename T, tmm_encoding ENCODING>
struct WgmmaFamily {
    // Starts the instance for the schedule's tokens, which are TOKENS or more.
    template <int TOKENS = TMM_GROUP>
    static tmm_status start(const Launch &launch) {
        if constexpr (TOKENS < TMM_WGMMA_MAX_TOKENS(ENCODING)) {
            if (launch.schedule.tokens > TOKENS) return start<2 * TOKENS>(launch);
        }
        Arguments a = make_arguments(launch.schedule, launch.problem);
        a.pace = pace_of<ENCODING>(a, launch.info.cores);
        CUtensorMap x_map = {}, weight_map = {};
        if (a.x_access == TMM_ACCESS_ROWS) TMM_TRY(map_x(x_map, a, launch));
        if (ENCODING == TMM_ENCODING_PLAIN) TMM_TRY(map_weight(weight_map, a, launch));
        return launch_kernel<wgmma_kernel<T, ENCODING, TOKENS>>(launch, a, x_map, weight_map);
    }
};

} // namespace
} // namespace tmm

tmm_status tmm_cuda_launch_wgmma(const tmm_cuda_schedule *schedule, const tmm_problem *problem,
                                 const tmm_device_info *info, void *stream, tmm_error *err) {
    return tmm::launch_family<tmm::WgmmaFamily>({*schedule, *problem, *info, stream, err});
}
