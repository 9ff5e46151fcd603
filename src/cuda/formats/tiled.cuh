// The tiled format: a unit is the fragments as they are, one 16-byte piece a lane and step.
#pragma once

#include "cuda/formats/wide.cuh"

namespace tmm {

template <typename T>
struct Reader<T, TMM_ENCODING_TILED> : LineReader {
    TMM_DEVICE void open(const PackedWeight &, int /*panel*/, uint32_t /*row_info*/) {}

    TMM_DEVICE void load(Unit &unit, const char *address, int /*chunk*/) const {
        read_words(unit.fragments, address);
    }
};

namespace tiled {

template <tmm_encoding>
__global__ void __launch_bounds__(PACKING_THREADS)
    pack_tiled(const Storage s, const tmm_operand weight) {
    for (int chunk = threadIdx.x / 32; chunk < s.layout.chunks; chunk += TMM_PANEL) {
        Fragments fragments = {};
        for_wide_values(s, weight, chunk, [&](int step, int r, int element, int, uint32_t bits) {
            fragments[4 * step + r] |= bits << 16 * element;
        });
        write_words(s.unit(blockIdx.x, chunk), fragments);
    }
}

template <tmm_encoding ENCODING>
struct Packer : WidePacker<ENCODING> {
    static constexpr auto plan = plan_fixed_size;

    static tmm_status pack(const tmm_weight &packed, const tmm_pack_source &source,
                           tmm_error *err) {
        const Storage s = Storage::of(packed);
        if (s.layout.panels == 0) return TMM_OK;
        pack_tiled<ENCODING>
            <<<s.layout.panels, PACKING_THREADS, 0, static_cast<cudaStream_t>(source.stream)>>>(
                s, source.weight);
        return check_packing(cudaGetLastError(), err);
    }
};

} // namespace tiled
} // namespace tmm
