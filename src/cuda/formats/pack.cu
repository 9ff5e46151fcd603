// Finds a weight's codec, and does the waiting that packing needs in every format.
#include "cuda/formats/pack.h"

#include <cstdlib>

#include "cuda/formats/packing.cuh"

namespace tmm {

template <>
Codec codec_of<TMM_ENCODING_PLAIN>() {
    return {};
}

namespace {

Codec codec_for(const tmm_weight &packed) {
    constexpr Codec (*codecs[])() = {
#define TMM_ENCODING(name, ...) codec_of<TMM_ENCODING_##name>,
#include "cuda/plan/encodings.inc"
#undef TMM_ENCODING
    };
    return codecs[tmm_cuda_packed_layout(&packed, TMM_BF16).encoding]();
}

// Packing waits for the GPU, which would ruin a capture.
tmm_status refuse_capture(void *stream, tmm_error *err) {
    cudaStreamCaptureStatus capture;
    TMM_TRY(check_packing(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture), err));
    return capture == cudaStreamCaptureStatusNone ? TMM_OK
                                                  : TMM_FAIL(err, PACK_IN_GRAPH, "packing");
}

// The packer reads the column at each place. What stays is the inverse, which readers need.
tmm_status pack_permuted(const tmm_weight &packed, const tmm_pack_source &source, int32_t *places,
                         tmm_error *err) {
    const auto upload = [&](const int32_t *columns) {
        const Storage s = Storage::of(packed);
        return check_packing(
            cudaMemcpyAsync(s.data + s.layout.places, columns, 4 * packed.k, cudaMemcpyHostToDevice,
                            static_cast<cudaStream_t>(source.stream)),
            err);
    };
    for (int32_t place = 0; place < packed.k; place++) places[source.order[place]] = place;
    TMM_TRY(upload(source.order));
    TMM_TRY(codec_for(packed).pack(packed, source, err));
    return upload(places); // It has read pageable memory by the time that it returns.
}

tmm_status queue_packing(const tmm_weight &packed, const tmm_pack_source &source, tmm_error *err) {
    if (!(packed.flags & TMM_HAS_GROUP_INDEX) || packed.k == 0)
        return codec_for(packed).pack(packed, source, err);
    int32_t *places = static_cast<int32_t *>(malloc(4 * packed.k));
    if (!places) return TMM_FAIL(err, OUT_OF_MEMORY, 4 * packed.k, "the order of the columns");
    const tmm_status status = pack_permuted(packed, source, places, err);
    free(places);
    return status;
}

} // namespace
} // namespace tmm

using namespace tmm;

tmm_status tmm_cuda_pack_plan(tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    TMM_TRY(refuse_capture(source->stream, err));
    return codec_for(*packed).plan(*packed, *source, err);
}

tmm_status tmm_cuda_pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    TMM_TRY(refuse_capture(source->stream, err));
    if (source->replaces) TMM_TRY(check_packing(cudaDeviceSynchronize(), err));
    TMM_TRY(queue_packing(*packed, *source, err));
    if (source->more_follow) return TMM_OK;
    return check_packing(cudaStreamSynchronize(static_cast<cudaStream_t>(source->stream)), err);
}

tmm_status tmm_cuda_unpack(const tmm_weight *packed, const tmm_unpack_target *target,
                           tmm_error *err) {
    codec_for(*packed).unpack(Storage::of(*packed), *target);
    return tmm_cuda_check(cudaGetLastError(), "unpack a weight", err);
}

tmm_status tmm_cuda_unpack_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out,
                                void *stream, tmm_error *err) {
    codec_for(*packed).unpack_part(Storage::of(*packed), part, *out,
                                   static_cast<cudaStream_t>(stream));
    return tmm_cuda_check(cudaGetLastError(), "unpack the scales", err);
}

tmm_status tmm_cuda_read_bytes(void *host, const void *memory, int64_t bytes, void *stream,
                               tmm_error *err) {
    const cudaStream_t queue = static_cast<cudaStream_t>(stream);
    TMM_TRY(refuse_capture(stream, err));
    TMM_TRY(
        check_packing(cudaMemcpyAsync(host, memory, bytes, cudaMemcpyDeviceToHost, queue), err));
    return check_packing(cudaStreamSynchronize(queue), err);
}
