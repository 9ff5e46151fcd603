// A warp's place among the block's crews and teams (plan.h), and the items that fall to it.
#pragma once

#include "cuda/experts/groups.cuh"

namespace tmm {

struct Item {
    int group, run;
};

struct Crew {
    const tmm_crews &shape;
    int warp, team, slice, warp_in_team;
    int team_barrier, crew_barrier;
    int groups, rounds;
    Item first, stride;

    TMM_DEVICE Crew(const StreamArguments &a, const Groups &found)
        : shape(a.plan.crews[found.crowded]),
          warp(__shfl_sync(~0U, threadIdx.x / 32, 0)),
          team(warp >> shape.team_shift),
          warp_in_team(warp - (team << shape.team_shift)),
          groups(found.count) {
        const int crew = quotient(team, shape.slices);
        slice = team - crew * shape.slices;
        // At most 8 teams of several warps, and 4 crews of those or 8 of single warps.
        team_barrier = 1 + team, crew_barrier = (shape.team_shift ? 9 : 1) + crew;
        if (a.plan.adds_slots) {
            first = {crew, static_cast<int>(blockIdx.x)}, stride = {shape.count, 0};
            rounds = quotient(groups + shape.count - 1, shape.count);
            return;
        }
        // As few crews as take no more rounds. They then end together, where a last round of a few
        // could not keep the memory busy.
        const int items = groups * shape.runs, all = gridDim.x * shape.count;
        rounds = max(quotient(items + all - 1, all), 1);
        const int busy = quotient(items + rounds - 1, rounds), own = crew * gridDim.x + blockIdx.x;
        first = own < busy ? item_at(own) : Item{groups, 0};
        stride = item_at(busy);
    }

    TMM_DEVICE bool exists(const Item &item) const { return item.group < groups; }

    TMM_DEVICE void advance(Item &item) const {
        item.group += stride.group, item.run += stride.run;
        if (item.run >= shape.runs) item.run -= shape.runs, item.group++;
    }

    template <int PANELS>
    TMM_DEVICE int first_panel(const Item &item) const {
        return ((item.run << shape.team_shift) + warp_in_team) * PANELS;
    }

    TMM_DEVICE void meet_team() const {
        __syncwarp();
        if (shape.team_shift) meet(team_barrier, 32 << shape.team_shift);
    }

    TMM_DEVICE void meet_crew() const {
        __syncwarp();
        meet(crew_barrier, 32 * shape.slices << shape.team_shift);
    }

   private:
    static TMM_DEVICE int quotient(uint32_t a, uint32_t b) { return a / b; }

    static TMM_DEVICE void meet(int barrier, int threads) {
        asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
    }

    TMM_DEVICE Item item_at(int index) const {
        const int group = quotient(index, shape.runs);
        return {group, index - group * shape.runs};
    }
};

} // namespace tmm
