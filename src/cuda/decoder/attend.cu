// Attention of one new token, with its norms, rotation and cache write, in one launch.
//
// A short context costs latency, not bandwidth. So one block takes all of it for a key head, and
// loads its first keys and values while the multiplication that makes q is still running. A long
// context is split over enough blocks to fill the GPU, and the last of them to finish merges their
// results, which costs two more trips to memory. The length is known only on the device: the grid
// always has the most splits, and those that are not needed leave at once.
#include <algorithm>

#include "cuda/decoder/decoder.h"
#include "cuda/decoder/new_token.cuh"
#include "cuda/runtime/start.cuh"

namespace tmm {
namespace {

constexpr int WARPS = TILE_HEADS, THREADS = 32 * WARPS;
constexpr int PASS = WARPS * TILE_TOKENS; // Tokens that a block holds in registers.
constexpr int LONGEST_UNSPLIT = 2 * PASS; // More passes take longer than merging splits.
constexpr int MERGED_AT_ONCE = 16, MOST_SPLITS = 2 * MERGED_AT_ONCE;
constexpr int COUNTERS = 1024; // At the start of the workspace; zero between launches.

// A multiprocessor is filled, or blocks that start early would crowd onto those that were free
// first. Wide heads take over half of its registers, so there one block does that.
constexpr int blocks_per_core(int head_dim) { return head_dim <= 64 ? 2 : 1; }

// A team is up to TILE_HEADS query heads of one key head; a block is one split of a team's context.
struct Teams {
    int group; // Query heads for each key head.
    int size, per_key_head, splits;

    Teams(tmm_head_shape shape, const tmm_device_info &info) {
        group = shape.heads / shape.kv_heads;
        size = std::min(group, TILE_HEADS);
        per_key_head = (group + size - 1) / size;
        const int64_t count = int64_t{shape.batch} * shape.kv_heads * per_key_head;
        const int blocks = std::min(blocks_per_core(shape.head_dim) * info.cores, COUNTERS);
        splits = std::clamp<int64_t>(blocks / count, 1, MOST_SPLITS);
    }
};

// Whether this block is the last of `splits` to have stored its partials.
TMM_DEVICE bool is_last_to_finish(unsigned *counter, int splits) {
    __syncthreads();
    unsigned before = 0;
    if (threadIdx.x == 0) { // The last one makes it zero again.
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(counter), "r"(splits - 1)
                     : "memory");
    }
    return __syncthreads_or(before == splits - 1);
}

template <typename T, int D>
__global__ void __launch_bounds__(THREADS, blocks_per_core(D))
    attend_kernel(const __grid_constant__ tmm_attend_problem p, const Teams teams) {
    extern __shared__ uint4 shared_memory[];
    auto &fresh = *reinterpret_cast<NewHeads<T, D> *>(shared_memory);
    // [WARPS + 1, team size]; the last row is the new token's.
    Partial<D> *partials = reinterpret_cast<Partial<D> *>(&fresh + 1);
    let_next_kernel_start();
    if (!(p.flags & TMM_STATIC_CACHE)) wait_for_previous_kernel();

    const int warp = threadIdx.x / 32, row = blockIdx.y, split = blockIdx.z;
    const int key_head = teams.per_key_head == 1 ? blockIdx.x : blockIdx.x / teams.per_key_head;
    const int earlier_heads = (blockIdx.x - key_head * teams.per_key_head) * teams.size;
    const int first_head = key_head * teams.group + earlier_heads;
    const int heads = min(teams.size, teams.group - earlier_heads), head_dim = p.shape.head_dim;

    Rotation<T, D> rotation(p);
    tmm_ring cache = p.cache;
    if (p.cache_on_device) cache = *p.cache_on_device;
    const int capacity = static_cast<int>(cache.capacity);
    const tmm_context context = tmm_context_of(&p, row, capacity);
    const int tiles = (context.count + TILE_TOKENS - 1) / TILE_TOKENS;
    const bool is_split = context.count > LONGEST_UNSPLIT;
    const int splits = is_split ? min(teams.splits, (tiles + WARPS - 1) / WARPS) : 1;
    // The first split always stays and waits, so the grid cannot end before its predecessor.
    if (split >= splits) return;

    const int64_t ring = (int64_t{row} * p.shape.kv_heads + key_head) * capacity * head_dim;
    Past<T> past = {static_cast<T *>(cache.keys) + ring,
                    static_cast<T *>(cache.values) + ring,
                    context.first_slot,
                    context.count,
                    capacity,
                    head_dim};
    if (splits > 1) {
        const int each = (tiles + splits - 1) / splits * TILE_TOKENS;
        past.first_slot = past.slot(min(split * each, context.count));
        past.count = max(0, min(each, context.count - split * each));
    }

    TileSoftmax<T, D> softmax;
    int first = warp * TILE_TOKENS;
    if (first < past.count) softmax.load_keys(past, first), softmax.load_values(past, first);
    rotation.turn_to(p, context.position); // After the branches below, ptxas would delay it.
    if (!is_split) past.prefetch_tile(first + PASS); // Many blocks that do so slow each other.

    // The first split has the new token. Its work goes to the last warps, which have fewer tiles.
    const int head_of_new_token = split == 0 ? WARPS - 1 - warp : heads;
    Head<T, D> q(rotation, warp < heads, p.q, first_head + warp);
    Head<T, D> k(rotation, head_of_new_token == 0, p.k, key_head);
    Head<T, D> v(rotation, split == 0 && warp == WARPS - 2, p.v, key_head);
    q.load_gains(p.q_norm), k.load_gains(p.k_norm);
    const bool has_sink = p.sinks.dtype && head_of_new_token < heads;
    const float sink = load_parameter<T>(has_sink, p.sinks, first_head + head_of_new_token);
    T *slot = (k.is_given ? past.keys : past.values) + int64_t{context.new_slot} * head_dim;
    if (earlier_heads) slot = nullptr;
    pin(slot);
    wait_for_previous_kernel();

    // Heads that the team lacks multiply whatever is in shared memory, and are never stored.
    q.load(), k.load(), v.load();
    q.norm_and_rotate(p.q_norm), k.norm_and_rotate(p.k_norm);
    q.store(fresh.queries[warp], nullptr), k.store(fresh.key, slot), v.store(fresh.value, slot);
    __syncthreads();

    const float scale = p.scale * LOG2_E, cap = p.cap * LOG2_E;
    if (head_of_new_token < heads) {
        fresh.attend(partials[WARPS * teams.size + head_of_new_token], head_of_new_token,
                     has_sink ? sink * LOG2_E : -INFINITY, scale, cap);
    }
#pragma unroll 1
    for (; first < past.count; first += PASS) {
        const bool has_more = first + PASS < past.count;
        float scores[4];
        softmax.find_scores(scores, fresh.queries[0]);
        if (has_more) softmax.load_keys(past, first + PASS);
        softmax.add_values(scores, past.count - first, scale, cap);
        if (has_more) softmax.load_values(past, first + PASS);
    }
    store_partials(partials + warp * teams.size, heads, softmax);
    __syncthreads();

    const int team = row * gridDim.x + blockIdx.x;
    unsigned *counters = static_cast<unsigned *>(p.workspace);
    Partial<D> *stored = reinterpret_cast<Partial<D> *>(counters + COUNTERS) +
                         int64_t{team} * teams.splits * teams.size;
    T *out = row_of<T>(p.out, row) + first_head * head_dim;
    const int dimension = threadIdx.x % (D / 4) * 4;
    const int own_head = dimension < head_dim ? threadIdx.x / (D / 4) : heads;
    for (int head = own_head; head < heads; head += THREADS / (D / 4)) {
        Merged merged;
        merged.add<WARPS + 1, WARPS>(partials + head, WARPS + (split == 0), teams.size, dimension);
        if (splits == 1) {
            merged.finish(out + head * head_dim + dimension);
        } else {
            merged.store(stored[split * teams.size + head], dimension);
        }
    }
    if (splits == 1 || !is_last_to_finish(counters + team, splits)) return;
    for (int head = own_head; head < heads; head += THREADS / (D / 4)) {
        Merged merged;
        for (int done = 0; done < splits; done += MERGED_AT_ONCE) {
            merged.add<MERGED_AT_ONCE, 1>(stored + done * teams.size + head, splits - done,
                                          teams.size, dimension);
        }
        merged.finish(out + head * head_dim + dimension);
    }
}

template <typename T, int D>
tmm_status launch_attend(const tmm_attend_problem &p, const tmm_device_info &info, void *stream,
                         tmm_error *err) {
    const Teams teams(p.shape, info);
    tmm_cuda_launch launch = {};
    launch.grid[0] = p.shape.kv_heads * teams.per_key_head;
    launch.grid[1] = p.shape.batch;
    launch.grid[2] = teams.splits;
    launch.threads = THREADS;
    launch.shared_bytes = sizeof(NewHeads<T, D>) + (WARPS + 1) * teams.size * sizeof(Partial<D>);
    launch.dependent = !(p.flags & TMM_NO_PDL);
    launch.stream = stream;
    return start_kernel<attend_kernel<T, D>>(launch, info, err, p, teams);
}

template <typename T>
tmm_status launch_for_width(const tmm_attend_problem &p, const tmm_device_info &info, void *stream,
                            tmm_error *err) {
    if (p.shape.head_dim <= 64) return launch_attend<T, 64>(p, info, stream, err);
    if (p.shape.head_dim <= 128) return launch_attend<T, 128>(p, info, stream, err);
    return launch_attend<T, TMM_MAX_HEAD_DIM>(p, info, stream, err);
}

} // namespace
} // namespace tmm

int64_t tmm_cuda_attend_workspace(tmm_head_shape shape, const tmm_device_info *info) {
    using namespace tmm;
    const Teams teams(shape, *info);
    if (teams.splits == 1) return 0;
    const int64_t blocks =
        int64_t{shape.batch} * shape.kv_heads * teams.per_key_head * teams.splits;
    return COUNTERS * sizeof(unsigned) + blocks * teams.size * sizeof(Partial<TMM_MAX_HEAD_DIM>);
}

tmm_status tmm_cuda_launch_attend(const tmm_attend_problem *problem, const tmm_device_info *info,
                                  void *stream, tmm_error *err) {
    return problem->q.dtype == TMM_BF16
               ? tmm::launch_for_width<__nv_bfloat16>(*problem, *info, stream, err)
               : tmm::launch_for_width<__half>(*problem, *info, stream, err);
}
