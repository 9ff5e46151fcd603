// The ring: stages of x and of weights in shared memory, their barriers, and a consumer's way
// through them.
#pragma once

#include "cuda/common/tile.cuh"
#include "cuda/ptx/tma.cuh"

namespace tmm {

// A place in the ring. A stage is full once both producers' bytes are there, and empty once every
// consumer warp has arrived. Its x is a swizzled tile for each line of the chunk.
template <tmm_encoding WEIGHT_ENCODING, int TILE_TOKENS, bool WGMMA>
struct Ring {
    static constexpr tmm_encoding ENCODING = WEIGHT_ENCODING;
    static constexpr int TOKENS = TILE_TOKENS, LINES = Traits<ENCODING>::LINES;
    static constexpr int LINE_BYTES = TOKENS * TMM_ROW_BYTES, X_BYTES = LINES * LINE_BYTES;
    static constexpr bool WIDE = TOKENS >= TMM_WIDE_TOKENS;
    static constexpr bool MAY_FUSE_NORM = !WGMMA && TOKENS == TMM_GROUP;

    char *shared, *first_weights;
    uint32_t barriers;
    int stages, weight_bytes;
    int stage = 0;
    uint32_t parity = 0;

    TMM_DEVICE Ring(const Arguments &a, char *memory)
        : shared(memory),
          first_weights(memory + (MAY_FUSE_NORM ? a.block.weights : a.schedule.stages * X_BYTES)),
          barriers(shared_address(memory + a.block.ring_barriers)),
          stages(a.schedule.stages),
          weight_bytes(a.schedule.panels * unit_bytes<ENCODING>(a.matrix)) {}

    // Multicast is fast only on the GPUs that have wgmma.
    static constexpr bool MAY_SHARE_X = WGMMA && WIDE;
    static TMM_DEVICE int sharers(const Arguments &a) {
        return MAY_SHARE_X ? a.schedule.sharers : 1;
    }

    static constexpr bool MAY_LIST_X = WGMMA && WIDE;
    static TMM_DEVICE bool lists_x(const Arguments &a) { return MAY_LIST_X && a.schedule.lists_x; }

    static TMM_DEVICE bool fuses_norm(const Arguments &a) {
        return MAY_FUSE_NORM && a.schedule.fuses_norm;
    }

    // What fills a stage: one arrival for a TMA's bytes, and one for each lane that brings its own.
    static TMM_DEVICE int arrivals(const Arguments &a, bool by_tma) {
        const int operands = TMM_RING_OPERANDS - fuses_norm(a);
        if (!by_tma) return operands * 32 * tmm_producers(TMM_FAMILY_ASYNC);
        return a.x_access == TMM_ACCESS_ELEMENTS ? 1 + 32 : operands;
    }

    TMM_DEVICE uint32_t full(int s) const { return barriers + 16 * s; }
    TMM_DEVICE uint32_t empty(int s) const { return barriers + 16 * s + 8; }
    // Only for a listed x (listed_x.cuh).
    TMM_DEVICE uint32_t landed(int s) const { return barriers + 16 * stages + 8 * s; }
    TMM_DEVICE char *x() const { return shared + stage * X_BYTES; }
    TMM_DEVICE char *weights() const { return first_weights + stage * weight_bytes; }
    TMM_DEVICE void wait_until_full() const { wait_for_phase(full(stage), parity); }
    TMM_DEVICE void wait_until_empty() const { wait_for_phase(empty(stage), parity ^ 1); }

    TMM_DEVICE void advance(int steps = 1) {
        stage += steps;
        if (stage >= stages) stage -= stages, parity ^= 1;
    }
};

TMM_DEVICE bool in_cluster(const Arguments &a) {
    return a.schedule.splits + a.schedule.sharers > 2;
}

// Takes a consumer warp through every `slices`-th chunk, and hands stages back to the producers.
//
// Every lane says so in its own block, which costs no more than one and is what racecheck follows.
// Lane i also tells the i-th other sharer, but only of a stage that will be filled again: otherwise
// that block may have ended.
template <typename Ring>
struct Walk {
    struct Receipt {
        uint32_t barrier;
        int chunks_left; // Counted from that stage's on; 0 for no stage.
    };

    Ring ring;
    const int slices, end_chunk;
    int chunks_left;
    uint32_t to_sharer; // From a barrier here to the same one there.
    int last_refilled;

    static TMM_DEVICE int arrivals_a_warp(const Arguments &a) { return 32 + Ring::sharers(a) - 1; }

    TMM_DEVICE Walk(const Arguments &a, const Tile &tile, Ring start, int slice)
        : ring(start),
          slices(a.schedule.slices),
          end_chunk(tile.first_chunk + tile.chunks),
          chunks_left(tile.chunks - slice) {
        const int lane = lane_index(), sharers = Ring::sharers(a);
        const int sharer = (tile.sharer + lane) & (sharers - 1);
        ring.stage = slice;
        to_sharer = address_in_block(sharer * a.schedule.splits + tile.split, ring.empty(0)) -
                    ring.empty(0);
        last_refilled = lane > 0 && lane < sharers ? ring.stages : INT_MAX;
        if (!Ring::MAY_SHARE_X) return;
        to_sharer = kept_in_register(to_sharer);
        last_refilled = static_cast<int>(kept_in_register(last_refilled));
    }

    TMM_DEVICE int chunk() const { return end_chunk - chunks_left; }

    template <typename Reader>
    TMM_DEVICE void load(const Reader &reader, typename Reader::Unit &unit) const {
        ring.wait_until_full();
        reader.load(unit, ring.weights(), chunk());
    }

    // Moves on to the next stage. The one that it leaves is still the warp's, until hand_back.
    TMM_DEVICE Receipt advance() {
        const Receipt left = {ring.empty(ring.stage), chunks_left};
        ring.advance(slices);
        chunks_left -= slices;
        return left;
    }

    template <bool MAY_BE_NONE = false>
    TMM_DEVICE void hand_back(Receipt stage) const {
        if (!MAY_BE_NONE || stage.chunks_left) arrive(stage.barrier);
        if (Ring::MAY_SHARE_X && stage.chunks_left > last_refilled)
            arrive_in_cluster(stage.barrier + to_sharer);
    }
};

} // namespace tmm
