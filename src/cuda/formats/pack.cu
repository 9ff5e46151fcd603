// Packing: a block takes one panel. Its 16 warps first study a row each (the lossless table, or the
// fp8 factor), then share out the chunks and encode them as fragments.cuh reads them.
#include "cuda/formats/pack.h"

#include <cuda_fp8.h>

#include "cuda/common/arguments.cuh"
#include "cuda/formats/fragments.cuh"
#include "cuda/runtime/runtime.h"

namespace tmm {
namespace {

constexpr int PANEL_ROWS = 2 * TMM_HALF_PANEL;
constexpr int HIGH_BYTES = 128; // Without the sign.
constexpr float FP8_MAX = 448.0F;
constexpr uint32_t FP8_NAN = 0x7F;

using Counter = unsigned long long;

struct Packing {
    tmm_operand weight, scale;
    tmm_cuda_layout layout;
    int n, k;
    char *packed; // NULL: only count the spill lines.
    Counter *spill_lines;

    // Row `index` of the block's panel, or -1 past the end.
    TMM_DEVICE int row(int index) const {
        const int half_row = blockIdx.x * TMM_HALF_PANEL + index % TMM_HALF_PANEL;
        const int whole = half_row + index / TMM_HALF_PANEL * layout.half;
        return half_row < layout.half && whole < n ? whole : -1;
    }

    TMM_DEVICE uint32_t bits(int row, int column) const {
        return weight.dtype == TMM_F8_E4M3FN ? *element_at<uint8_t>(weight, 0, row, column)
                                             : *element_at<uint16_t>(weight, 0, row, column);
    }

    template <typename Info>
    TMM_DEVICE void store_row_info(int index, Info info) const {
        const int64_t half_row = blockIdx.x * TMM_HALF_PANEL + index % TMM_HALF_PANEL;
        reinterpret_cast<Info *>(packed + layout.row_info)[2 * half_row + index / TMM_HALF_PANEL] =
            info;
    }

    TMM_DEVICE float *scales() const { return reinterpret_cast<float *>(packed + layout.scales); }

    TMM_DEVICE char *unit(int chunk) const {
        return packed + layout.units +
               (int64_t{chunk} * layout.panels + blockIdx.x) * TMM_UNIT_BYTES(layout.encoding);
    }

    // Calls visit(quad, place, row index in the panel, bits) for the lane's values that exist.
    template <typename Visit>
    TMM_DEVICE void for_values(int chunk, int lane, Visit visit) const {
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const int index = lane / 4 + quad % 2 * TMM_HALF_PANEL, whole = row(index);
#pragma unroll
            for (int place = 0; place < 4; place++) {
                const int column = chunk * TMM_CHUNK + column_of(lane, quad, place);
                if (whole >= 0 && column < k) visit(quad, place, index, bits(whole, column));
            }
        }
    }
};

template <int COUNT>
TMM_DEVICE void write_words(char *unit, const uint32_t (&words)[COUNT], int lane) {
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++) {
        reinterpret_cast<uint4 *>(unit)[i * 32 + lane] = {words[4 * i], words[4 * i + 1],
                                                          words[4 * i + 2], words[4 * i + 3]};
    }
}

__global__ void __launch_bounds__(PANEL_ROWS * 32) pack_tiled(const Packing p) {
    const int lane = threadIdx.x % 32;
    for (int chunk = threadIdx.x / 32; chunk < p.layout.chunks; chunk += PANEL_ROWS) {
        Fragments fragments = {};
        p.for_values(chunk, lane, [&](int quad, int place, int, uint32_t bits) {
            fragments[fragment_of(quad, place / 2)] |= bits << (place % 2 * 16);
        });
        write_words(p.unit(chunk), fragments, lane);
    }
}

// The high byte below `end` with the largest score, for a whole warp.
template <typename Score>
TMM_DEVICE uint32_t best_high_byte(uint32_t end, int lane, Score score) {
    uint32_t best = 0, best_score = 0;
    for (uint32_t high = lane; high < end; high += 32) {
        const uint32_t points = score(high);
        if (points > best_score) best = high, best_score = points;
    }
    const uint32_t top = __reduce_max_sync(~0U, best_score);
    return __reduce_min_sync(~0U, best_score == top ? best : end);
}

// Chooses the table that covers the most values, so that neither an outlier nor many zeros drag the
// window away.
TMM_DEVICE uint32_t choose_table(const Packing &p, int row, uint32_t *counts, int lane) {
    for (int i = lane; i < HIGH_BYTES; i += 32) counts[i] = 0;
    __syncwarp();
    for (int column = lane; row >= 0 && column < p.k; column += 32) {
        atomicAdd(&counts[p.bits(row, column) >> 8 & 0x7F], 1);
    }
    __syncwarp();
    const uint32_t first = best_high_byte(HIGH_BYTES - TABLE_WINDOW + 1, lane, [&](uint32_t start) {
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
    const uint32_t free = best_high_byte(HIGH_BYTES, lane, [&](uint32_t high) {
        return high - first < TABLE_WINDOW ? 0 : counts[high];
    });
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
TMM_DEVICE void place_patches(const Packing &p, int chunk, const uint16_t *patches, int count,
                              int lane) {
    const int total = __reduce_add_sync(~0U, count);
    const uint32_t lines = (__reduce_max_sync(~0U, count) + 1) / 2;
    Counter first_line = 0;
    if (total > TRAILER_PATCHES && lane == 0) first_line = atomicAdd(p.spill_lines, Counter{lines});
    if (!p.packed) return;
    char *trailer = p.unit(chunk) + TMM_LOSSLESS_BODY_BYTES;
    if (total > TRAILER_PATCHES) {
        if (lane == 0) *reinterpret_cast<SpillTrailer *>(trailer) = {SPILLED, lines, first_line};
        uint16_t *spill = reinterpret_cast<uint16_t *>(
            p.packed + p.layout.spill + __shfl_sync(~0U, first_line, 0) * TMM_SPILL_LINE_BYTES);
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

__global__ void __launch_bounds__(PANEL_ROWS * 32) pack_lossless(const Packing p) {
    __shared__ uint32_t counts[PANEL_ROWS][HIGH_BYTES], tables[PANEL_ROWS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const uint32_t table = choose_table(p, p.row(warp), counts[warp], lane);
    if (lane == 0) tables[warp] = table;
    if (lane == 0 && p.packed) p.store_row_info(warp, static_cast<uint16_t>(table));
    __syncthreads();

    for (int chunk = warp; chunk < p.layout.chunks; chunk += PANEL_ROWS) {
        // Padding keeps index 0, a finite value, and meets only the zeros that pad x.
        uint32_t low[QUADS] = {}, codes[STEPS] = {};
        uint16_t patches[4 * QUADS];
        int count = 0;
        p.for_values(chunk, lane, [&](int quad, int place, int index, uint32_t bits) {
            uint32_t flip;
            const uint32_t code = index_in_table(tables[index], bits >> 8 & 0x7F, flip);
            low[quad] |= (bits & 0xFF) << (8 * place);
            codes[quad / 2] |= code << (quad % 2 * 16 + 4 * place);
            codes[quad / 2] |= bits >> 15 << (8 * place + (quad % 2 ? 3 : 7));
            if (flip) patches[count++] = make_patch(lane, quad, place, flip);
        });
        place_patches(p, chunk, patches, count, lane);
        if (!p.packed) continue;
        write_words(p.unit(chunk), low, lane);
        write_words(p.unit(chunk) + sizeof low * 32, codes, lane);
    }
}

TMM_DEVICE float widen_bits(uint32_t bits, tmm_dtype dtype) {
    return dtype == TMM_BF16 ? __uint_as_float(bits << 16) : __half2float(__ushort_as_half(bits));
}

__global__ void copy_scales(const Packing p) {
    const int64_t count = int64_t{p.layout.scale_rows} * p.layout.scale_columns;
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += gridDim.x * blockDim.x) {
        const int row = i / p.layout.scale_columns, column = i % p.layout.scale_columns;
        float scale;
        if (p.scale.dtype == TMM_F32) {
            scale = *element_at<float>(p.scale, 0, row, column);
        } else if (p.scale.dtype == TMM_F8_E8M0FNU) {
            const int exponent = *element_at<uint8_t>(p.scale, 0, row, column);
            scale = exponent == 0xFF ? NAN : ldexpf(1.0F, exponent - 127);
        } else {
            scale = widen_bits(*element_at<uint16_t>(p.scale, 0, row, column), p.scale.dtype);
        }
        p.scales()[i] = scale;
    }
}

// Returns the row's scale, and stores the factor that the epilogue applies. A NaN in a row makes
// all of its sums NaN, so the factor can stand in for it, and decoding needs no test.
TMM_DEVICE float study_fp8_row(const Packing &p, int index, int lane) {
    const int row = p.row(index);
    const bool quantizing = p.weight.dtype != TMM_F8_E4M3FN;
    bool has_nan = false;
    float largest = 0.0F;
    for (int column = lane; row >= 0 && column < p.k; column += 32) {
        const uint32_t bits = p.bits(row, column);
        const float size = quantizing ? fabsf(widen_bits(bits, p.weight.dtype)) : 0.0F;
        has_nan |= quantizing ? !isfinite(size) : (bits & 0x7F) == FP8_NAN;
        if (isfinite(size)) largest = fmaxf(largest, size);
    }
    has_nan = __any_sync(~0U, has_nan);
    float scale = 1.0F;
    if (quantizing) {
        scale = __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(largest))) / FP8_MAX;
        if (scale == 0.0F) scale = 1.0F;
        if (lane == 0 && row >= 0) p.scales()[row] = scale;
    } else if (row >= 0 && p.layout.encoding == TMM_ENCODING_FP8) {
        scale = p.scales()[min(row, p.layout.scale_rows - 1)];
    }
    if (lane == 0) p.store_row_info(index, has_nan ? NAN : scale);
    return scale;
}

__global__ void __launch_bounds__(PANEL_ROWS * 32) pack_fp8(const Packing p) {
    __shared__ float row_scales[PANEL_ROWS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const float scale = study_fp8_row(p, warp, lane);
    if (lane == 0) row_scales[warp] = scale;
    __syncthreads();

    for (int chunk = warp; chunk < p.layout.chunks; chunk += PANEL_ROWS) {
        uint32_t codes[QUADS] = {};
        p.for_values(chunk, lane, [&](int quad, int place, int index, uint32_t bits) {
            if (p.weight.dtype != TMM_F8_E4M3FN) {
                const float value = widen_bits(bits, p.weight.dtype);
                bits = isfinite(value) ? __nv_cvt_float_to_fp8(value / row_scales[index],
                                                               __NV_SATFINITE, __NV_E4M3)
                                       : FP8_NAN;
            }
            codes[quad] |= bits << (8 * place);
        });
        write_words(p.unit(chunk), codes, lane);
        if (p.layout.encoding == TMM_ENCODING_FP8_BLOCKS && lane < 4) {
            const int first_row = blockIdx.x * TMM_HALF_PANEL + lane / 2 * p.layout.half;
            const int64_t block_row =
                min(first_row / TMM_SCALE_BLOCK + lane % 2, p.layout.scale_rows - 1);
            reinterpret_cast<float *>(p.unit(chunk) + TMM_FP8_BODY_BYTES)[lane] =
                p.scales()[block_row * p.layout.scale_columns +
                           chunk * TMM_CHUNK / TMM_SCALE_BLOCK];
        }
    }
}

Packing describe(const tmm_weight &packed, const tmm_pack_source &source, void *counter) {
    return {source.weight,
            source.scale,
            tmm_cuda_packed_layout(&packed),
            static_cast<int>(packed.n),
            static_cast<int>(packed.k),
            nullptr,
            static_cast<Counter *>(counter)};
}

tmm_status check(cudaError_t result, tmm_error *err) {
    return tmm_cuda_check(result, "pack a weight", err);
}

// Packing waits for the GPU, which would ruin a capture.
tmm_status refuse_capture(cudaStream_t stream, tmm_error *err) {
    cudaStreamCaptureStatus capture;
    TMM_TRY(check(cudaStreamIsCapturing(stream, &capture), err));
    return capture == cudaStreamCaptureStatusNone ? TMM_OK
                                                  : TMM_FAIL(err, PACK_IN_GRAPH, "packing");
}

tmm_status run_on_panels(void (*kernel)(Packing), const Packing &p, cudaStream_t stream,
                         tmm_error *err) {
    TMM_TRY(check(cudaMemsetAsync(p.spill_lines, 0, sizeof(Counter), stream), err));
    if (p.layout.panels > 0) kernel<<<p.layout.panels, PANEL_ROWS * 32, 0, stream>>>(p);
    return check(cudaGetLastError(), err);
}

tmm_status count_spill_bytes(int64_t &bytes, const Packing &p, cudaStream_t stream,
                             tmm_error *err) {
    Counter lines = 0;
    TMM_TRY(run_on_panels(pack_lossless, p, stream, err));
    TMM_TRY(check(
        cudaMemcpyAsync(&lines, p.spill_lines, sizeof lines, cudaMemcpyDeviceToHost, stream), err));
    TMM_TRY(check(cudaStreamSynchronize(stream), err));
    bytes = static_cast<int64_t>(lines) * TMM_SPILL_LINE_BYTES;
    return TMM_OK;
}

} // namespace
} // namespace tmm

using namespace tmm;

tmm_status tmm_cuda_pack_plan(tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    const cudaStream_t stream = static_cast<cudaStream_t>(source->stream);
    TMM_TRY(refuse_capture(stream, err));
    if (packed->format == TMM_FORMAT_LOSSLESS) {
        const Packing p = describe(*packed, *source, source->workspace);
        int64_t spill_bytes = 0;
        TMM_TRY(count_spill_bytes(spill_bytes, p, stream, err));
        // Past 14.5 bits a weight, the time spent on spill lines outweighs the bytes saved.
        const int64_t units = int64_t{p.layout.panels} * p.layout.chunks;
        if (spill_bytes <= units * 304) {
            // Room for repack: 1/16 bit a weight, and a quarter more of what spills now.
            const int64_t spare = tmm_round_up(8 * units + spill_bytes / 4, TMM_SPILL_LINE_BYTES);
            packed->nbytes = p.layout.spill + spill_bytes + spare;
            return TMM_OK;
        }
        packed->format = TMM_FORMAT_TILED;
    }
    packed->nbytes = tmm_cuda_packed_layout(packed).spill;
    return TMM_OK;
}

tmm_status tmm_cuda_pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    const cudaStream_t stream = static_cast<cudaStream_t>(source->stream);
    TMM_TRY(refuse_capture(stream, err));
    if (source->replaces) TMM_TRY(check(cudaDeviceSynchronize(), err));
    Packing p = describe(*packed, *source, packed->data);
    if (packed->format == TMM_FORMAT_LOSSLESS) {
        int64_t spill_bytes = 0;
        TMM_TRY(count_spill_bytes(spill_bytes, p, stream, err));
        const int64_t needed = p.layout.spill + spill_bytes;
        if (needed > packed->nbytes) return TMM_FAIL(err, REPACK_NO_ROOM, needed, packed->nbytes);
    }
    p.packed = static_cast<char *>(packed->data);
    if (source->scale.dtype != TMM_DTYPE_NONE) copy_scales<<<64, 256, 0, stream>>>(p);
    TMM_TRY(run_on_panels(packed->format == TMM_FORMAT_TILED      ? pack_tiled
                          : packed->format == TMM_FORMAT_LOSSLESS ? pack_lossless
                                                                  : pack_fp8,
                          p, stream, err));
    return check(cudaStreamSynchronize(stream), err);
}
