// What the packing and unpacking kernels of all formats share.
//
// A format's file has a namespace of its own name, and there a Packer<ENCODING> with the functions
// of `Codec` below. coded.cuh and wide.cuh supply them for formats of codes and of 16-bit values.
#pragma once

#include "cuda/formats/unit.cuh"
#include "cuda/runtime/runtime.h"
#include "format/small_floats.h"

namespace tmm {

constexpr int PACKING_THREADS = TMM_PANEL * 32; // A warp for each row of a panel.

template <typename Element>
TMM_DEVICE Element *element_of(const tmm_operand &operand, int64_t row, int64_t column) {
    return static_cast<Element *>(operand.data) + row * operand.row_stride +
           column * operand.column_stride;
}

// A row of the weight, by its place in the units.
struct RowPlace {
    int panel, index; // Indices 0 to 7 are in the first half.

    // Row information and entries keep a row beside its partner.
    TMM_DEVICE int slot() const { return index % TMM_HALF_PANEL * 2 + index / TMM_HALF_PANEL; }
};

// A packed matrix, as the kernels that write it and read it back see it.
struct Storage {
    char *data;
    tmm_cuda_layout layout;
    int n, k, group_size;
    tmm_dtype dtype;
    bool permuted;

    static Storage of(const tmm_weight &packed) {
        return {static_cast<char *>(packed.data),
                tmm_cuda_packed_layout(&packed, TMM_BF16),
                static_cast<int>(packed.n),
                static_cast<int>(packed.k),
                static_cast<int>(packed.group_size),
                packed.dtype,
                (packed.flags & TMM_HAS_GROUP_INDEX) != 0};
    }

    // -1 for padding.
    TMM_DEVICE int row_at(RowPlace place) const {
        const int first = place.panel * TMM_HALF_PANEL + place.index % TMM_HALF_PANEL;
        const int row = first + place.index / TMM_HALF_PANEL * layout.half;
        return first < layout.half && row < n ? row : -1;
    }

    TMM_DEVICE RowPlace place_of(int row) const {
        const int second = row >= layout.half, first = row - second * layout.half;
        return {first / TMM_HALF_PANEL, first % TMM_HALF_PANEL + second * TMM_HALF_PANEL};
    }

    TMM_DEVICE char *unit(int panel, int chunk) const {
        return data + layout.units + (int64_t{chunk} * layout.panels + panel) * layout.unit_bytes;
    }

    template <typename Info>
    TMM_DEVICE Info &row_info(RowPlace place) const {
        return reinterpret_cast<Info *>(
            data + layout.row_info)[int64_t{place.panel} * TMM_PANEL + place.slot()];
    }

    TMM_DEVICE float *scales() const { return reinterpret_cast<float *>(data + layout.scales); }
    TMM_DEVICE int32_t *places() const { return reinterpret_cast<int32_t *>(data + layout.places); }
};

// Calls visit(step, register, element, row index, k in the chunk) for each of a lane's values.
template <int CHUNK, typename Visit>
TMM_DEVICE void for_lane_values(Visit visit) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < CHUNK / 2; i++) {
        const int step = i / 8, r = i / 2 % 4, element = i % 2;
        visit(step, r, element, lane / 4 + r % 2 * TMM_HALF_PANEL,
              step * 16 + r / 2 * 8 + lane % 4 * 2 + element);
    }
}

template <int COUNT>
TMM_DEVICE void write_words(char *unit, const uint32_t (&words)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++) {
        reinterpret_cast<uint4 *>(unit)[i * 32 + lane_index()] = {
            words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
}

// The weight's row for row `index` of an unpacked result. It may lie outside the weight.
TMM_DEVICE int64_t chosen_row(const tmm_operand &rows, int index) {
    return rows.dtype == TMM_I32 ? *element_of<int32_t>(rows, 0, index)
                                 : *element_of<int64_t>(rows, 0, index);
}

inline bool takes_16_byte_stores(const tmm_operand &out) {
    return reinterpret_cast<uintptr_t>(out.data) % 16 == 0 && out.column_stride == 1 &&
           out.row_stride % 8 == 0;
}

// Unpacking has a block for each panel or chosen row, and for each `width` values of k.
inline dim3 unpacking_grid(const Storage &s, const tmm_unpack_target &target, int width) {
    const int64_t columns = tmm_ceil_div(s.k, width);
    return dim3(target.rows.dtype == TMM_DTYPE_NONE ? s.layout.panels : target.count,
                columns < 65535 ? columns : 65535);
}

inline tmm_status check_packing(cudaError_t result, tmm_error *err) {
    return tmm_cuda_check(result, "pack a weight", err);
}

// These only queue their work, unless they have to read something back. See tmm_backend.
struct Codec {
    tmm_status (*plan)(tmm_weight &packed, const tmm_pack_source &source, tmm_error *err);
    tmm_status (*pack)(const tmm_weight &packed, const tmm_pack_source &source, tmm_error *err);
    void (*unpack)(const Storage &storage, const tmm_unpack_target &target);
    void (*unpack_part)(const Storage &storage, tmm_part part, const tmm_operand &out,
                        cudaStream_t stream);
};

template <tmm_encoding ENCODING>
Codec codec_of();

inline tmm_status plan_fixed_size(tmm_weight &packed, const tmm_pack_source &, tmm_error *) {
    packed.nbytes = tmm_cuda_packed_layout(&packed, TMM_BF16).min_bytes;
    return TMM_OK;
}

} // namespace tmm
