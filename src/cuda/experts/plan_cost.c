/* A layer takes as long as the tightest of a few bounds, plus what cannot overlap at its ends. */
#include <math.h>

#include "cuda/experts/cost.h"

enum { SCHEDULERS = 4, LINE_BYTES = 128, RESERVED_SHARED_BYTES = 1024 };

/* tools/cost_model/experts.py, which fits the constants to an H100's timings, makes them variable.
 */
#ifndef TMM_UNLESS_FITTING
#define TMM_UNLESS_FITTING const
#endif

static TMM_UNLESS_FITTING struct {
#define TMM_COST(name, value) float name;
#include "cuda/experts/costs.inc"
#undef TMM_COST
} costs = {
#define TMM_COST(name, value) value,
#include "cuda/experts/costs.inc"
#undef TMM_COST
};

tmm_stream_load tmm_expected_load(const tmm_stream_request *r, int32_t group_tokens, bool crowded) {
    const float pairs = (float)(r->tokens * r->top_k);
    const double chance = (double)r->top_k / r->experts;
    if (crowded || chance >= 1 || r->tokens == 1) {
        const float groups = (float)(r->top_k * tmm_ceil_div(r->tokens, group_tokens));
        return (tmm_stream_load){(float)r->top_k, groups, 0.0F, pairs / groups};
    }
    /* An expert's tokens are binomial. In logarithms, since its first terms may underflow. */
    const double odds = log(chance / (1 - chance));
    double likelihood = r->tokens * log1p(-chance);
    const double used = r->experts * -expm1(likelihood);
    double groups = 0;
    for (int32_t count = 1; count <= r->tokens; count++) {
        likelihood += odds + log((double)(r->tokens - count + 1) / count);
        groups += r->experts * exp(likelihood) * (double)tmm_ceil_div(count, group_tokens);
        if (likelihood < -16 && count > r->tokens * chance) break;
    }
    const double variance =
        used * (1 - used / pairs) * (1 - used / r->experts) + (groups - used) / 2;
    return (tmm_stream_load){(float)used, (float)groups, (float)sqrt(fmax(variance, 0)),
                             pairs / (float)groups};
}

/* A warp's time for one chunk and for the two ends of an item, with a scheduler to itself. */
typedef struct warp_times {
    float step, item;
} warp_times;

static warp_times times_of(const tmm_stream_plan *plan, const tmm_stream_request *r, float tokens) {
    const tmm_encoding_traits traits = tmm_traits_of(r->encoding);
    const tmm_crews *crews = &plan->crews[0];
    const float lines = (float)traits.chunk / TMM_LINE;
    const float panels = (float)plan->warp_panels;
    const float most = fminf(tokens + sqrtf(tokens), (float)crews->tokens);
    const float more_groups = fmaxf(most / TMM_STREAM_TOKEN_GROUP - 1, 0);
    const float spans = traits.span ? (float)TMM_LINE / (float)traits.span : 0;
    const float multiplied = tokens > (float)crews->mma_tokens
                                 ? costs.line_by_wgmma + costs.span_by_wgmma * spans
                                 : costs.line_for_more_tokens * more_groups;
    const bool is_wide_lean = plan->warp_panels == 1 && crews->tokens > TMM_STREAM_TOKEN_GROUP;
    const float more_copies = fmaxf(most * lines / (float)(4 << crews->team_shift) - 1, 0);
    const float unit = lines * (costs.line + costs.decoding * (float)traits.work +
                                costs.span * spans + multiplied) +
                       (r->encoding == TMM_ENCODING_PLAIN ? costs.plain_rows : 0) +
                       (r->encoding == TMM_ENCODING_LOSSLESS ? costs.patches : 0);
    return (warp_times){
        costs.step + panels * unit + costs.copy_of_x * more_copies +
            (crews->team_shift ? costs.team : 0) + (is_wide_lean ? costs.wide_lean_step : 0),
        costs.item + (is_wide_lean ? costs.wide_lean_item : 0) +
            panels * (1 + more_groups) * (r->is_down ? costs.finish_down : costs.finish_up) +
            (crews->slices > 1
                 ? (1 + more_groups) * (costs.crew + costs.slice * (float)crews->slices)
                 : 0)};
}

/* The 8-norm. */
static float soft_max(const float *bounds, int32_t count) {
    double sum = 0;
    for (int32_t i = 0; i < count; i++) {
        const double square = (double)bounds[i] * bounds[i];
        sum += square * square * square * square;
    }
    return (float)sqrt(sqrt(sqrt(sum)));
}

static float blocks_that_fit(const tmm_stream_plan *plan, int32_t shared_bytes, int32_t registers) {
    const int32_t by_shared = shared_bytes / (plan->shared_bytes + RESERVED_SHARED_BYTES);
    const int32_t by_registers = registers / plan->block_registers;
    return fmaxf((float)(by_shared < by_registers ? by_shared : by_registers), 0);
}

static float cost_of_groups(const tmm_stream_plan *plan, const tmm_stream_request *r,
                            tmm_stream_load load, float groups, const tmm_device_info *info) {
    const tmm_crews *crews = &plan->crews[0];
    const float cores = (float)info->cores;
    const float blocks = (float)plan->blocks;
    const float items = groups * (float)crews->runs;
    const float rounds = ceilf(items / (blocks * (float)crews->count));
    const float busy = plan->adds_slots ? items / rounds : ceilf(items / rounds);
    /* Crews are dealt to blocks evenly, but blocks not always to multiprocessors. */
    const float fullest =
        ceilf(blocks / cores) * (plan->adds_slots ? busy / blocks : ceilf(busy / blocks));
    const float uneven = plan->adds_slots ? 1 : costs.uneven;
    const float core_crews = uneven * fullest + (1 - uneven) * ceilf(busy / cores);
    const float core_warps = core_crews * (float)(crews->slices << crews->team_shift);
    const float steps = (float)crews->steps;
    const warp_times alone = times_of(plan, r, load.tokens);

    const float run_bytes = (float)((plan->warp_panels << crews->team_shift) * r->unit_bytes);
    const float x_bytes = 2 * load.tokens * (float)tmm_traits_of(r->encoding).chunk;
    const float item_bytes = (float)r->chunks * (run_bytes + x_bytes);
    const float read = load.experts + costs.read_again * (load.groups - load.experts);
    const float memory = read * (float)r->panels * (float)r->chunks * (float)r->unit_bytes /
                         (costs.memory_rate * cores);
    /* No warp multiplies until the memory has taken its first ringful of requests. */
    const float ringful = fminf(steps * rounds, (float)(crews->stages - 1));
    const float ring_bytes = core_crews * (float)crews->slices * ringful * run_bytes;
    const float filling =
        ringful * costs.fill_step +
        ring_bytes / (r->is_down ? costs.fill_rate_of_down : costs.fill_rate_of_up);
    const float bounds[] = {
        memory,
        items * item_bytes / (costs.cache_rate * cores),
        core_crews * rounds * item_bytes / costs.core_rate,
        rounds * steps / (float)(crews->stages - 1) * costs.memory_latency,
        filling + rounds * (steps * alone.step + alone.item),
        filling + rounds * core_warps / SCHEDULERS *
                      (costs.shared_step * steps * alone.step + costs.shared_item * alone.item)};
    /* The last ringful is multiplied after the memory has fallen idle. */
    const float tail = ringful * alone.step + alone.item;
    return soft_max(bounds, sizeof bounds / sizeof bounds[0]) +
           tail * (r->is_down ? costs.tail_of_down : costs.tail_of_up) *
               (1 + costs.crowded_tail * core_warps) +
           memory *
               (costs.for_a_block * blocks / cores + (crews->slices > 1 ? costs.for_slices : 0) +
                (plan->warp_panels > 1 ? costs.for_two_panels : 0) +
                costs.for_a_team * (float)crews->team_shift +
                (r->unit_bytes % LINE_BYTES ? costs.shared_line / run_bytes : 0));
}

static float sorting_time(const tmm_stream_plan *plan, const tmm_stream_request *r) {
    return costs.sorting * (float)(r->tokens * r->top_k) / (float)plan->warps;
}

float tmm_stream_cost(const tmm_stream_plan *plan, const tmm_stream_request *r,
                      tmm_stream_load load, const tmm_device_info *info) {
    const float pairs = (float)(r->tokens * r->top_k);
    float cost = costs.block * (float)plan->blocks / (float)info->cores +
                 (plan->warp_panels > 1 ? costs.two_panels : 0) +
                 (r->is_down ? 0 : sorting_time(plan, r));
    /* One group more can mean a round more, so the mean number of groups is not enough. */
    for (int32_t i = -1; i <= 1; i++) {
        const float groups = fminf(fmaxf(roundf(load.groups + (float)i * load.spread), 1), pairs);
        cost += cost_of_groups(plan, r, load, groups, info) / 3;
    }
    if (!r->is_down) return cost;
    if (plan->adds_slots)
        return cost + costs.adding * pairs *
                          (float)(plan->warp_panels << plan->crews[0].team_shift) /
                          (float)plan->warps;
    const float sum_bytes = pairs * (float)r->panels * TMM_PANEL * sizeof(float);
    return cost + costs.combining + sum_bytes / (costs.combining_rate * (float)info->cores);
}

/* Blocks that start early crowd onto the multiprocessors that are free first, if they fit there:
 * in a decode step that took up to 40% longer. And a plan that takes all the registers overlaps
 * with neither of its neighbours. */
float tmm_stream_neighbours_cost(const tmm_stream_plan *plan, float cost,
                                 const tmm_device_info *info) {
    const float crowded_share = 0.15F, most_for_crowding = 4.0F, for_no_overlap = 1.5F;
    const float fitting =
        blocks_that_fit(plan, info->shared_bytes_per_core, TMM_STREAM_CORE_REGISTERS);
    const int64_t blocks = tmm_ceil_div(plan->blocks, info->cores);
    const float excess = fitting / (float)blocks - 1;
    const int64_t registers = blocks * plan->block_registers;
    return fminf(fmaxf(excess, 0), 1) * fminf(crowded_share * cost, most_for_crowding) +
           (registers == TMM_STREAM_CORE_REGISTERS ? for_no_overlap : 0);
}

float tmm_stream_handover_cost(const tmm_stream_plan *up, const tmm_stream_plan *down,
                               const tmm_stream_request *of_down, float cost_of_down,
                               const tmm_device_info *info) {
    const int32_t blocks = up->blocks / info->cores;
    const float beside = blocks_that_fit(
        down, info->shared_bytes_per_core - blocks * (up->shared_bytes + RESERVED_SHARED_BYTES),
        TMM_STREAM_CORE_REGISTERS - blocks * up->block_registers);
    const float share = (float)down->blocks / (float)info->cores;
    const float early = fminf(beside / share, 1);
    const float ring_bytes = (float)(down->warps * (down->crews[0].stages - 1) * down->warp_bytes);
    const float head_start = fminf(early * share * ring_bytes, costs.most_early_bytes);
    /* Blocks that start late crowd onto the multiprocessors that are free first. */
    const float fitting =
        blocks_that_fit(down, info->shared_bytes_per_core, TMM_STREAM_CORE_REGISTERS);
    const float crowding = fmaxf(fitting / ceilf(share) - 1, 0) * cost_of_down;
    return (1 - early) * (costs.late_block + sorting_time(down, of_down) +
                          fminf(costs.crowding * crowding, costs.most_crowding)) +
           (early == 0 ? costs.late_start : 0) - head_start / costs.early_rate;
}
