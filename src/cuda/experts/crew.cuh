// A warp's place among the block's crews and teams (plan.h), and the items that fall to it.
#pragma once

#include "cuda/experts/groups.cuh"

namespace tmm {

struct Item {
    int group, run;
};

struct Crew {
    const tmm_crews &shape;
    int warp, team, warp_in_team, team_threads;
    int slices, slice, steps; // A team has `steps` chunks of each item.
    int team_barrier, crew_barrier;
    int groups, runs;
    Item first, stride;

    TMM_DEVICE Crew(const StreamArguments &a, const Groups &found)
        : shape(a.plan.crews[found.crowded]),
          warp(same_in_warp(threadIdx.x / 32)),
          team(warp >> shape.team_shift),
          warp_in_team(warp - (team << shape.team_shift)),
          team_threads(32 << shape.team_shift),
          slices(same_in_warp(shape.slices)),
          groups(found.count),
          runs(shape.runs) {
        const int crew = same_in_warp(quotient(team, slices));
        slice = team - crew * slices;
        steps = shape.steps - ((shape.steps - 1) * slices + slice >= a.chunks);
        // At most 8 teams of several warps, and 4 crews of those or 8 of single warps.
        team_barrier = 1 + team, crew_barrier = (shape.team_shift ? 9 : 1) + crew;
        if (a.plan.adds_slots) {
            first = {crew, static_cast<int>(blockIdx.x)}, stride = {shape.count, 0};
        } else {
            // As few crews as take no more rounds. They then end together, where a last round of a
            // few could not keep the memory busy.
            const int items = groups * shape.runs, all = gridDim.x * shape.count;
            const int rounds = max(quotient(items + all - 1, all), 1);
            const int busy = min(quotient(items + rounds - 1, rounds), all);
            const int own = crew * gridDim.x + blockIdx.x;
            first = own < busy ? item_at(own) : Item{groups, 0};
            stride = item_at(busy);
        }
    }

    TMM_DEVICE bool exists(const Item &item) const { return item.group < groups; }

    TMM_DEVICE void advance(Item &item) const {
        item.group += stride.group, item.run += stride.run;
        if (item.run >= runs) item.run -= runs, item.group++;
    }

    template <int PANELS>
    TMM_DEVICE int first_panel(const Item &item) const {
        return (item.run * (team_threads >> 5) + warp_in_team) * PANELS;
    }

    TMM_DEVICE void meet_team() const { meet(team_barrier, team_threads); }

    TMM_DEVICE void meet_crew() const { meet(crew_barrier, slices * team_threads); }

   private:
    // Exact for a below 2^20, and a fifth of the instructions. Beyond that it only has to be near.
    static TMM_DEVICE int quotient(int a, int b) {
        float inverse;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(static_cast<float>(b)));
        return static_cast<int>((a + 0.5F) * inverse);
    }

    static TMM_DEVICE void meet(int barrier, int threads) {
        __syncwarp();
        asm volatile("{ .reg .pred p; setp.gt.u32 p, %1, 32; @p bar.sync %0, %1; }" ::"r"(barrier),
                     "r"(threads)
                     : "memory");
    }

    TMM_DEVICE Item item_at(int index) const {
        const int group = quotient(index, shape.runs);
        return {group, index - group * shape.runs};
    }
};

} // namespace tmm
