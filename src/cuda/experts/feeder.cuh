// Fills a team's ring with cp.async. It runs some stages ahead of the multiplication, from one item
// straight into the next, so the ring never drains.
//
// Rows that do not exist are left as they are: they reach only sums that are dropped.
#pragma once

#include "cuda/experts/crew.cuh"

namespace tmm {

// A warp's units of a packed weight, and with an item's first ones their row information.
template <tmm_encoding ENCODING, int PANELS>
struct UnitSource {
    static constexpr int INFO_BYTES = TMM_PANEL * tmm_traits_of(ENCODING).row_bytes;

    const char *first_piece, *info;
    int panels;

    TMM_DEVICE void open(const StreamArguments &a, uint32_t expert, int panel) {
        const PackedWeight weight = {&a.matrix, expert * a.expert_bytes};
        first_piece = weight.units() + 16 * lane_index() + panel * unit_bytes<ENCODING>(a.matrix);
        if (INFO_BYTES) info = weight.row_info() + panel * INFO_BYTES + 16 * lane_index();
        panels = min(PANELS, a.panels - panel);
    }

    TMM_DEVICE void fetch(const StreamArguments &a, uint32_t target, int chunk,
                          bool is_first) const {
        const int unit = unit_bytes<ENCODING>(a.matrix), place = 16 * lane_index();
        const int bytes_left = panels * unit - place;
        const char *piece = first_piece + uint64_t{static_cast<uint32_t>(chunk)} * a.chunk_bytes;
#pragma unroll
        for (int i = 0; i < PANELS * Traits<ENCODING>::MOST_UNIT_BYTES; i += 32 * 16)
            copy_or_clear_16(i < bytes_left, target + place + i, piece + i, false);
        if (INFO_BYTES) {
            copy_or_clear_16(is_first && place < panels * INFO_BYTES,
                             target + PANELS * unit + place, info, false);
        }
    }
};

// A row's next 128 bytes are wanted a stage later. Asking for them now saves the memory a visit.
TMM_DEVICE void copy_row_piece(bool wanted, uint32_t shared, const void *global, bool clear) {
    asm volatile(
        "{ .reg .pred p, q; setp.ne.u32 p, %0, 0; setp.ne.u32 q, %3, 0;"
        "  @p cp.async.cg.shared.global.L2::256B [%1], [%2], 16, q; }" ::"r"(int{wanted}),
        "r"(shared), "l"(global), "r"(int{clear})
        : "memory");
}

template <int PANELS>
struct UnitSource<TMM_ENCODING_PLAIN, PANELS> {
    static constexpr int INFO_BYTES = 0, ROWS = PANELS * TMM_HALF_PANEL;
    static constexpr bool ANY_STRIDES = PANELS > 1;

    const uint16_t *first_row;
    int row;

    TMM_DEVICE void open(const StreamArguments &a, uint32_t expert, int panel) {
        row = panel * TMM_HALF_PANEL;
        first_row =
            static_cast<const uint16_t *>(a.weight.data) + offset_in(a.weight, expert, row, 0);
    }

    TMM_DEVICE void fetch(const StreamArguments &a, uint32_t target, int chunk,
                          bool /*is_first*/) const {
        const int first_k = chunk * TMM_LINE;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int rows = (half ? a.n - a.half : min(a.half, a.n)) - row;
            const uint16_t *source = first_row + half * a.half * a.weight.row_stride;
            const uint32_t tile = target + half * ROWS * TMM_ROW_BYTES;
            if (!ANY_STRIDES || a.access == TMM_ACCESS_ROWS) {
                fetch_rows(a, tile, source, rows, first_k);
            } else {
                fetch_strided(a, tile, source, rows, first_k);
            }
        }
    }

   private:
    static TMM_DEVICE void fetch_rows(const StreamArguments &a, uint32_t tile,
                                      const uint16_t *source, int rows, int first_k) {
        const int line = lane_index() / 8, piece = lane_index() % 8, k = first_k + 8 * piece;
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

// A team's copy of its group's rows of x.
template <tmm_encoding ENCODING>
struct TokenSource {
    static constexpr int CHUNK = Traits<ENCODING>::CHUNK, PIECES = CHUNK / 8;

    const Member *members;
    int tokens;
    uint32_t first_x_row; // Most threads copy one row at most.

    static TMM_DEVICE int own_token(const Crew &crew) {
        return (32 * crew.warp_in_team + lane_index()) / PIECES;
    }

    TMM_DEVICE void open(const Crew &crew, const Groups &found, Group group) {
        members = found.members + group.first(), tokens = group.tokens();
        first_x_row = members[min(own_token(crew), tokens - 1)].x_row;
    }

    TMM_DEVICE void fetch(const StreamArguments &a, const Crew &crew, uint32_t stage,
                          int chunk) const {
        const int piece = lane_index() % PIECES, k = chunk * CHUNK + 8 * piece;
        const uint32_t tile = stage + piece / 8 * crew.shape.tokens * TMM_ROW_BYTES;
        const char *column = a.x.data + 2 * k;
        const auto copy = [&](int token, uint32_t x_row) {
            copy_or_clear_16(token < tokens, tile + swizzled(token, piece % 8),
                             column + uint64_t{x_row} * a.x.row_bytes, k >= a.k);
        };
        const int step = 32 / PIECES << crew.shape.team_shift;
        copy(own_token(crew), first_x_row);
#pragma unroll 1
        for (int more = step; more < tokens; more += step) {
            const int token = own_token(crew) + more;
            copy(token, members[min(token, tokens - 1)].x_row);
        }
    }
};

template <tmm_encoding ENCODING, int PANELS>
struct Feeder {
    Item item;
    int chunk;
    UnitSource<ENCODING, PANELS> units;
    TokenSource<ENCODING> x;

    TMM_DEVICE explicit Feeder(const Crew &crew) : item(crew.first), chunk(crew.slice) {}

    // Where a warp's part of a stage starts.
    static TMM_DEVICE int own_part(const StreamArguments &a, const Crew &crew) {
        return crew.shape.tokens * 2 * Traits<ENCODING>::CHUNK +
               crew.warp_in_team * a.plan.warp_bytes;
    }

    // Requests the team's next chunk, if it has one.
    TMM_DEVICE void feed(const StreamArguments &a, const Crew &crew, const Groups &found,
                         uint32_t stage, bool with_weights, bool with_x) {
        if (!crew.exists(item)) return;
        const bool is_first = chunk == crew.slice;
        if (is_first) {
            const Group group = found.groups[item.group];
            units.open(a, group.expert(), crew.first_panel<PANELS>(item));
            x.open(crew, found, group);
        }
        if (with_weights) units.fetch(a, stage + own_part(a, crew), chunk, is_first);
        if (with_x) x.fetch(a, crew, stage, chunk);
        chunk += crew.shape.slices;
        if (chunk >= a.chunks) chunk = crew.slice, crew.advance(item);
    }
};

} // namespace tmm
