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
#include "cuda/formats/multiply.cuh"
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

// A warp's panels of one item. One that is past the end repeats the first, whose trailer is real.
template <typename T, tmm_encoding ENCODING, int PANELS>
struct ItemReader {
    static constexpr bool PLAIN = ENCODING == TMM_ENCODING_PLAIN;

    Reader<T, ENCODING> readers[PANELS];
    float2 factors[PANELS];
    int offsets[PANELS];

    // `units` is the warp's part of the item's first stage.
    TMM_DEVICE void open(const StreamArguments &a, Group group, int first_panel,
                         const char *units) {
#pragma unroll
        for (int p = 0; p < PANELS; p++) {
            factors[p] = {1.0F, Traits<ENCODING>::SECOND_GAIN};
            if constexpr (PLAIN) {
                offsets[p] = 0;
                readers[p].open(PANELS, p, PANELS > 1 && a.access == TMM_ACCESS_COLUMNS);
            } else {
                const int own = first_panel + p < a.panels ? p : 0;
                const int unit = unit_bytes<ENCODING>(a.matrix), row = half_row(own);
                const void *info = units + PANELS * unit;
                offsets[p] = own * unit;
                if (UnitSource<ENCODING, PANELS>::INFO_BYTES == TMM_PANEL * sizeof(float))
                    factors[p] = static_cast<const float2 *>(info)[row];
                readers[p].open(
                    {&a.matrix, group.expert() * a.expert_bytes}, first_panel + own,
                    Traits<ENCODING>::HAS_TABLES ? static_cast<const uint32_t *>(info)[row] : 0);
            }
        }
    }

    template <int COUNT>
    TMM_DEVICE void multiply(float (&sums)[PANELS][COUNT], int tokens, const char *units,
                             const SharedX &x, int chunk) const {
        if constexpr (COUNT > 4) {
            if (tokens > 16) return multiply_groups<4>(sums, units, x, chunk);
            if (tokens > 8) return multiply_groups<2>(sums, units, x, chunk);
        }
        if (tokens > 0) multiply_groups<1>(sums, units, x, chunk);
    }

   private:
    template <int GROUPS, int COUNT>
    TMM_DEVICE void multiply_groups(float (&sums)[PANELS][COUNT], const char *units,
                                    const SharedX &x, int chunk) const {
        constexpr int STRIPS = Traits<ENCODING>::STRIPS;
        const auto multiply_panels = [&](const auto &tokens) {
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
                typename Reader<T, ENCODING>::Unit unit;
                readers[p].load(unit, units + offsets[p], chunk);
                multiply_unit<T, ENCODING>(reinterpret_cast<float(&)[4 * GROUPS]>(sums[p]),
                                           readers[p], unit, tokens);
            }
        };
        if constexpr (PANELS > 1 && GROUPS * STRIPS <= 4) { // More would take too many registers.
            HeldX<GROUPS, STRIPS> held;
            held.load(x);
            multiply_panels(held);
        } else {
            multiply_panels(x);
        }
    }
};

template <typename T, tmm_encoding ENCODING, int PANELS>
__global__ void __maxnreg__(TMM_STREAM_REGISTERS(PANELS))
    experts_kernel(const __grid_constant__ StreamArguments a) {
    extern __shared__ __align__(128) char shared[];
    const BlockSlots<PANELS> slots(a, shared);
    if (a.plan.adds_slots) slots.clear();
    Groups found(a, shared);
    if (!a.is_down) wait_for_previous_kernel();
    found.begin(a);

    const Crew crew(a, found);
    int stages = crew.shape.stages, stage_bytes = crew.shape.stage_bytes;
    int line_bytes = crew.shape.tokens * TMM_ROW_BYTES;
    asm volatile("" : "+r"(stages), "+r"(stage_bytes), "+r"(line_bytes));
    const uint32_t ring =
        shared_address(shared) + crew.shape.rings + crew.team * stages * stage_bytes;
    const uint32_t last_stage = ring + (stages - 1) * stage_bytes;
    Feeder<ENCODING, PANELS> feeder(a, crew, found);
    const SlotTarget target = SlotTarget::of<PANELS>(a, shared);
    found.end(a);

    // Down goes through the first stages twice: for the weights, and after its wait for x.
#pragma unroll 1
    for (int with_x = !a.is_down; with_x < 2; with_x++) {
        if (a.is_down && with_x) wait_for_previous_kernel();
        feeder.restart();
#pragma unroll 1
        for (uint32_t stage = ring; stage < last_stage; stage += stage_bytes) {
            feeder.feed(stage, !(a.is_down && with_x), with_x);
            if (with_x) commit_copies();
        }
    }

    const int own_part = feeder.own_part(a, crew);
    uint32_t stage = ring, emptied = last_stage;
    const auto units = [&] {
        return static_cast<const char *>(__cvta_shared_to_generic(stage + own_part));
    };
#pragma unroll 1
    for (Item item = crew.first; crew.exists(item); crew.advance(item)) {
        const Finisher<T, PANELS> finisher = {a,
                                              crew,
                                              found,
                                              target,
                                              shared,
                                              found.groups[item.group],
                                              crew.first_panel<PANELS>(item)};
        const int tokens = finisher.first_panel < a.panels ? finisher.group.tokens() : 0;
        finisher.prefetch_bias();
        wait_for_oldest(stages);
        crew.meet_team();
        ItemReader<T, ENCODING, PANELS> reader;
        reader.open(a, finisher.group, min(finisher.first_panel, a.panels - 1), units());
        float sums[PANELS][TMM_STREAM_MOST_TOKENS(PANELS) / 2] = {};
#pragma unroll 1
        for (int chunk = crew.slice;;) {
            feeder.feed(emptied, true, true);
            commit_copies();
            reader.multiply(sums, tokens, units(), {stage, line_bytes}, chunk);
            emptied = stage;
            stage = stage == last_stage ? ring : stage + stage_bytes;
            chunk += crew.slices;
            if (chunk >= a.chunks) break;
            wait_for_oldest(stages);
            crew.meet_team();
        }
        finisher.finish(sums, reader.factors);
    }
    if (!a.plan.adds_slots) return;
    __syncthreads();
    slots.add_up();
}

template <typename T, tmm_encoding ENCODING>
tmm_status launch_instance(const StreamArguments &a, const tmm_cuda_launch &launch,
                           const tmm_device_info &info, tmm_error *err) {
    return a.plan.warp_panels == 1
               ? start_kernel<experts_kernel<T, ENCODING, 1>>(launch, info, err, a)
               : start_kernel<experts_kernel<T, ENCODING, 2>>(launch, info, err, a);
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
