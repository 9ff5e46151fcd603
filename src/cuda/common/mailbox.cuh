// Adds up the parts of k that other warps, of this block or of its cluster, have summed.
//
// Each panel has an owner, a warp in the first slice of one block. The others leave their fragments
// in its mailbox, lane for lane, and it adds them to its own in a fixed order, so that reruns match
// bit for bit. The owner follows from the panel's place in the whole weight, so the order does not
// change with the tile either. Remote stores count themselves on a barrier: no fence is needed.
#pragma once

#include "cuda/common/tile.cuh"

namespace tmm {

TMM_DEVICE float4 fragment(const float *sums, int group) {
    return {sums[4 * group], sums[4 * group + 1], sums[4 * group + 2], sums[4 * group + 3]};
}

// Adds COUNT parts from shared memory, in their order, and moves on past them.
template <int COUNT, int SUMS>
TMM_DEVICE void add_parts(float (&sums)[SUMS], uint32_t &parts, uint32_t stride) {
#pragma unroll
    for (int i = 0; i < COUNT; i++, parts += stride) {
#pragma unroll
        for (int j = 0; j < SUMS; j += 4) {
            const uint4 part = load_shared_16(parts + j / 4 * TMM_FRAGMENT_BYTES);
            sums[j] += __uint_as_float(part.x), sums[j + 1] += __uint_as_float(part.y);
            sums[j + 2] += __uint_as_float(part.z), sums[j + 3] += __uint_as_float(part.w);
        }
    }
}

// The blocks of a cluster take turns to own a run of panels.
struct Owners {
    int splits, run;
    uint32_t half_inverse;

    TMM_DEVICE Owners(const Arguments &a, tmm_cuda_family family)
        : splits(a.schedule.splits),
          run(tmm_owned_run(family, splits)),
          half_inverse(a.half_inverse_of_round) {}

    // Exact for the 2^26 panels that a weight can have, and far quicker than a division.
    TMM_DEVICE int rounds_before(int panel) const {
        return static_cast<int>(__umulhi(2 * panel + 1, half_inverse));
    }

    TMM_DEVICE int of(int panel) const {
        return (panel - rounds_before(panel) * run * splits) >> (run - 1);
    }

    TMM_DEVICE int owned_before(int panel, int owner) const {
        const int rounds = rounds_before(panel);
        return rounds * run + max(0, min(run, panel - (rounds * splits + owner) * run));
    }
};

template <tmm_cuda_family FAMILY, int GROUPS>
struct Mailbox {
    static constexpr int SLOT_BYTES = GROUPS * TMM_FRAGMENT_BYTES; // One part's sums.
    static constexpr bool SEND_ALL = GROUPS > 2; // Skipping absent tokens takes a branch a group.

    uint32_t slots; // The lane's place in the first slot, or in its own for a sender.
    uint32_t barrier;
    int owner_rank, senders;
    int tokens; // Counted from the lane's first.
    bool local, owned;

    // `panel` is counted in the tile. A panel has `boxes` mailboxes, of which this is number `box`.
    // All senders and owners must meet at a barrier between this and add_up.
    TMM_DEVICE Mailbox(const Arguments &a, const Tile &tile, char *shared, int slice, int slices,
                       int panel, int box, int boxes, int box_tokens, bool used) {
        const Owners owners(a, FAMILY);
        const int lane = threadIdx.x % 32, part = slice * owners.splits + tile.split;
        const int owner = owners.of(tile.first_panel + panel);
        const int before = owners.run == 1 ? owners.rounds_before(panel)
                                           : owners.owned_before(tile.first_panel + panel, owner) -
                                                 owners.owned_before(tile.first_panel, owner);
        const int index = before * boxes + box;
        owner_rank = tile.sharer * owners.splits + owner;
        senders = owners.splits * slices - 1;
        tokens = box_tokens - lane % 4 * 2;
        local = owner == tile.split, owned = part == owner;
        const int slot = owned ? 0 : part - (part > owner);
        slots = shared_address(shared + a.block.mailboxes) + (index * senders + slot) * SLOT_BYTES +
                16 * lane;
        barrier = shared_address(shared + a.block.mailbox_barriers) + 8 * index;
        if (GROUPS <= 2) {
            slots = kept_in_register(slots), barrier = kept_in_register(barrier);
            tokens = static_cast<int>(kept_in_register(tokens));
        }
        if (used && owned && senders > 0) {
            constexpr int PAIR_BYTES = TMM_FRAGMENT_BYTES / 4;
            const int pairs = SEND_ALL ? 4 * GROUPS : (box_tokens + 1) / 2;
            if (lane == 0) init_barrier(barrier, 1 + 32 * (slices - 1));
            __syncwarp();
            if (lane == 0)
                arrive_expecting(barrier, (owners.splits - 1) * slices * pairs * PAIR_BYTES);
            publish_barriers();
        }
    }

    // Returns true in the owner, whose sums are then the totals.
    TMM_DEVICE bool add_up(float (&sums)[4 * GROUPS]) const {
        if (senders == 0) return true;
        if (owned) {
            receive(sums);
        } else if (local) {
#pragma unroll
            for (int j = 0; j < GROUPS; j++)
                store_shared_16(slots + j * TMM_FRAGMENT_BYTES, fragment(sums, j));
            arrive(barrier);
        } else {
            const uint32_t target = address_in_block(owner_rank, slots);
            const uint32_t counter = address_in_block(owner_rank, barrier);
#pragma unroll
            for (int j = 0; j < GROUPS; j++) {
                if (SEND_ALL || TMM_GROUP * j < tokens)
                    send(target + j * TMM_FRAGMENT_BYTES, counter, fragment(sums, j));
            }
        }
        return owned;
    }

   private:
    // Loads go out together as far as the registers allow, as each round costs their latency.
    TMM_DEVICE void receive(float (&sums)[4 * GROUPS]) const {
        uint32_t parts = slots;
        int left = senders;
        wait_for_phase(barrier, 0);
        if constexpr (GROUPS == 1) {
            if (left == 7) return add_parts<7>(sums, parts, SLOT_BYTES);
        }
        if constexpr (GROUPS <= 2) {
#pragma unroll 1
            for (; left >= 3; left -= 3) add_parts<3>(sums, parts, SLOT_BYTES);
        }
#pragma unroll 1
        for (; left > 0; left--) add_parts<1>(sums, parts, SLOT_BYTES);
    }
};

} // namespace tmm
