// The two warps that fill the ring by TMA.
//
// In a cluster each arrives at its barrier at once, and waits there before it refills a stage:
// under racecheck the consumers do not pass that barrier until every warp waits at it.
#pragma once

#include <algorithm>

#include "cuda/ring/listed_x.cuh"

namespace tmm {

// The place of a box in a tensor map. A broadcast operand's map has one batch.
TMM_DEVICE int3 box_at(const tmm_operand &operand, const Tile &tile, int along, int line) {
    return {along, line, operand.batch_stride ? tile.batch : 0};
}

template <tmm_encoding ENCODING>
struct WeightSource {
    const Arguments &a;
    const Tile &tile;
    const CUtensorMap &map;

    TMM_DEVICE int3 panel_box(int i) const {
        return box_at(a.weight, tile, (tile.first_chunk + i) * TMM_LINE, tile.first_panel);
    }

    TMM_DEVICE int3 half_box(int i, int half) const {
        const int row = tile.first_row() + half * a.half, k = (tile.first_chunk + i) * TMM_LINE;
        return a.weight_access == TMM_ACCESS_ROWS ? box_at(a.weight, tile, k, row)
                                                  : box_at(a.weight, tile, row, k);
    }

    TMM_DEVICE const char *units(int i) const {
        return tile.packed(a).units() +
               (int64_t{tile.first_chunk + i} * a.panels + tile.first_panel) *
                   unit_bytes<ENCODING>(a.matrix);
    }

    // A box counts in full, even where it reaches past the end of the weight.
    TMM_DEVICE int bytes() const {
        return (ENCODING == TMM_ENCODING_PLAIN ? a.schedule.panels : tile.panels) *
               unit_bytes<ENCODING>(a.matrix);
    }

    // Only a plain weight ever has to wait for the previous kernel.
    TMM_DEVICE void prefetch(int i) const {
        if (a.whole_panels) {
            prefetch_panels(map, panel_box(i));
        } else {
            prefetch_box(map, half_box(i, 0));
            prefetch_box(map, half_box(i, 1));
        }
    }

    TMM_DEVICE bool may_be_read_early() const {
        return ENCODING != TMM_ENCODING_PLAIN || a.static_weight;
    }

    template <typename Ring>
    TMM_DEVICE void copy(int i, const Ring &ring) const {
        const uint32_t target = shared_address(ring.weights()), barrier = ring.full(ring.stage);
        const uint64_t policy = evict_first();
        arrive_expecting(barrier, bytes());
        if (ENCODING == TMM_ENCODING_PLAIN && a.whole_panels) {
            copy_panels(target, map, panel_box(i), barrier, policy);
        } else if (ENCODING == TMM_ENCODING_PLAIN) {
            copy_box(target, map, half_box(i, 0), barrier, policy);
            copy_box(target + bytes() / 2, map, half_box(i, 1), barrier, policy);
        } else {
            copy_bytes(target, units(i), bytes(), barrier, policy);
        }
    }
};

// Nothing can end before the first request is answered, so that goes out before the block has met.
template <typename Ring>
TMM_DEVICE void request_first_weights(const WeightSource<Ring::ENCODING> &source,
                                      const Ring &ring) {
    if (elect_one()) init_barrier(ring.full(0), Ring::arrivals(source.a, true));
    publish_barriers();
    __syncwarp();
    if (!elect_one()) return;
    if (source.may_be_read_early()) {
        source.copy(0, ring);
    } else {
        source.prefetch(0);
    }
}

// With many tokens, a ringful of weights asked for at once holds up the first x, and with it all
// arithmetic. So the grid asks at about twice the rate of an H100's memory, which leaves x room.
inline uint16_t pace_of(const Arguments &a, int unit_bytes, int cores) {
    constexpr int BYTES_A_CYCLE_AND_CORE = 27;
    const int64_t readers = tmm_ceil_div(a.panels, a.schedule.panels) * a.schedule.splits;
    return std::min<int64_t>(readers, 2 * cores) * a.schedule.panels * unit_bytes /
           (cores * BYTES_A_CYCLE_AND_CORE);
}

// Calls request(chunk) for those after the first ringful, each once its stage is empty.
template <typename Ring, typename Request>
TMM_DEVICE void refill(Ring &ring, int chunks, Request request) {
    ring.stage = 0, ring.parity = 1;
#pragma unroll 1
    for (int i = ring.stages; i < chunks; i++, ring.advance()) {
        ring.wait_until_empty();
        request(i);
    }
}

template <typename Ring>
TMM_DEVICE void produce_weights(const WeightSource<Ring::ENCODING> &source, Ring ring) {
    const Arguments &a = source.a;
    const int chunks = source.tile.chunks, ringful = min(chunks, ring.stages);
    // The next kernel starts in time to ask for its weights just as this one has asked for its
    // last.
    const int last_ringful = chunks - ringful;
    const auto request = [&](int i) {
        source.copy(i, ring);
        if (i == last_ringful) let_next_kernel_start();
    };
    if (in_cluster(a)) cluster_arrive();
    if (elect_one()) {
        constexpr bool PACED = Ring::WIDE;
        const uint32_t start = PACED ? cycle() : 0;
        if (last_ringful == 0) let_next_kernel_start();
        if (!source.may_be_read_early()) {
#pragma unroll 1
            for (int i = 1; i < ringful; i++) source.prefetch(i);
            wait_for_previous_kernel();
            source.copy(0, ring);
        }
#pragma unroll 1
        for (ring.stage = 1; ring.stage < ringful; ring.stage++) {
            if (PACED) wait_for_cycle(start + ring.stage * a.pace);
            request(ring.stage);
        }
    }
    __syncwarp();
    if (in_cluster(a)) cluster_wait();
    if (!elect_one()) return;
    if (!Ring::lists_x(a)) return refill(ring, chunks, request);

    // A slice hands a stage back only once it has its next one, so the relay has to be that far
    // ahead. One more keeps it out of the consumers' way, if the ring is deep enough.
    ListedXRelay<Ring> relay(ring, source.tile);
    relay.pass_on(min(a.schedule.slices + 2, ring.stages));
    refill(ring, chunks, [&](int i) { request(i), relay.pass_on(1); });
    relay.pass_on(chunks);
}

// The slow path, for an x that the TMA cannot read. Such a block has no sharers.
template <typename Ring>
TMM_DEVICE void gather_x(const Arguments &a, const Tile &tile, Ring ring) {
    if (in_cluster(a)) cluster_wait();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < tile.chunks; i++, ring.advance()) {
        if (i >= ring.stages) ring.wait_until_empty();
#pragma unroll 1
        for (int line = 0; line < Ring::LINES; line++) {
            gather_rows(ring.x() + line * Ring::LINE_BYTES, a.x, tile.batch, tile.first_token,
                        tile.tokens, (tile.first_chunk + i) * Ring::LINES + line, a.k);
        }
        show_stores_to_wgmma();
        // By every lane, since racecheck does not follow one that speaks for all.
        arrive(ring.full(ring.stage));
    }
}

template <typename Ring>
TMM_DEVICE void produce_x(const Arguments &a, const Tile &tile, const CUtensorMap &map, Ring ring) {
    if (in_cluster(a)) cluster_arrive();
    if (a.x_access != TMM_ACCESS_ROWS) {
        if constexpr (Ring::MAY_LIST_X) {
            if (Ring::lists_x(a)) return copy_listed_x(a, tile, ring);
        }
        return gather_x(a, tile, ring);
    }

    // Each sharer fetches its part of the tokens for all.
    const int sharers = Ring::sharers(a), own_token = tile.sharer * (Ring::TOKENS / sharers);
    uint16_t blocks = 0;
    for (int i = 0; i < sharers; i++) blocks |= 1 << (i * a.schedule.splits + tile.split);
    const auto request = [&](int i) {
        arrive_expecting(ring.full(ring.stage), a.x_rows * Ring::LINES * TMM_ROW_BYTES);
#pragma unroll
        for (int line = 0; line < Ring::LINES; line++) {
            const int3 box =
                box_at(a.x, tile, ((tile.first_chunk + i) * Ring::LINES + line) * TMM_LINE,
                       tile.first_token + own_token);
            const uint32_t target =
                shared_address(ring.x()) + line * Ring::LINE_BYTES + own_token * TMM_ROW_BYTES;
            if (sharers > 1) {
                copy_box_to_blocks(target, map, box, ring.full(ring.stage), blocks);
            } else {
                copy_box(target, map, box, ring.full(ring.stage), evict_normally());
            }
        }
    };
    if (sharers > 1) cluster_wait();
    if (elect_one()) {
        const int ringful = min(tile.chunks, ring.stages);
        wait_for_previous_kernel();
#pragma unroll 1
        for (; ring.stage < ringful; ring.stage++) request(ring.stage);
    }
    __syncwarp();
    if (in_cluster(a) && sharers == 1) cluster_wait();
    if (elect_one()) refill(ring, tile.chunks, request);
}

} // namespace tmm
