// Fills a team's ring with cp.async. It runs some stages ahead of the multiplication, from one item
// straight into the next, so the ring never drains.
//
// Rows that do not exist are left as they are: they reach only sums that are dropped.
#pragma once

#include "cuda/experts/crew.cuh"

namespace tmm {

// ptxas 13.0 makes an illegal instruction of a cp.async that has both a cache policy and a uniform
// register in its shared address. It cannot take this sum apart, which is still one instruction.
TMM_DEVICE uint32_t whole_address(uint32_t address) { return max(static_cast<int>(address), 0); }

TMM_DEVICE void copy_piece(bool wanted, uint32_t shared, const void *global) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0;"
        "  @p cp.async.cg.shared.global.L2::cache_hint.L2::128B [%1], [%2], 16, %3; }" ::"r"(
            int{wanted}),
        "r"(shared), "l"(global), "l"(evict_first())
        : "memory");
}

// A warp's units of a packed weight.
template <tmm_encoding ENCODING, int PANELS>
struct UnitSource {
    static constexpr int INFO_BYTES = TMM_PANEL * tmm_traits_of(ENCODING).row_bytes;
    // A trailer moves units off the 128-byte lines of memory. The lanes then start that much before
    // their first unit, so that eight of them always copy one line, and no sector is asked for
    // twice.
    static constexpr int MOST_BYTES = PANELS * Traits<ENCODING>::MOST_UNIT_BYTES;
    static constexpr int MOST_SKEW = tmm_traits_of(ENCODING).trailer_bytes ? 128 - 16 : 0;

    const char *piece;
    int place;          // Of the lane's first piece, from the first unit on. It may be negative.
    int bytes_left = 0; // From there to the end of the panels that exist.

    // The item's row information comes with its first units.
    TMM_DEVICE void open(const StreamArguments &a, uint32_t expert, int panel, int chunk,
                         uint32_t target, bool with_info) {
        const PackedWeight weight = {&a.matrix, expert * a.expert_bytes};
        const int unit = unit_bytes<ENCODING>(a.matrix), own = 16 * lane_index();
        const int panels = min(PANELS, a.panels - panel);
        const uint64_t offset = uint64_t{static_cast<uint32_t>(chunk)} * a.chunk_bytes +
                                static_cast<uint32_t>(panel * unit);
        place = own - static_cast<int>(offset & MOST_SKEW);
        piece = weight.units() + offset + place;
        bytes_left = panels > 0 ? panels * unit - place : 0;
        if (INFO_BYTES == 0 || !with_info) return;
        copy_or_clear_16(own < panels * INFO_BYTES, target + PANELS * unit + own,
                         weight.row_info() + static_cast<uint32_t>(panel * INFO_BYTES + own),
                         false);
    }

    TMM_DEVICE void close() { bytes_left = 0; }

    TMM_DEVICE void fetch(const StreamArguments &, uint32_t target, int /*k*/) const {
        const uint32_t own = whole_address(target + place);
#pragma unroll
        for (int i = 0; i < MOST_BYTES + MOST_SKEW; i += 32 * 16)
            copy_piece((i < bytes_left) & (i > 0 || place >= 0), own + i, piece + i);
    }

    TMM_DEVICE void advance(const StreamArguments &a, uint32_t chunks) {
        piece += uint64_t{chunks} * a.chunk_bytes;
    }
};

// A row's next 128 bytes are wanted a stage later. Asking for them now saves the memory a visit.
TMM_DEVICE void copy_row_piece(bool wanted, uint32_t shared, const void *global, bool clear) {
    asm volatile(
        "{ .reg .pred p, q; setp.ne.u32 p, %0, 0; setp.ne.u32 q, %3, 0;"
        "  @p cp.async.cg.shared.global.L2::cache_hint.L2::256B [%1], [%2], 16, q, %4; }" ::"r"(
            int{wanted}),
        "r"(whole_address(shared)), "l"(global), "r"(int{clear}), "l"(evict_first())
        : "memory");
}

template <int PANELS>
struct UnitSource<TMM_ENCODING_PLAIN, PANELS> {
    static constexpr int ROWS = PANELS * TMM_HALF_PANEL;
    static constexpr bool ANY_STRIDES = PANELS > 1;

    const uint16_t *first_row;
    int row;

    TMM_DEVICE void open(const StreamArguments &a, uint32_t expert, int panel, int /*chunk*/,
                         uint32_t /*target*/, bool /*with_info*/) {
        row = panel * TMM_HALF_PANEL;
        first_row =
            static_cast<const uint16_t *>(a.weight.data) + offset_in(a.weight, expert, row, 0);
    }

    TMM_DEVICE void close() { row = 2 * TMM_MAX_EXPERT_EXTENT; }

    TMM_DEVICE void advance(const StreamArguments &, uint32_t /*chunks*/) const {}

    // `k` is that of the lane's piece of a row.
    TMM_DEVICE void fetch(const StreamArguments &a, uint32_t target, int k) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int rows = (half ? a.n - a.half : min(a.half, a.n)) - row;
            const uint16_t *source = first_row + half * a.half * a.weight.row_stride;
            const uint32_t tile = target + half * ROWS * TMM_ROW_BYTES;
            if (!ANY_STRIDES || a.access == TMM_ACCESS_ROWS) {
                fetch_rows(a, tile, source, rows, k);
            } else {
                fetch_strided(a, tile, source, rows, k & -TMM_LINE);
            }
        }
    }

   private:
    static TMM_DEVICE void fetch_rows(const StreamArguments &a, uint32_t tile,
                                      const uint16_t *source, int rows, int k) {
        const int line = lane_index() / 8, piece = lane_index() % 8;
        source += line * a.weight.row_stride + k;
#pragma unroll
        for (int i = 0; i < ROWS; i += 4, source += 4 * a.weight.row_stride)
            copy_row_piece(line + i < rows, tile + swizzled(line + i, piece), source, k >= a.k);
    }

    static __device__ __noinline__ void fetch_strided(const StreamArguments &a, uint32_t tile,
                                                      const uint16_t *source, int rows,
                                                      int first_k) {
        if (a.access == TMM_ACCESS_COLUMNS) { // A piece is one k of a half panel.
            const int panel = lane_index() % PANELS;
#pragma unroll
            for (int i = 0; i < TMM_LINE; i += 32 / PANELS) {
                const int k = i + lane_index() / PANELS;
                copy_row_piece(
                    panel * TMM_HALF_PANEL < rows, tile + (panel * TMM_LINE + k) * 16,
                    source + panel * TMM_HALF_PANEL + (first_k + k) * a.weight.column_stride,
                    first_k + k >= a.k);
            }
            return;
        }
#pragma unroll 4
        for (int i = lane_index(); i < min(rows, ROWS) * TMM_LINE; i += 32) {
            const int line = i / TMM_LINE, k = i % TMM_LINE;
            const uint16_t value =
                first_k + k < a.k ? __ldcg(source + offset_in(a.weight, 0, line, first_k + k)) : 0;
            asm volatile("st.shared.b16 [%0], %1;" ::"r"(tile + swizzled(line, k / 8) + k % 8 * 2),
                         "h"(value)
                         : "memory");
        }
    }
};

// What a step needs is worked out when an item is opened, since with 4-bit weights every
// instruction of a step counts.
template <tmm_encoding ENCODING, int PANELS>
struct Feeder {
    static constexpr int CHUNK = Traits<ENCODING>::CHUNK, PIECES = CHUNK / 8;
    // The next kernel may start when a team has so many stages left to request.
    static constexpr int LEAD = 8;

    const StreamArguments &a;
    const Crew &crew;
    const Groups &found;
    Item next;
    UnitSource<ENCODING, PANELS> units;
    int steps_left = 0, release_at = INT_MIN;
    int k;               // Of the lane's piece of x.
    const char *x_piece; // In the lane's first row of x. Most have no other.
    int tokens_left = 0; // From that row on.
    int members_end;
    int units_target, x_target; // In a stage.

    TMM_DEVICE Feeder(const StreamArguments &arguments, const Crew &own, const Groups &groups)
        : a(arguments), crew(own), found(groups), next(own.first) {
        const int piece = lane_index() % PIECES;
        units_target = own_part(a, crew);
        x_target = piece / 8 * crew.shape.tokens * TMM_ROW_BYTES + swizzled(own_token(), piece % 8);
    }

    // Where a warp's part of a stage starts.
    static TMM_DEVICE int own_part(const StreamArguments &a, const Crew &crew) {
        return crew.shape.tokens * 2 * CHUNK + crew.warp_in_team * a.plan.warp_bytes;
    }

    TMM_DEVICE void restart() { next = crew.first, steps_left = 0, release_at = INT_MIN; }

    // Requests all of a ring but its last stage.
    TMM_DEVICE void fill(uint32_t ring, uint32_t last_stage, int stage_bytes, bool with_weights,
                         bool with_x) {
#pragma unroll 1
        for (uint32_t stage = ring; stage < last_stage; stage += stage_bytes) {
            open_if_due(stage, with_weights);
            if (with_x) wait_for_previous_kernel(); // As late as can be.
            feed(stage, with_weights, with_x);
            if (with_x) commit_copies();
        }
    }

    TMM_DEVICE bool is_between_items() const { return steps_left == 0; }

    TMM_DEVICE void open_if_due(uint32_t stage, bool with_weights) {
        if (is_between_items()) open(stage, with_weights);
    }

    // Requests the team's next chunk, if it has one. It must not be between items.
    TMM_DEVICE void feed(uint32_t stage, bool with_weights, bool with_x) {
        if (--steps_left <= release_at) let_next_kernel_start();
        if (with_weights) units.fetch(a, stage + units_target, k);
        if (with_x) {
            copy_or_clear_16(tokens_left > 0, stage + x_target, x_piece, k >= a.k);
            if (__builtin_expect(tokens_left > crew.team_threads / PIECES, false))
                fetch_more_x(stage);
        }
        units.advance(a, crew.slices);
        k += crew.slices * CHUNK, x_piece += static_cast<uint32_t>(crew.slices * 2 * CHUNK);
    }

   private:
    TMM_DEVICE int own_token() const { return (32 * crew.warp_in_team + lane_index()) / PIECES; }

    TMM_DEVICE const char *x_at(int index) const {
        return a.x.data + (uint64_t{found.members[index].x_row} * a.x.row_bytes + 2U * k);
    }

    TMM_DEVICE void close() { units.close(), tokens_left = 0, steps_left = INT_MAX; }

    TMM_DEVICE void open(uint32_t stage, bool with_weights) {
        if (!crew.exists(next)) return close();
        const Group group = found.at(next.group);
        const int panel = group.tokens() ? crew.first_panel<PANELS>(next) : a.panels;
        units.open(a, group.expert(), panel, crew.slice, stage + units_target, with_weights);
        k = crew.slice * CHUNK + lane_index() % PIECES * 8;
        members_end = group.first() + group.tokens();
        tokens_left = group.tokens() - own_token();
        x_piece = x_at(group.first() + (tokens_left > 0 ? own_token() : 0));
        steps_left = crew.steps;
        crew.advance(next);
        if (!crew.exists(next)) release_at = LEAD;
    }

    TMM_DEVICE void fetch_more_x(uint32_t stage) const {
        const int step = crew.team_threads / PIECES;
#pragma unroll 1
        for (int more = step; more < tokens_left; more += step) {
            // The first row's number is below `step`, a power of two, so the swizzles combine.
            const int target = (x_target ^ (more & 7) * 16) + more * TMM_ROW_BYTES;
            copy_or_clear_16(true, stage + target, x_at(members_end - tokens_left + more),
                             k >= a.k);
        }
    }
};

} // namespace tmm
