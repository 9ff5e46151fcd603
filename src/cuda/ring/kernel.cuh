// The kernel for all but the smallest weights: producer warps fill a ring, and consumers multiply.
//
// The time goes into reading the weight, so the aim is never to let the memory idle, not even
// between kernels. Where a block takes only half of a multiprocessor, the next kernel's block
// starts in the other half and fills its ring while this one drains, adds up its sums and ends.
//
// Weights and x have separate producers, since only x has to wait for the previous kernel.
// Each consumer warp takes one panel, as the large operand of the tensor cores, so that 8 tokens
// cost no more tensor time than they need. k may be split over a cluster and over slices of warps.
//
// The price: x is read once for each block, so a block wants many rows, which a narrow weight
// lacks.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/mailbox.cuh"
#include "cuda/common/panel_reader.cuh"
#include "cuda/ring/async_producers.cuh"
#include "cuda/ring/normed_x.cuh"
#include "cuda/ring/staged_store.cuh"
#include "cuda/ring/tensor_maps.cuh"
#include "cuda/ring/tma_producers.cuh"

namespace tmm {

// consume(sums, walk, panel, open_readers) multiplies a warp's share of the chunks.
template <typename T, tmm_encoding ENCODING, int TOKENS, bool WGMMA, typename Consume>
TMM_DEVICE void run_ring(const Arguments &a, const CUtensorMap &x_map,
                         const CUtensorMap &weight_map, Consume consume) {
    using BlockRing = Ring<ENCODING, TOKENS, WGMMA>;
    constexpr tmm_cuda_family FAMILY = WGMMA ? TMM_FAMILY_WGMMA : TMM_FAMILY_TMA;
    extern __shared__ __align__(1024) char shared[];
    const bool by_tma = WGMMA || (HAS_TMA && a.schedule.family == TMM_FAMILY_TMA);
    if (ENCODING == TMM_ENCODING_PLAIN && by_tma) prefetch_map(weight_map);
    const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    const int producers = tmm_producers(by_tma ? TMM_FAMILY_TMA : TMM_FAMILY_ASYNC);
    const int consumers = a.block.warps - TMM_RING_OPERANDS * producers, slices = a.schedule.slices;
    const int slice_warps = tmm_slice_warps(FAMILY, a.schedule.panels, TOKENS);
    const Tile tile(a, a.schedule.panels, TOKENS, BlockRing::WIDE);
    if (BlockRing::WIDE && tile.tokens <= 0) return;
    BlockRing ring(a, shared);
    const bool fuses_norm = BlockRing::fuses_norm(a);
    const WeightSource<ENCODING> weights{a, tile, weight_map};

    if (warp == consumers) {
        if (by_tma) request_first_weights(weights, ring);
    } else if (warp > consumers) {
        if (by_tma && a.x_access == TMM_ACCESS_ROWS && !fuses_norm) prefetch_map(x_map);
    } else if (elect_one()) { // A warp initialises one barrier at a time, so they share the work.
#pragma unroll 1
        for (int s = warp; s < ring.stages; s += consumers) {
            if (s > 0 || !by_tma) init_barrier(ring.full(s), BlockRing::arrivals(a, by_tma));
            init_barrier(ring.empty(s), slice_warps * Walk<BlockRing>::arrivals_a_warp(a));
            if (BlockRing::lists_x(a)) init_barrier(ring.landed(s), 32);
        }
        publish_barriers();
    }
    __syncthreads();
    if (warp >= consumers) {
        const int part = (warp - consumers) / TMM_RING_OPERANDS;
        if ((warp - consumers) % TMM_RING_OPERANDS == 0)
            return by_tma ? produce_weights(weights, ring) : copy_weights(a, tile, ring, part);
        if (!fuses_norm)
            return by_tma ? produce_x(a, tile, x_map, ring) : copy_x(a, tile, ring, part);
        if (in_cluster(a)) cluster_arrive(), cluster_wait();
        return;
    }

    const int slice =
        WGMMA ? (warp >= slice_warps) + (warp >= 2 * slice_warps) + (warp >= 3 * slice_warps)
              : static_cast<uint32_t>(warp) / slice_warps;
    const int panel = warp - slice * slice_warps;
    const bool used = panel < tile.panels && !tile.spare;
    constexpr int READERS = tmm_pairs_warps(FAMILY, TOKENS) ? 2 : 1;
    const int first_read = panel & -READERS;
    uint32_t row_info[READERS];
#pragma unroll
    for (int p = 0; p < READERS; p++)
        row_info[p] = fetch_row_info<ENCODING>(a, tile, first_read + p);
    // The sharers' requests for x wait for the cluster, so it meets as early as the mailboxes
    // allow.
    const bool gets_mail = a.schedule.splits > 1;
    if (in_cluster(a) && !gets_mail) cluster_arrive();
    const Mailbox<FAMILY, TOKENS / TMM_GROUP> mailbox(a, tile, shared, slice, slices, panel, 0, 1,
                                                      tile.tokens, used);
    if (slices > 1) sync_threads(CONSUMER_BARRIER, 32 * consumers);
    if (gets_mail) cluster_arrive();
    Epilogue<T, ENCODING, TOKENS / TMM_GROUP> epilogue(a, tile, panel, 0, used && mailbox.owned);
    const StagedStore<T, TOKENS, WGMMA> output(a, tile, shared, [&](int p) {
        return p < tile.panels && !tile.spare &&
               Owners(a, FAMILY).of(tile.first_panel + p) == tile.split;
    });
    // A reader with tables opens last, since it has to wait for them.
    PanelReader<T, ENCODING> readers[READERS];
    const auto open_readers = [&] {
#pragma unroll
        for (int p = 0; p < READERS; p++)
            readers[p].open(a, tile, a.schedule.panels, first_read + p, row_info[p]);
        if constexpr (WGMMA && BlockRing::WIDE && Traits<ENCODING>::SPAN_STRIPS == 4)
            readers->keep_in_registers();
    };
    constexpr bool OPENS_EARLY = BlockRing::LINES > 1;
    if (OPENS_EARLY) open_readers();
    const NormedX<T, ENCODING> normed{a, tile, shared, 32 * consumers};
    if (fuses_norm) normed.prefetch_gains();
    if (in_cluster(a)) cluster_wait();
    wait_for_previous_kernel();
    if (fuses_norm) normed.request();
    epilogue.load_terms(a);
    if (fuses_norm) normed.finish();
    const Walk<BlockRing> walk(a, tile, ring, slice);

    float sums[TOKENS / 2] = {};
    pin(sums);
    consume(
        sums, walk, panel, [&]() -> const auto & {
            if (!OPENS_EARLY) open_readers();
            return readers;
        });
    pin(sums);
    const bool staged = BlockRing::WIDE && a.vector_out;
    const bool has_totals = used && mailbox.add_up(sums);
    if (has_totals) epilogue.finish(a, sums);
    if (has_totals && !staged) epilogue.write(a, sums);
    if constexpr (BlockRing::WIDE) {
        if (staged) {
            sync_threads(CONSUMER_BARRIER, 32 * consumers);
            if (slice == 0) output.store(a, sums);
        }
    }
}

// Starts Instance<TOKENS>::KERNEL for the schedule's tokens, which are TOKENS or more.
template <template <int> class Instance, int MOST_TOKENS, int TOKENS = TMM_GROUP>
tmm_status start_ring(const Launch &launch) {
    if constexpr (TOKENS < MOST_TOKENS) {
        if (launch.schedule.tokens > TOKENS)
            return start_ring<Instance, MOST_TOKENS, 2 * TOKENS>(launch);
    }
    Arguments a = make_arguments(launch);
    CUtensorMap x_map = {}, weight_map = {};
    if (launch.schedule.family != TMM_FAMILY_ASYNC) {
        a.pace = pace_of(a, launch.layout.unit_bytes, launch.info.cores);
        if (a.x_access == TMM_ACCESS_ROWS && !a.schedule.fuses_norm)
            TMM_TRY(map_x(x_map, a, launch));
        if (launch.layout.encoding == TMM_ENCODING_PLAIN)
            TMM_TRY(map_weight(weight_map, a, launch));
    }
    return launch_grids<Instance<TOKENS>::KERNEL>(launch, a, x_map, weight_map);
}

} // namespace tmm
