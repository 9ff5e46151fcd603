// The routing, as each block of the streaming kernel works it out for itself in shared memory.
//
// Blocks share a group's panels, so all must agree on the groups' order and members. The order of
// the members within a group may differ: it changes no sum.
#pragma once

#include "cuda/experts/arguments.cuh"

namespace tmm {

// For a value that all lanes share. Once ptxas knows that, it keeps what follows from it in uniform
// registers, and drops its provisions for lanes that part ways.
TMM_DEVICE uint32_t same_in_warp(uint32_t value) { return __reduce_or_sync(~0U, value); }

// Shares `count` visits among the block. Every lane goes round equally often: after a loop with
// atomics or loads past L1 that some lanes leave early, ptxas no longer trusts them to be together.
template <typename Visit>
TMM_DEVICE void share_in_block(uint32_t count, Visit visit) {
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += blockDim.x) {
        if (first + threadIdx.x < count) visit(first + threadIdx.x);
    }
}

struct Group {
    uint32_t bits;

    static TMM_DEVICE Group of(uint32_t expert, uint32_t first, uint32_t tokens) {
        static_assert(TMM_MAX_EXPERTS <= 1 << 16 && TMM_STREAM_MOST_PAIRS <= 1 << 10);
        return {expert << 16 | first << 6 | tokens};
    }

    TMM_DEVICE uint32_t expert() const { return bits >> 16; }
    TMM_DEVICE int first() const { return bits >> 6 & 1023; } // In the list of members.
    TMM_DEVICE int tokens() const { return bits & 63; }
};

struct __align__(8) Member {
    uint16_t pair, x_row;
    float weight;
};

struct Groups {
    Member *members;
    Group *groups;
    int count;
    bool crowded; // Which of the plan's arrangements they were cut for.

    // Reads no global memory, so it can come before the kernel's wait.
    TMM_DEVICE Groups(const StreamArguments &a, char *shared)
        : members(reinterpret_cast<Member *>(shared + TMM_STREAM_HEADER_BYTES)),
          groups(reinterpret_cast<Group *>(members + a.choices.pairs())),
          crowded(false),
          header(reinterpret_cast<uint32_t *>(shared)),
          tallies(reinterpret_cast<uint32_t *>(shared + a.plan.exchange)) {
        if (has_few_pairs(a)) return;
        for (int e = threadIdx.x; e < a.choices.experts; e += blockDim.x) tallies[e] = 0;
        if (threadIdx.x == 0) header[USED_EXPERTS] = 0;
        __syncthreads();
    }

    // Sets `count` and `crowded`.
    TMM_DEVICE void begin(const StreamArguments &a) {
        if (is_one_token(a)) {
            fetch_slots(a);
        } else if (has_few_pairs(a)) {
            match_pairs(a);
        } else {
            sort_pairs(a);
        }
        count = same_in_warp(count), crowded = same_in_warp(crowded);
    }

    TMM_DEVICE Group at(int index) const { return {same_in_warp(groups[index].bits)}; }

    // With one token every slot is a group, which needs no sort. An absent one has no tokens.
    TMM_DEVICE void end(const StreamArguments &a) {
        const int slot = threadIdx.x;
        if (is_one_token(a) && slot < count) {
            const int expert = as_expert(own_id, a.choices.experts);
            members[slot] = member(
                a, slot, 0, a.weighted ? as_number(own_weight, a.choices.weights.dtype) : 1.0F);
            groups[slot] = Group::of(max(expert, 0), slot, expert >= 0);
        }
        __syncthreads();
    }

   private:
    static constexpr int USED_EXPERTS = TMM_STREAM_MOST_WARPS;
    static constexpr uint32_t ABSENT = ~0U;

    uint32_t *header;  // A total for each warp, and then USED_EXPERTS.
    uint32_t *tallies; // For each expert: its pairs, and later first member << 16 | pairs.

    uint32_t member_count;
    Fetched own_id, own_weight;

    static TMM_DEVICE bool has_few_pairs(const StreamArguments &a) {
        return a.choices.pairs() <= 32;
    }

    static TMM_DEVICE bool is_one_token(const StreamArguments &a) {
        return a.choices.tokens == 1 && has_few_pairs(a);
    }

    static TMM_DEVICE Member member(const StreamArguments &a, int pair, int token, float weight) {
        return {static_cast<uint16_t>(pair), static_cast<uint16_t>(a.x.by_pair ? pair : token),
                weight};
    }

    // One token's count needs no id, so its loads are only started here.
    TMM_DEVICE void fetch_slots(const StreamArguments &a) {
        count = a.choices.top_k;
        if (threadIdx.x >= count) return;
        own_id = fetch_element(a.choices.ids, offset_in(a.choices.ids, 0, 0, threadIdx.x));
        if (a.weighted)
            own_weight =
                fetch_element(a.choices.weights, offset_in(a.choices.weights, 0, 0, threadIdx.x));
    }

    // One warp sorts a pair in each lane, which takes no atomic addition and only one barrier.
    TMM_DEVICE void match_pairs(const StreamArguments &a) {
        if (threadIdx.x < 32) {
            const Choices &c = a.choices;
            const uint32_t lane = threadIdx.x, earlier = ~(~0U << lane);
            const uint32_t pair = min(lane, c.pairs() - 1U);
            const uint32_t token = pair / c.top_k, slot = pair - token * c.top_k;
            const Fetched id = fetch_element(c.ids, offset_in(c.ids, 0, token, slot));
            const float weight = a.weighted ? c.weight(token, slot) : 1.0F;
            const int expert = lane == pair ? as_expert(id, c.experts) : -1;
            const uint32_t rivals = __match_any_sync(~0U, expert);
            const uint32_t rank = __popc(rivals & earlier), pairs = __popc(rivals);
            const uint32_t leaders = __ballot_sync(~0U, expert >= 0 && rank == 0);
            // The members of experts that have an earlier first pair come first.
            const uint32_t ahead = leaders & (rivals - 1) & ~rivals;
            uint32_t place = rank;
#pragma unroll
            for (int bit = 0; bit < 5; bit++)
                place += __popc(__ballot_sync(~0U, pairs >> bit & 1) & ahead) << bit;
            const bool are_few = __popc(leaders) <= a.plan.few_experts;
            const uint32_t most = a.plan.crews[are_few].tokens;
            const bool heads = expert >= 0 && (rank < most ? rank : rank % most) == 0;
            const uint32_t all_heads = __ballot_sync(~0U, heads);
            if (expert >= 0) members[place] = member(a, pair, token, weight);
            if (heads)
                groups[__popc(all_heads & earlier)] =
                    Group::of(expert, place, min(most, pairs - rank));
            if (lane == 0) header[0] = __popc(all_heads), header[1] = are_few;
        }
        __syncthreads();
        count = header[0], crowded = header[1];
    }

    TMM_DEVICE void sort_pairs(const StreamArguments &a) {
        const uint32_t pairs = a.choices.pairs(), top_k = a.choices.top_k;
        uint32_t *places = tallies + a.choices.experts; // For each pair: expert << 16 | rank.
        float *weights = reinterpret_cast<float *>(places + pairs);
        share_in_block(pairs, [&](uint32_t pair) {
            const uint32_t token = pair / top_k, slot = pair - token * top_k;
            const Choices &c = a.choices;
            const Fetched id = fetch_element(c.ids, offset_in(c.ids, 0, token, slot));
            const float weight = a.weighted ? c.weight(token, slot) : 1.0F;
            const int expert = as_expert(id, c.experts);
            places[pair] = expert < 0 ? ABSENT : expert << 16 | atomicAdd(tallies + expert, 1);
            weights[pair] = weight;
            if (static_cast<uint16_t>(places[pair]) == 0) atomicAdd(header + USED_EXPERTS, 1);
        });
        __syncthreads();
        crowded = static_cast<int>(header[USED_EXPERTS]) <= a.plan.few_experts;
        const uint32_t most = a.plan.crews[crowded].tokens;
        const bool any_is_cut = same_in_warp(__syncthreads_or(list_groups(a, most)));

        const auto place_members = [&] {
#pragma unroll 1
            for (uint32_t pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
                const uint32_t place = places[pair];
                if (place == ABSENT) continue;
                members[(tallies[place >> 16] >> 16) + (place & 0xFFFF)] =
                    member(a, pair, pair / top_k, weights[pair]);
            }
        };
        place_members();
        if (!any_is_cut) return;
        __syncthreads();
        rank_in_order(places, most);
        __syncthreads();
        place_members();
    }

    // Returns whether one of the thread's experts has more than one group.
    TMM_DEVICE bool list_groups(const StreamArguments &a, uint32_t most) {
        const uint32_t experts = a.choices.experts, each = (experts + blockDim.x - 1) / blockDim.x;
        const uint32_t begin = threadIdx.x * each, end = min(begin + each, experts);
        uint32_t own = 0, total; // Both are groups << 16 | members.
        bool is_cut = false;
#pragma unroll 1
        for (uint32_t e = begin; e < end; e++) {
            own += tallies[e];
#pragma unroll 1
            for (uint32_t taken = 0; taken < tallies[e]; taken += most) own += 1 << 16;
            is_cut |= tallies[e] > most;
        }
        const uint32_t earlier = sum_of_earlier(own, header, total);
        uint32_t group = earlier >> 16, first = earlier & 0xFFFF;
        count = total >> 16, member_count = total & 0xFFFF;
#pragma unroll 1
        for (uint32_t e = begin; e < end; e++) {
            const uint32_t pairs = tallies[e];
#pragma unroll 1
            for (uint32_t taken = 0; taken < pairs; taken += most)
                groups[group++] = Group::of(e, first + taken, min(most, pairs - taken));
            tallies[e] = first << 16 | pairs;
            first += pairs;
        }
        return is_cut;
    }

    // The atomic additions may come in another order in each block. Where that would decide a
    // pair's group, the pair's number does instead. Neighbouring threads take neighbouring members,
    // so that they read the same rivals: different experts' often lie in one bank.
    TMM_DEVICE void rank_in_order(uint32_t *places, uint32_t most) const {
#pragma unroll 1
        for (uint32_t index = threadIdx.x; index < member_count; index += blockDim.x) {
            const uint32_t pair = members[index].pair;
            const uint32_t expert = places[pair] >> 16, rivals = tallies[expert] & 0xFFFF;
            if (rivals <= most) continue;
            const Member *rival = members + (tallies[expert] >> 16);
            uint32_t rank = 0;
#pragma unroll 4
            for (uint32_t i = 0; i < rivals; i++) rank += rival[i].pair < pair;
            places[pair] = expert << 16 | rank;
        }
    }
};

} // namespace tmm
