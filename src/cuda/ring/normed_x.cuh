// With very few tokens, all of x fits beside the ring. The consumers then fetch it themselves and
// apply its RMS norm, which saves a kernel. Without a norm, the ring's x is a third of a
// microsecond quicker.
//
// It is a swizzled tile [token][64] for each line, with only the tokens that exist. Every block
// takes whole rows, for their sums of squares, but norms only its own chunks.
#pragma once

#include "cuda/ring/ring.cuh"

namespace tmm {

// A piece is 16 bytes of a row. Each thread comes back to the pieces that it has copied, so it
// waits for the others only to add up the squares.
template <typename T, tmm_encoding ENCODING>
struct NormedX {
    static constexpr int PIECES = 8 * Traits<ENCODING>::LINES; // In a chunk.

    const Arguments &a;
    const Tile &tile;
    char *shared;
    int threads;

    TMM_DEVICE void prefetch_gains() const {
        const int piece = first_own() + 8 * threadIdx.x;
        if (is_own(piece)) prefetch_line(gains() + 8 * piece);
    }

    TMM_DEVICE void request() const {
        const T *x = element_at<T>(a.x, tile.batch, 0, 0);
        for_pieces([&](int piece) {
            const bool past_k = piece >= a.k / 8;
            const T *source = x + (past_k ? 0 : 8 * piece);
#pragma unroll 1
            for (int token = 0; token < a.m; token++, source += a.x.row_stride)
                copy_or_clear_16(true, piece_at(token, piece), source, past_k);
            copy_or_clear_16(is_own(piece), gain_at(piece), gains() + 8 * piece, false);
        });
        commit_copies();
    }

    // For all consumers, after `request`.
    TMM_DEVICE void finish() const {
        wait_for_copies<0>();
#pragma unroll 1
        for (int token = 0; token < a.m; token++) sum_squares(token);
        sync_threads(CONSUMER_BARRIER, threads);
#pragma unroll 1
        for (int token = 0; token < a.m; token++) normalise(token);
        sync_threads(CONSUMER_BARRIER, threads);
    }

   private:
    TMM_DEVICE int first_own() const { return tile.first_chunk * PIECES; }
    TMM_DEVICE int end_of_own() const { return first_own() + tile.chunks * PIECES; }
    TMM_DEVICE bool is_own(int piece) const {
        return piece >= first_own() && piece < min(end_of_own(), a.k / 8);
    }
    TMM_DEVICE const T *gains() const { return static_cast<const T *>(a.norm.weight.data); }

    TMM_DEVICE uint32_t piece_at(int token, int piece) const {
        return shared_address(shared) + piece / 8 * a.block.x_line_bytes +
               swizzled(token, piece % 8);
    }

    TMM_DEVICE uint32_t gain_at(int piece) const {
        return shared_address(shared) + a.block.gains + 16 * (piece - first_own());
    }

    // One for each warp.
    TMM_DEVICE float *squares_of(int token) const {
        return reinterpret_cast<float *>(shared + a.block.squares) + 32 * token;
    }

    template <typename Visit>
    TMM_DEVICE void for_pieces(Visit visit) const {
        const int end = max(end_of_own(), a.k / 8);
#pragma unroll 1
        for (int piece = threadIdx.x; piece < end; piece += threads) visit(piece);
    }

    static TMM_DEVICE void widen(float (&values)[8], uint32_t address) {
        const uint4 piece = load_shared_16(address);
        T narrow[8];
        memcpy(narrow, &piece, sizeof piece);
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = static_cast<float>(narrow[i]);
    }

    TMM_DEVICE void sum_squares(int token) const {
        float sum = 0.0F;
        for_pieces([&](int piece) {
            float values[8];
            widen(values, piece_at(token, piece));
#pragma unroll
            for (const float value : values) sum = fmaf(value, value, sum);
        });
        sum = warp_sum(sum);
        if (lane_index() == 0) squares_of(token)[threadIdx.x / 32] = sum;
    }

    TMM_DEVICE void normalise(int token) const {
        const float part = lane_index() < threads / 32 ? squares_of(token)[lane_index()] : 0.0F;
        const float factor =
            rsqrtf(__fdividef(warp_sum(part), static_cast<float>(a.k)) + a.norm.eps);
        for_pieces([&](int piece) {
            if (!is_own(piece)) return;
            float v[8], g[8];
            widen(v, piece_at(token, piece)), widen(g, gain_at(piece));
#pragma unroll
            for (int i = 0; i < 8; i++) v[i] = v[i] * factor * (g[i] + a.norm.offset);
            const auto pair = [&](int i) { return __uint_as_float(round_pair<T>(v[i], v[i + 1])); };
            store_shared_16(piece_at(token, piece), {pair(0), pair(2), pair(4), pair(6)});
        });
    }
};

} // namespace tmm
