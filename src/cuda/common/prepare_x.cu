// What has to happen to x before a multiplication: its RMS norm, and the order of a weight's
// columns. A block takes a row. It lets the multiplication start at once, so the weight is on its
// way meanwhile.
#include "cuda/common/arguments.cuh"
#include "cuda/common/launch.h"
#include "cuda/runtime/start.cuh"

namespace tmm {
namespace {

constexpr int PIECE = 8, MOST_THREADS = 1024;

struct Preparation {
    tmm_operand x, out;
    tmm_norm norm;
    const int32_t *places;
    int m, k;
    int64_t rows;
};

// Eight values from `column` on, and zeros past the end.
template <typename Element>
TMM_DEVICE void load_piece(float (&values)[PIECE], const Element *row, int64_t stride, int column,
                           int k) {
    alignas(16) Element elements[PIECE] = {};
    if (stride == 1 && column + PIECE <= k && reinterpret_cast<uintptr_t>(row) % 16 == 0) {
#pragma unroll
        for (int i = 0; i < sizeof elements / 16; i++)
            reinterpret_cast<uint4 *>(elements)[i] =
                reinterpret_cast<const uint4 *>(row + column)[i];
    } else {
#pragma unroll
        for (int i = 0; i < PIECE; i++) {
            if (column + i < k) elements[i] = row[(column + i) * stride];
        }
    }
#pragma unroll
    for (int i = 0; i < PIECE; i++) values[i] = static_cast<float>(elements[i]);
}

template <typename T>
TMM_DEVICE void load_gains(float (&gains)[PIECE], const Preparation &p, int column) {
    const tmm_operand &w = p.norm.weight;
    if (w.dtype == TMM_F32) {
        load_piece(gains, static_cast<const float *>(w.data), w.column_stride, column, p.k);
    } else if (w.dtype != TMM_DTYPE_NONE) {
        load_piece(gains, static_cast<const T *>(w.data), w.column_stride, column, p.k);
    }
}

TMM_DEVICE float block_sum(float value) {
    __shared__ float parts[MOST_THREADS / 32];
    value = warp_sum(value);
    if (lane_index() == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(lane_index() < blockDim.x / 32 ? parts[lane_index()] : 0.0F);
}

template <typename T>
TMM_DEVICE void prepare_row(const Preparation &p, int batch, int row) {
    const T *x = element_at<T>(p.x, batch, row, 0);
    T *out = element_at<T>(p.out, batch, row, 0);
    const int first = PIECE * threadIdx.x, stride = PIECE * blockDim.x;
    const bool normed = p.norm.weight.dtype != TMM_DTYPE_NONE;
    float values[PIECE], gains[PIECE], factor = 1.0F; // The thread's first piece stays in these.
    load_piece(values, x, p.x.column_stride, first, p.k);
    load_gains<T>(gains, p, first);
    if (normed) {
        float squares = 0.0F;
#pragma unroll
        for (const float value : values) squares = fmaf(value, value, squares);
        for (int column = first + stride; column < p.k; column += stride) {
            float more[PIECE];
            load_piece(more, x, p.x.column_stride, column, p.k);
#pragma unroll
            for (const float value : more) squares = fmaf(value, value, squares);
        }
        factor = rsqrtf(block_sum(squares) / static_cast<float>(p.k) + p.norm.eps);
    }
    for (int column = first; column < p.k; column += stride) {
        if (column != first) {
            load_piece(values, x, p.x.column_stride, column, p.k);
            load_gains<T>(gains, p, column);
        }
        alignas(16) T rounded[PIECE];
#pragma unroll
        for (int i = 0; i < PIECE; i++)
            rounded[i] = static_cast<T>(normed ? values[i] * factor * (gains[i] + p.norm.offset)
                                               : values[i]);
        if (!p.places) {
            *reinterpret_cast<uint4 *>(out + column) = *reinterpret_cast<uint4 *>(rounded);
            continue;
        }
#pragma unroll
        for (int i = 0; i < PIECE; i++) {
            if (column + i < p.k) out[p.places[column + i]] = rounded[i];
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS) prepare_x(const __grid_constant__ Preparation p) {
    let_next_kernel_start();
    const tmm_operand &w = p.norm.weight;
    if (w.dtype != TMM_DTYPE_NONE && PIECE * threadIdx.x < p.k) {
        prefetch_line(static_cast<const char *>(w.data) +
                      PIECE * threadIdx.x * w.column_stride * (w.dtype == TMM_F32 ? 4 : 2));
    }
    wait_for_previous_kernel();
    for (int batch = blockIdx.y; int64_t{batch} * p.m < p.rows; batch += gridDim.y) {
        prepare_row<T>(p, batch, blockIdx.x);
        __syncthreads();
    }
}

} // namespace
} // namespace tmm

tmm_status tmm_cuda_prepare_x(const tmm_operand *prepared, const tmm_problem *problem,
                              const tmm_device_info *info, void *stream, tmm_error *err) {
    using namespace tmm;
    Preparation p = {problem->x,
                     *prepared,
                     problem->norm,
                     nullptr,
                     static_cast<int>(problem->m),
                     static_cast<int>(problem->k),
                     problem->batch * problem->m};
    if (problem->packed.flags & TMM_HAS_GROUP_INDEX) {
        p.places =
            reinterpret_cast<const int32_t *>(static_cast<const char *>(problem->packed.data) +
                                              tmm_cuda_weight_layout(problem).places);
    }
    const int64_t threads = tmm_round_up(tmm_ceil_div(p.k, PIECE), 32);
    tmm_cuda_launch launch = {};
    launch.grid[0] = p.m, launch.grid[1] = problem->batch < 65535 ? problem->batch : 65535;
    launch.grid[2] = 1;
    launch.threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    launch.dependent = !(problem->flags & TMM_NO_PDL), launch.stream = stream;
    return p.x.dtype == TMM_BF16 ? start_kernel<prepare_x<__nv_bfloat16>>(launch, *info, err, p)
                                 : start_kernel<prepare_x<__half>>(launch, *info, err, p);
}
