// One layer of all the experts that a few tokens have chosen, for every GPU from capability 8.0 on.
//
// The time goes into reading weights, and which ones is not known until the kernel before has
// ended. So there is no launch that sorts: each block reads the ids and finds the groups itself.
// Its teams then stream their items (plan.h) through rings that stay full from one item to the
// next.
//
// The same kernel runs both layers. Up lets down start only after its own wait, so down may read
// the ids and fill its rings with weights while up is still running.
//
// The price: a group has 32 tokens at most, and the sort is repeated in every block.
#pragma once

#include "cuda/experts/feeder.cuh"
#include "cuda/experts/finish.cuh"
#include "cuda/experts/item_reader.cuh"
#include "cuda/runtime/start.cuh"

namespace tmm {

// Waits for the oldest stage of a ring in which all but one are in flight.
TMM_DEVICE void wait_for_oldest(int stages) {
    wait_for_copies<4>();
    if (stages == 6) return; // Small units have that many, and the least time to spare.
    wait_for_copies<2>();
    if (stages < 4) wait_for_copies<1>();
    if (stages < 3) wait_for_copies<0>();
}

// Runs all the items of a warp, for groups of up to TOKENS.
template <typename T, tmm_encoding ENCODING, int PANELS, int TOKENS>
TMM_DEVICE void stream_items(const StreamArguments &a, Groups &found, char *shared) {
    const Crew crew(a, found);
    const int stages = same_in_warp(crew.shape.stages);
    const int stage_bytes = same_in_warp(crew.shape.stage_bytes);
    const int line_bytes = same_in_warp(crew.shape.tokens * TMM_ROW_BYTES);
    const uint32_t ring =
        same_in_warp(shared_address(shared) + crew.shape.rings + crew.team * stages * stage_bytes);
    const uint32_t last_stage = ring + (stages - 1) * stage_bytes;
    Feeder<ENCODING, PANELS> feeder(a, crew, found);
    const SlotTarget target = SlotTarget::of<PANELS>(a, shared);
    found.end(a);

    // Down goes through the first stages twice: for the weights, and after its wait for x.
#pragma unroll 1
    for (int with_x = !a.is_down; with_x < 2; with_x++) {
        feeder.restart();
        feeder.fill(ring, last_stage, stage_bytes, !(a.is_down && with_x), with_x);
    }
    // Both layers have waited by now. A wait that no branch can skip lets test_sass.py prove that
    // ptxas has put no store before it.
    wait_for_previous_kernel();
    if (a.plan.adds_slots) BlockSlots<PANELS>(a, shared).load_residual();

    const int own_part = feeder.own_part(a, crew);
    uint32_t stage = ring, emptied = last_stage;
#pragma unroll 1
    for (Item item = crew.first; crew.exists(item); crew.advance(item)) {
        const Finisher<T, PANELS> finisher = {
            a, crew, found, target, shared, found.at(item.group), crew.first_panel<PANELS>(item)};
        int tokens = finisher.group.tokens(), panel = finisher.first_panel, part = own_part;
        const bool in_warpgroup = HAS_WGMMA && TOKENS > 16 && tokens > crew.shape.mma_tokens;
        if (panel >= a.panels && in_warpgroup) { // It must take part, so it repeats the first warp.
            panel -= crew.warp_in_team * PANELS, part -= crew.warp_in_team * a.plan.warp_bytes;
        } else if (panel >= a.panels) {
            panel = a.panels - 1, tokens = 0;
        }
        const auto units = [&] {
            return static_cast<const char *>(__cvta_shared_to_generic(stage + part));
        };
        const auto await_stage = [&] {
            wait_for_oldest(stages);
            if (in_warpgroup) show_stores_to_wgmma();
            crew.meet_team();
        };
        finisher.prefetch_bias();
        await_stage();
        ItemReader<T, ENCODING, PANELS> reader;
        reader.open(a, finisher.group, panel, units());
        float sums[PANELS][TOKENS / 2] = {};
        // The innermost loop opens no item, so that ptxas gives its registers to the steps.
        const auto for_chunks = [&](auto multiply) {
#pragma unroll 1
            for (int chunk = crew.slice;;) {
                feeder.open_if_due(emptied, true);
#pragma unroll 1
                for (;;) {
                    feeder.feed(emptied, true, true);
                    commit_copies();
                    multiply(SharedX{stage, line_bytes}, chunk);
                    emptied = stage;
                    stage = stage == last_stage ? ring : stage + stage_bytes;
                    chunk += crew.slices;
                    if (chunk >= a.chunks || feeder.is_between_items()) break;
                    await_stage();
                }
                if (chunk >= a.chunks) break;
                await_stage();
            }
        };
        if (in_warpgroup) {
            for_chunks([&](SharedX x, int c) { reader.multiply_together(sums, units(), x, c); });
        } else {
            for_chunks([&](SharedX x, int c) { reader.multiply(sums, tokens, units(), x, c); });
        }
        finisher.finish(sums, reader.factors);
    }
}

template <typename T, tmm_encoding ENCODING, int PANELS>
__global__ void __maxnreg__(tmm_stream_registers(ENCODING, PANELS))
    experts_kernel(const __grid_constant__ StreamArguments a) {
    extern __shared__ __align__(1024) char shared[];
    const BlockSlots<PANELS> slots(a, shared);
    if (a.plan.adds_slots) slots.clear();
    Groups found(a, shared);
    if (!a.is_down) wait_for_previous_kernel();
    found.begin(a);
    if (PANELS == 1 && a.plan.crews[found.crowded].tokens <= TMM_STREAM_TOKEN_GROUP) {
        stream_items<T, ENCODING, PANELS, TMM_STREAM_TOKEN_GROUP>(a, found, shared);
    } else {
        constexpr int TOKENS =
            PANELS > 1 || HAS_WGMMA ? TMM_STREAM_MOST_TOKENS : TMM_STREAM_MOST_MMA_TOKENS;
        if (a.plan.crews[found.crowded].tokens > TOKENS) __trap();
        stream_items<T, ENCODING, PANELS, TOKENS>(a, found, shared);
    }
    if (a.plan.adds_slots) {
        __syncthreads();
        slots.add_up();
    }
}

template <typename T, tmm_encoding ENCODING>
tmm_status launch_instance(const StreamArguments &a, const tmm_cuda_launch &launch,
                           const tmm_device_info &info, tmm_error *err) {
    return a.plan.warp_panels == 1
               ? start_kernel<experts_kernel<T, ENCODING, 1>>(launch, info, err, a)
               : start_kernel<experts_kernel<T, ENCODING, tmm_stream_most_panels(ENCODING)>>(
                     launch, info, err, a);
}

template <tmm_encoding ENCODING>
tmm_status launch_stream(const StreamArguments &a, tmm_dtype dtype, const tmm_cuda_launch &launch,
                         const tmm_device_info &info, tmm_error *err) {
    constexpr int DTYPES = tmm_traits_of(ENCODING).x_dtypes;
    using First = std::conditional_t<DTYPES & TMM_X_BF16, __nv_bfloat16, __half>;
    using Second = std::conditional_t<(DTYPES & TMM_X_F16) != 0, __half, __nv_bfloat16>;
    return dtype == TMM_BF16 ? launch_instance<First, ENCODING>(a, launch, info, err)
                             : launch_instance<Second, ENCODING>(a, launch, info, err);
}

} // namespace tmm
