/* Chooses a plan for the streaming kernel, by an estimate of each tactic's time in cycles. */
#include <math.h>
#include <string.h>

#include "cuda/experts/plan.h"

enum { WARPS = 8, SCHEDULERS = 4, REMEMBERED = 8 };

/* Bytes a cycle and multiprocessor, as an H100 has them. */
static const float MEMORY_RATE = 13.4F;
static const float CACHE_RATE = 22.0F;
static const float CORE_RATE = 32.0F;
static const float MEMORY_CYCLES = 1300.0F;
static const float LAUNCH_CYCLES = 3000.0F;

/* A routing to plan for. */
typedef struct load {
    float experts; /* In use. */
    float tokens;  /* Of each. */
} load;

static load uniform_load(const tmm_stream_request *r) {
    const float missed = fmaxf(1.0F - (float)r->top_k / (float)r->experts, 0.0F);
    const float used = (float)r->experts * (1.0F - powf(missed, (float)r->tokens));
    const float experts = fmaxf(roundf(used), 1.0F);
    return (load){experts, (float)(r->tokens * r->top_k) / experts};
}

static load crowded_load(const tmm_stream_request *r) {
    return (load){(float)r->top_k, (float)r->tokens};
}

/* Room for nearly every expert's tokens, so that few weights are read twice. */
static int32_t tile_tokens(const tmm_stream_request *r, load expected, int32_t warp_panels) {
    const float likely = expected.tokens + 2.5F * sqrtf(expected.tokens);
    int64_t tokens = tmm_round_up((int64_t)likely, TMM_STREAM_TOKEN_GROUP);
    if (tokens > r->tokens) tokens = r->tokens;
    const int32_t most = TMM_STREAM_MOST_TOKENS(warp_panels);
    return tokens < most ? (int32_t)tokens : most;
}

static float soft_max(const float *bounds, int32_t count) {
    float sum = 0.0F;
    for (int32_t i = 0; i < count; i++) sum += bounds[i] * bounds[i] * bounds[i] * bounds[i];
    return sqrtf(sqrtf(sum));
}

static float estimate(const tmm_stream_plan *plan, const tmm_stream_tactic *t,
                      const tmm_stream_request *r, load expected, const tmm_device_info *info) {
    const tmm_encoding_traits traits = tmm_traits_of(r->encoding);
    const tmm_crews *crews = &plan->crews[0];
    const float cores = (float)info->cores;
    const float passes = ceilf(expected.tokens / (float)t->tokens);
    const float tokens = expected.tokens / passes;
    const float groups = expected.experts * passes;
    const float items = groups * (float)crews->runs;
    const float rounds = ceilf(items / (float)(plan->blocks * t->crews));
    const float busy_crews = ceilf(items / rounds);
    const float core_crews = t->adds_slots
                                 ? ceilf((float)plan->blocks / cores) * ceilf(groups / rounds)
                                 : ceilf(busy_crews / cores);
    const float steps = (float)crews->steps;

    const float lines = (float)traits.chunk / TMM_LINE;
    const float token_groups = ceilf(tokens / TMM_STREAM_TOKEN_GROUP);
    const float unit_work = lines * ((float)traits.work + 8.0F * token_groups + 8.0F);
    const float step_work = 60.0F + (float)t->warp_panels * unit_work;
    const float item_work = 60.0F + token_groups * (t->slices > 1 ? 110.0F : 50.0F);
    const float work = rounds * (steps * step_work + item_work);
    const float scheduler_warps = core_crews * (float)(t->slices * t->team_warps) / SCHEDULERS;

    const float step_bytes = (float)(t->warp_panels * t->team_warps * r->unit_bytes);
    const float x_bytes = 2.0F * tokens * (float)traits.chunk;
    const float item_bytes = (float)r->chunks * (step_bytes + x_bytes);
    const float weight_bytes =
        expected.experts * (float)r->panels * (float)r->chunks * (float)r->unit_bytes;
    const float bounds[] = {weight_bytes / (MEMORY_RATE * cores),
                            items * item_bytes / (CACHE_RATE * cores),
                            core_crews * rounds * item_bytes / CORE_RATE,
                            rounds * steps / (float)(crews->stages - 1) * MEMORY_CYCLES,
                            2.2F * work + 150.0F * rounds * steps,
                            1.3F * work * scheduler_warps};
    float cycles = soft_max(bounds, sizeof bounds / sizeof bounds[0]);
    if (t->blocks == t->room) cycles += LAUNCH_CYCLES / 2; /* The other layer cannot overlap. */
    if (r->is_down && !t->adds_slots) cycles += LAUNCH_CYCLES;
    return cycles;
}

typedef struct search {
    const tmm_stream_request *request;
    const tmm_device_info *info;
    load expected;
    int32_t slices; /* 0 leaves them open. */
    float cycles;
    tmm_stream_tactic tactic;
    tmm_stream_plan plan;
} search;

/* Tries each way to arrange the warps of a tactic's block. */
static void try_arrangements(search *best, tmm_stream_tactic t) {
    for (t.team_warps = 1; t.team_warps <= WARPS; t.team_warps *= 2) {
        for (t.slices = 1; t.team_warps * t.slices <= WARPS; t.slices *= 2) {
            t.crews = WARPS / (t.team_warps * t.slices);
            tmm_stream_plan plan;
            if (best->slices && t.slices != best->slices) continue;
            t.tokens = tile_tokens(best->request, best->expected, t.warp_panels);
            while (t.tokens && !tmm_make_stream_plan(&plan, &t, best->request, best->info)) {
                t.tokens = t.room == 1 ? t.tokens / 2 : 0; /* A last resort, for small GPUs. */
            }
            if (!t.tokens) continue;
            if (t.adds_slots && plan.blocks > t.room * best->info->cores) continue;
            const float cycles = estimate(&plan, &t, best->request, best->expected, best->info);
            if (cycles < best->cycles) best->cycles = cycles, best->tactic = t, best->plan = plan;
        }
    }
}

static search find_best(const tmm_stream_request *r, const tmm_device_info *info, int32_t slices) {
    search best = {r, info, uniform_load(r), slices, .cycles = INFINITY};
    for (int32_t room = 2; room >= 1 && isinf(best.cycles); room--) {
        tmm_stream_tactic t = {.room = room, .lead = 3};
        for (t.warp_panels = 1; t.warp_panels <= 2; t.warp_panels++) {
            for (t.adds_slots = 0; t.adds_slots <= r->is_down; t.adds_slots++) {
                for (t.blocks = 1; t.blocks <= (t.adds_slots ? 1 : room); t.blocks++)
                    try_arrangements(&best, t);
            }
        }
    }
    return best;
}

/* Adds the arrangement for tokens that crowd onto few experts, in the same launch. */
static void plan_for_crowds(tmm_stream_plan *plan, const search *usual) {
    const tmm_stream_request *r = usual->request;
    search best = {r, usual->info, crowded_load(r), usual->slices, .cycles = INFINITY};
    if (plan->adds_slots || usual->expected.experts < 2 * best.expected.experts) return;
    try_arrangements(&best, usual->tactic);
    if (isinf(best.cycles)) return;
    plan->few_experts = (int32_t)sqrtf(usual->expected.experts * best.expected.experts);
    plan->crews[1] = best.plan.crews[0];
    if (best.plan.shared_bytes > plan->shared_bytes) plan->shared_bytes = best.plan.shared_bytes;
}

static tmm_stream_plan choose(const tmm_stream_request *request, const tmm_device_info *info) {
    int32_t slices = 0;
    if (request->batch_invariant) {
        tmm_stream_request one_token = *request;
        one_token.tokens = 1;
        slices = find_best(&one_token, info, 0).tactic.slices;
    }
    const search best = find_best(request, info, slices);
    tmm_stream_plan plan = best.plan;
    plan_for_crowds(&plan, &best);
    return plan;
}

tmm_stream_plan tmm_choose_stream_plan(const tmm_stream_request *request,
                                       const tmm_device_info *info) {
    typedef struct question {
        tmm_stream_request request;
        int32_t cores, shared_bytes_per_block, shared_bytes_per_core;
    } question;
    static _Thread_local question questions[REMEMBERED];
    static _Thread_local tmm_stream_plan answers[REMEMBERED];
    static _Thread_local int32_t oldest;
    const question asked = {*request, info->cores, info->shared_bytes_per_block,
                            info->shared_bytes_per_core};
    for (int32_t i = 0; i < REMEMBERED; i++) {
        if (memcmp(&questions[i], &asked, sizeof asked) == 0) return answers[i];
    }
    oldest = (oldest + 1) % REMEMBERED;
    questions[oldest] = asked;
    return answers[oldest] = choose(request, info);
}
