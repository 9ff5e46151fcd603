// Reads trials (trial.h) as CSV, and writes them back with their chain and mixed times.
//
// It follows the benchmark's method with shorter graphs, to time hundreds of trials a second.
#include <cuda_bf16.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "cuda/common/launch.h"
#include "cuda/formats/pack.h"
#include "cuda/runtime/runtime.h"
#include "trial.h"

namespace {

constexpr size_t POOL_BYTES = size_t{10} << 30; // For weights of up to a quarter of this.
constexpr size_t COLD_BYTES = 160'000'000, FLUSH_BYTES = 128 << 20;
constexpr float REPLAY_MICROSECONDS = 5; // What a replay costs besides its calls.

tmm_error err;

void check(int status) {
    if (status == 0) return;
    fprintf(stderr, "failed with status %d: %s\n", status, err.message);
    exit(1);
}

__global__ void fill_normal(__nv_bfloat16 *values, size_t count, float deviation) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        uint64_t bits = (i + 1) * 0x9E3779B97F4A7C15;
        bits = (bits ^ bits >> 29) * 0xBF58476D1CE4E5B9;
        const float radius = ((bits >> 40) + 1) * 0x1p-24F,
                    angle = (bits >> 16 & 0xFFFFFF) * 0x1p-23F;
        values[i] = deviation * sqrtf(-2 * logf(radius)) * cospif(angle);
    }
}

__global__ void flush_cache(uint4 *values) {
    uint32_t all = 0;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < FLUSH_BYTES / 16;
         i += gridDim.x * blockDim.x) {
        all ^= values[i].x;
    }
    if (all == 1) values[0].y = 0; // Keeps the loads.
}

__global__ void add_one(int *values) { values[blockIdx.x * blockDim.x + threadIdx.x]++; }

char *random_memory(size_t bytes, float deviation) {
    __nv_bfloat16 *memory;
    check(cudaMalloc(&memory, bytes));
    fill_normal<<<1024, 256>>>(memory, bytes / 2, deviation);
    check(cudaDeviceSynchronize());
    return reinterpret_cast<char *>(memory);
}

struct Bench {
    char *source = random_memory(POOL_BYTES / 4, 0.02F), *pool = random_memory(POOL_BYTES, 0);
    char *x = random_memory(POOL_BYTES / 16, 1), *out = random_memory(POOL_BYTES / 4, 0);
    char *flushed = random_memory(FLUSH_BYTES, 1), *scratch = random_memory(1 << 16, 0);
    tmm_device_info info;
    cudaStream_t stream;
    cudaEvent_t events[3][2];
    trial loaded = {};
    int64_t bytes = 0, copies = 0;

    Bench() {
        check(tmm_cuda_describe(&info, 0, &err));
        check(cudaStreamCreate(&stream));
        for (auto &pair : events)
            check(cudaEventCreate(&pair[0])), check(cudaEventCreate(&pair[1]));
    }

    void load_copies(const trial &t, tmm_weight packed) {
        if (t.n == loaded.n && t.k == loaded.k && t.kind == loaded.kind) return;
        loaded = t, bytes = int64_t{2} * t.n * t.k;
        copies = std::clamp<int64_t>(COLD_BYTES / bytes, 4, 32);
        if (packed.format == TMM_FORMAT_PLAIN) {
            check(cudaMemcpyAsync(pool, source, bytes, cudaMemcpyDefault, stream));
        } else {
            tmm_pack_source values = {};
            values.weight = {source, TMM_BF16, 0, t.k, 1};
            values.workspace = scratch, values.stream = stream;
            check(tmm_cuda_pack_plan(&packed, &values, &err));
            packed.data = pool, bytes = packed.nbytes;
            check(tmm_cuda_pack(&packed, &values, &err));
        }
        bytes = tmm_round_up(bytes, 512);
        for (int64_t i = 1; i < copies; i++)
            check(cudaMemcpyAsync(pool + i * bytes, pool, bytes, cudaMemcpyDefault, stream));
    }

    float microseconds(const tmm_cuda_schedule &schedule, tmm_problem problem,
                       const tmm_device_info &device, bool mixed) {
        problem.x.data = x, problem.out.data = out;
        cudaGraph_t graph;
        cudaGraphExec_t replay;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
        for (int64_t i = 0; i < copies; i++) {
            problem.weight.data = problem.packed.data = pool + i * bytes;
            check(tmm_cuda_launch_schedule(&schedule, &problem, &device, stream, &err));
            if (mixed) add_one<<<4, 128, 0, stream>>>(reinterpret_cast<int *>(scratch));
        }
        check(cudaStreamEndCapture(stream, &graph));
        check(cudaGraphInstantiate(&replay, graph));
        check(cudaGraphUpload(replay, stream));
        // The first turn only puts the host ahead of the GPU.
        for (auto &pair : events) {
            flush_cache<<<4 * info.cores, 512, 0, stream>>>(reinterpret_cast<uint4 *>(flushed));
            if (pair == events[0]) continue;
            check(cudaEventRecord(pair[0], stream));
            check(cudaGraphLaunch(replay, stream));
            check(cudaEventRecord(pair[1], stream));
        }
        check(cudaStreamSynchronize(stream));
        float first, second;
        check(cudaEventElapsedTime(&first, events[1][0], events[1][1]));
        check(cudaEventElapsedTime(&second, events[2][0], events[2][1]));
        check(cudaGraphExecDestroy(replay)), check(cudaGraphDestroy(graph));
        const float benchmark_copies = std::clamp(2e8F / problem.n / problem.k, 4.0F, 200.0F);
        return (1000 * std::min(first, second) - REPLAY_MICROSECONDS) / copies +
               REPLAY_MICROSECONDS / benchmark_copies;
    }
};

} // namespace

int main() {
    setvbuf(stdout, nullptr, _IOLBF, 0); // A run that is cut short keeps its timings.
    Bench bench;
    char line[256];
    if (scanf("%255s", line) == 1) printf("%s,chain_us,mixed_us\n", line);
    while (scanf("%255s", line) == 1) {
        trial t;
        check(sscanf(line, "%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d", &t.n, &t.k, &t.kind, &t.m,
                     &t.static_weight, &t.path, &t.family, &t.panels, &t.most_tokens, &t.splits,
                     &t.slices, &t.sharers, &t.per_core) != 13);
        const tmm_problem problem = problem_of(&t);
        tmm_cuda_schedule schedule;
        const tmm_device_info device = device_of(&t, bench.info);
        if (!schedule_trial(&schedule, &t, &problem, &device)) continue;
        bench.load_copies(t, problem.packed);
        const float chain = bench.microseconds(schedule, problem, device, false);
        printf("%s,%.2f,%.2f\n", line, chain, bench.microseconds(schedule, problem, device, true));
    }
}
