// The producer of x where a table names the rows, as the tokens of an expert. Hopper's TMA cannot
// follow a table, so the warp copies with cp.async, and saves writing the rows out beforehand.
#pragma once

#include "cuda/ring/async_producers.cuh"

namespace tmm {

// A lane takes one piece of every fourth row. Rows past the tile's last repeat it.
template <typename Ring>
struct ListedRows {
    static constexpr int AT_ONCE = 4, COUNT = Ring::TOKENS / AT_ONCE;
    // A copy holds its address registers for a while, so short runs would wait for each other.
    static constexpr int COPIES_A_RUN = Ring::TOKENS > TMM_WIDE_TOKENS ? 8 : 2;

    uint32_t sources[COUNT];
    const char *first;
    uint32_t row_bytes, places[2]; // The swizzle repeats every second copy.
    int rows, columns_left;

    TMM_DEVICE ListedRows(const Arguments &a, const Tile &tile)
        : row_bytes(2 * a.x.row_stride), rows(tile.tokens) {
        const int row = lane_index() / 8, piece = lane_index() % 8;
        first = static_cast<const char *>(a.x.data) + 16 * piece;
        places[0] = swizzled(row, piece), places[1] = swizzled(row + AT_ONCE, piece);
        columns_left = a.k - 8 * piece;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sources[i] =
                __ldcg(a.listed_rows + tile.first_token + min(row + AT_ONCE * i, rows - 1));
    }

    TMM_DEVICE void fetch(char *tile, int line) const {
        // Pinned, or the compiler works out every address ahead of the loop, and spills them.
        const char *start = first + line * TMM_ROW_BYTES;
        const uint32_t targets[] = {kept_in_register(shared_address(tile) + places[0]),
                                    kept_in_register(shared_address(tile) + places[1])};
        pin(start);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (i % COPIES_A_RUN == 0 && AT_ONCE * i >= rows) break;
            copy_or_clear_16(true, targets[i % 2] + i / 2 * 2 * AT_ONCE * TMM_ROW_BYTES,
                             start + uint64_t{sources[i]} * row_bytes,
                             line * TMM_LINE >= columns_left);
        }
    }
};

template <typename Ring>
TMM_DEVICE void copy_listed_x(const Arguments &a, const Tile &tile, Ring ring) {
    wait_for_previous_kernel();
    const ListedRows<Ring> x(a, tile);
    copy_chunks<Arrival::LANDED>(a, tile, ring, [&](int chunk) {
#pragma unroll 1
        for (int line = 0; line < Ring::LINES; line++)
            x.fetch(ring.x() + line * Ring::LINE_BYTES, chunk * Ring::LINES + line);
    });
}

// wgmma may read the copies only after a fence. In the warp that copies, that would wait for all
// later stages too, and in the consumers it would put a branch into every dense layer's loop. So
// the producer of the weights sees each stage land, fences, and arrives in x's place.
template <typename Ring>
struct ListedXRelay {
    Ring ring;
    const int chunks;
    int passed = 0;

    TMM_DEVICE ListedXRelay(Ring start, const Tile &tile) : ring(start), chunks(tile.chunks) {
        ring.stage = 0;
    }

    TMM_DEVICE void pass_on(int count) {
#pragma unroll 1
        for (const int end = min(passed + count, chunks); passed < end; passed++, ring.advance()) {
            wait_for_phase(ring.landed(ring.stage), ring.parity);
            show_stores_to_wgmma();
            arrive(ring.full(ring.stage));
        }
    }
};

} // namespace tmm
