// The lossless format: every bf16 bit pattern, in about 12 bits.
//
// A lane has two 16-byte pieces with the low bytes of its eight quads, and one with 4 bits a value:
// the sign, and an index into the row's table of eight high bytes. A high byte that the table lacks
// is mended by a patch, before the multiplication, so that an infinite x meets the true value. The
// trailer holds up to eight patches, or names the spill lines that hold them all, two a lane in
// each.
#pragma once

#include "cuda/formats/wide.cuh"

namespace tmm {
namespace lossless {

constexpr int BODY_BYTES = Traits<TMM_ENCODING_LOSSLESS>::BODY_BYTES;
constexpr int SPILL_LINE_BYTES = 128;

// A row's table is seven consecutive high bytes and a free one (zero, in a pruned row), stored as
// first | free << 8.
constexpr int TABLE_WINDOW = 7;

TMM_DEVICE uint2 expand_table(uint32_t stored) {
    const uint32_t first = (stored & 0xFF) * 0x01010101U;
    return {first + 0x03020100U, permute_bytes(first + 0x07060504U, stored, 0x5210)};
}

// A patch is lane:5 quad:3 place:2 flip:6. It flips bits 1 to 6 of the high byte; the packer gets
// bit 0 right by its choice of index. No flip means no patch, or, in SPILLED, "see the spill
// lines".
constexpr int TRAILER_PATCHES = 8;
constexpr uint32_t SPILLED = 1 << 6;

struct SpillTrailer {
    uint32_t marker, lines;
    uint64_t first_line;
};

// `high` holds the quads from `first_quad` on, counted through all lanes.
TMM_DEVICE void apply_patch(uint32_t (&high)[QUADS], uint32_t patch, int first_quad) {
    const uint32_t flip = (patch & 63) << 1 << (patch >> 3 & 24);
    const uint32_t quads = __funnelshift_lc(0, 1, (patch >> 8) - first_quad); // None past 31.
#pragma unroll
    for (int q = 0; q < QUADS; q++) flip_if(quads & 1 << q, high[q], flip);
}

TMM_DEVICE void apply_patches(uint32_t (&high)[QUADS], const char *trailer, const uint32_t *spill,
                              int first_quad) {
    const SpillTrailer *where = reinterpret_cast<const SpillTrailer *>(trailer);
    if (where->marker == SPILLED) {
#pragma unroll 1
        for (uint32_t line = 0; line < where->lines; line++) {
            const uint32_t two = spill[(where->first_line + line) * 32 + first_quad / QUADS];
            apply_patch(high, two & 0xFFFF, first_quad);
            apply_patch(high, two >> 16, first_quad);
        }
        return;
    }
#pragma unroll 1
    for (int i = 0; i < TRAILER_PATCHES; i++) {
        const uint32_t patch = reinterpret_cast<const uint16_t *>(trailer)[i];
        if (patch == 0) break;
        apply_patch(high, patch, first_quad);
    }
}

} // namespace lossless

template <typename T>
struct Reader<T, TMM_ENCODING_LOSSLESS> : LineReader {
    uint2 tables[2];
    const uint32_t *spill;

    TMM_DEVICE void open(const PackedWeight &weight, int /*panel*/, uint32_t stored) {
        asm volatile("" : "+r"(stored)); // Or the compiler would wait for it where it was loaded.
        tables[0] = lossless::expand_table(stored),
        tables[1] = lossless::expand_table(stored >> 16);
        spill = reinterpret_cast<const uint32_t *>(weight.extra());
    }

    TMM_DEVICE void load(Unit &unit, const char *address, int /*chunk*/) const {
        const char *trailer = address + lossless::BODY_BYTES;
        const uint32_t patches = *reinterpret_cast<const uint32_t *>(trailer); // The first two.
        // The votes tell ptxas that the warp stays together.
        const bool patched = __any_sync(~0U, patches != 0);
        const bool several = __any_sync(~0U, patches > 0xFFFF || patches == lossless::SPILLED);
        uint32_t codes[STEPS], low[QUADS], high[QUADS];
        read_words(codes, address, QUADS);
        read_words(low, address);
#pragma unroll
        for (int s = 0; s < STEPS; s++) {
            const uint32_t index = codes[s] & 0x77777777U;
            high[2 * s] = permute_bytes(tables[0].x, tables[0].y, index) | (codes[s] & 0x80808080U);
            high[2 * s + 1] = permute_bytes(tables[1].x, tables[1].y, index >> 16) |
                              (codes[s] << 4 & 0x80808080U);
        }
        if (__builtin_expect(patched, false)) {
            if (__builtin_expect(several, false)) {
                lossless::apply_patches(high, trailer, spill, lane_index() * QUADS);
            } else {
                lossless::apply_patch(high, patches, lane_index() * QUADS);
            }
        }
#pragma unroll
        for (int q = 0; q < QUADS; q++) {
            unit.fragments[fragment_of(q, 0)] = permute_bytes(low[q], high[q], 0x5140);
            unit.fragments[fragment_of(q, 1)] = permute_bytes(low[q], high[q], 0x7362);
        }
    }
};

// Packing: a block takes one panel. Its warps first choose the table of a row each, and then share
// out the chunks.
namespace lossless {

constexpr int HIGH_BYTES = 128; // Without the sign.

using Counter = unsigned long long;

struct Packing {
    Storage storage; // Without data, only the spill lines are counted.
    tmm_operand weight;
    Counter *spill_lines;
};

// The high byte below `end` with the largest score, for a whole warp.
template <typename Score>
TMM_DEVICE uint32_t best_high_byte(uint32_t end, Score score) {
    uint32_t best = 0, best_score = 0;
    for (uint32_t high = lane_index(); high < end; high += 32) {
        const uint32_t points = score(high);
        if (points > best_score) best = high, best_score = points;
    }
    const uint32_t top = __reduce_max_sync(~0U, best_score);
    return __reduce_min_sync(~0U, best_score == top ? best : end);
}

// Chooses the table that covers the most values, so that neither an outlier nor many zeros drag the
// window away.
TMM_DEVICE uint32_t choose_table(const Packing &p, int row, uint32_t *counts) {
    for (int i = lane_index(); i < HIGH_BYTES; i += 32) counts[i] = 0;
    __syncwarp();
    for (int column = lane_index(); row >= 0 && column < p.storage.k; column += 32) {
        atomicAdd(&counts[*element_of<uint16_t>(p.weight, row, column) >> 8 & 0x7F], 1);
    }
    __syncwarp();
    const uint32_t first = best_high_byte(HIGH_BYTES - TABLE_WINDOW + 1, [&](uint32_t start) {
        uint32_t covered = 0, best_other = 0;
        for (uint32_t high = 0; high < HIGH_BYTES; high++) {
            if (high - start < TABLE_WINDOW) {
                covered += counts[high];
            } else {
                best_other = max(best_other, counts[high]);
            }
        }
        return covered + best_other;
    });
    const uint32_t free = best_high_byte(
        HIGH_BYTES, [&](uint32_t high) { return high - first < TABLE_WINDOW ? 0 : counts[high]; });
    return first | free << 8;
}

// Returns the index for a high byte, and sets the bits that a patch has to flip afterwards.
TMM_DEVICE uint32_t index_in_table(uint32_t table, uint32_t high, uint32_t &flip) {
    const uint32_t first = table & 0xFF;
    flip = 0;
    if (high - first < TABLE_WINDOW) return high - first;
    if (high == table >> 8) return TABLE_WINDOW;
    const uint32_t same_parity = (high ^ first) & 1;
    flip = (first + same_parity) ^ high;
    return same_parity;
}

// Puts a unit's patches into its trailer or, if they are too many, into spill lines.
TMM_DEVICE void place_patches(const Packing &p, int chunk, const uint16_t *patches, int count) {
    const Storage &s = p.storage;
    const int lane = lane_index(), total = __reduce_add_sync(~0U, count);
    const uint32_t lines = (__reduce_max_sync(~0U, count) + 1) / 2;
    Counter first_line = 0;
    if (total > TRAILER_PATCHES && lane == 0) first_line = atomicAdd(p.spill_lines, Counter{lines});
    if (!s.data) return;
    char *trailer = s.unit(blockIdx.x, chunk) + BODY_BYTES;
    if (total > TRAILER_PATCHES) {
        if (lane == 0) *reinterpret_cast<SpillTrailer *>(trailer) = {SPILLED, lines, first_line};
        uint16_t *spill = reinterpret_cast<uint16_t *>(
            s.data + s.layout.extra + __shfl_sync(~0U, first_line, 0) * SPILL_LINE_BYTES);
        for (int i = 0; i < 2 * lines; i++)
            spill[i / 2 * 64 + 2 * lane + i % 2] = i < count ? patches[i] : 0;
        return;
    }
    int before = 0;
    for (int other = 0; total && other < 32; other++) {
        const int theirs = __shfl_sync(~0U, count, other);
        if (other < lane) before += theirs;
    }
    uint16_t *slots = reinterpret_cast<uint16_t *>(trailer);
    for (int i = 0; i < count; i++) slots[before + i] = patches[i];
    if (lane >= total && lane < TRAILER_PATCHES) slots[lane] = 0;
}

template <tmm_encoding>
__global__ void __launch_bounds__(PACKING_THREADS) pack_lossless(const Packing p) {
    __shared__ uint32_t counts[TMM_PANEL][HIGH_BYTES], tables[TMM_PANEL];
    const Storage &s = p.storage;
    const int lane = lane_index(), warp = threadIdx.x / 32;
    const RowPlace own = {static_cast<int>(blockIdx.x), warp};
    const uint32_t table = choose_table(p, s.row_at(own), counts[warp]);
    if (lane == 0) tables[warp] = table;
    if (lane == 0 && s.data) s.row_info<uint16_t>(own) = table;
    __syncthreads();

    for (int chunk = warp; chunk < s.layout.chunks; chunk += TMM_PANEL) {
        // Padding keeps index 0, a finite value, and meets only the zeros that pad x.
        uint32_t low[QUADS] = {}, codes[STEPS] = {};
        uint16_t patches[4 * QUADS];
        int count = 0;
        for_wide_values(
            s, p.weight, chunk, [&](int step, int r, int element, int index, uint32_t bits) {
                const int half = r % 2, quad = 2 * step + half, place = r / 2 * 2 + element;
                uint32_t flip;
                const uint32_t code = index_in_table(tables[index], bits >> 8 & 0x7F, flip);
                low[quad] |= (bits & 0xFF) << (8 * place);
                codes[step] |= code << (half * 16 + 4 * place);
                codes[step] |= bits >> 15 << (8 * place + (half ? 3 : 7));
                if (flip) patches[count++] = lane << 11 | quad << 8 | place << 6 | flip >> 1;
            });
        place_patches(p, chunk, patches, count);
        if (!s.data) continue;
        write_words(s.unit(blockIdx.x, chunk), low);
        write_words(s.unit(blockIdx.x, chunk) + sizeof low * 32, codes);
    }
}

template <tmm_encoding ENCODING>
struct Packer : WidePacker<ENCODING> {
    static tmm_status run(const Packing &p, cudaStream_t stream, tmm_error *err) {
        const int panels = p.storage.layout.panels;
        TMM_TRY(check_packing(cudaMemsetAsync(p.spill_lines, 0, sizeof(Counter), stream), err));
        if (panels > 0) pack_lossless<ENCODING><<<panels, PACKING_THREADS, 0, stream>>>(p);
        return check_packing(cudaGetLastError(), err);
    }

    static tmm_status count_spill_bytes(int64_t &bytes, Packing p, cudaStream_t stream,
                                        tmm_error *err) {
        Counter lines = 0;
        p.storage.data = nullptr;
        TMM_TRY(run(p, stream, err));
        TMM_TRY(check_packing(
            cudaMemcpyAsync(&lines, p.spill_lines, sizeof lines, cudaMemcpyDeviceToHost, stream),
            err));
        TMM_TRY(check_packing(cudaStreamSynchronize(stream), err));
        bytes = static_cast<int64_t>(lines) * SPILL_LINE_BYTES;
        return TMM_OK;
    }

    static tmm_status plan(tmm_weight &packed, const tmm_pack_source &source, tmm_error *err) {
        const Packing p = {Storage::of(packed), source.weight,
                           static_cast<Counter *>(source.workspace)};
        int64_t spill_bytes = 0;
        TMM_TRY(count_spill_bytes(spill_bytes, p, static_cast<cudaStream_t>(source.stream), err));
        // Past 14.5 bits a weight, the time spent on spill lines outweighs the bytes saved.
        const int64_t units = int64_t{p.storage.layout.panels} * p.storage.layout.chunks;
        if (spill_bytes > units * 304) {
            packed.format = TMM_FORMAT_TILED;
            return plan_fixed_size(packed, source, err);
        }
        // Room for repack: 1/16 bit a weight, and a quarter more of what spills now.
        const int64_t spare = tmm_round_up(8 * units + spill_bytes / 4, SPILL_LINE_BYTES);
        packed.nbytes = p.storage.layout.extra + spill_bytes + spare;
        return TMM_OK;
    }

    static tmm_status pack(const tmm_weight &packed, const tmm_pack_source &source,
                           tmm_error *err) {
        const cudaStream_t stream = static_cast<cudaStream_t>(source.stream);
        const Packing p = {Storage::of(packed), source.weight, static_cast<Counter *>(packed.data)};
        int64_t spill_bytes = 0;
        TMM_TRY(count_spill_bytes(spill_bytes, p, stream, err));
        const int64_t needed = p.storage.layout.extra + spill_bytes;
        if (needed > packed.nbytes) return TMM_FAIL(err, REPACK_NO_ROOM, needed, packed.nbytes);
        return source.only_checks ? TMM_OK : run(p, stream, err);
    }
};

} // namespace lossless

} // namespace tmm
