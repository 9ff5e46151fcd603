/* Chooses the plans of up and down together, by the estimated time of each pair of tactics. */
#include <math.h>
#include <string.h>

#include "cuda/experts/cost.h"

enum { MOST_SLICES = 8, REMEMBERED = 8 };

/* What the time for tokens that crowd onto few experts counts, beside that for the usual ones. */
static const float CROWDS_WEIGHT = 0.2F;

/* In microseconds. Too few multiprocessors cannot keep the memory busy, which the model underrates.
 */
static const float LONGEST_ON_FEW_CORES = 12.0F;

/* What a plan asks of a multiprocessor. Each has one best way to arrange its warps. */
typedef struct footprint {
    int32_t warp_panels, warps, blocks, room, adds_slots;
} footprint;

static const footprint footprints[] = {
    {1, 8, 1, 2, 0}, {1, 8, 2, 2, 0},  {1, 8, 2, 3, 0}, {1, 8, 3, 3, 0},  {1, 16, 1, 1, 0},
    {2, 8, 1, 2, 0}, {2, 8, 2, 2, 0},  {2, 8, 1, 1, 0}, {2, 16, 1, 1, 0}, {1, 8, 1, 2, 1},
    {1, 8, 1, 3, 1}, {1, 16, 1, 1, 1}, {2, 8, 1, 2, 1}};

enum { FOOTPRINTS = sizeof footprints / sizeof footprints[0] };

typedef struct candidate {
    float cost; /* Infinite if nothing fits. */
    float risk; /* For crowds and for other kernels. */
    tmm_stream_plan plan;
} candidate;

typedef struct search {
    const tmm_stream_request *request;
    const tmm_device_info *info;
    int32_t slices, most_slices, team_warps; /* 0 leaves them open. */
    bool crowded;
} search;

/* Room for nearly every expert's tokens, so that few weights are read twice. */
static int32_t most_group_tokens(const search *s) {
    const tmm_stream_request *r = s->request;
    if (r->tokens < TMM_STREAM_TOKEN_GROUP) return r->tokens;
    const tmm_stream_load whole = tmm_expected_load(r, r->tokens, s->crowded);
    const float likely = fminf(whole.tokens + 2.5F * sqrtf(whole.tokens), (float)r->tokens);
    const int64_t tokens = tmm_round_up((int64_t)likely, TMM_STREAM_TOKEN_GROUP);
    return tokens < TMM_STREAM_MOST_TOKENS ? (int32_t)tokens : TMM_STREAM_MOST_TOKENS;
}

/* From the deepest ring that fits down to one of three stages. */
static void try_rings(candidate *best, const search *s, tmm_stream_tactic tactic,
                      tmm_stream_load load) {
    tmm_stream_plan plan;
    do {
        if (!tmm_make_stream_plan(&plan, &tactic, s->request, s->info)) return;
        if (plan.blocks > tactic.room * s->info->cores) return;
        if (tactic.room * plan.block_registers > TMM_STREAM_CORE_REGISTERS) return;
        const float cost = tmm_stream_cost(&plan, s->request, load, s->info);
        if (cost > LONGEST_ON_FEW_CORES && 4 * plan.blocks < 3 * s->info->cores) return;
        if (cost < best->cost) *best = (candidate){.cost = cost, .plan = plan};
        tactic.stages = plan.crews[0].stages - 1;
    } while (tactic.stages >= 3);
}

static void try_arrangements(candidate *best, const search *s, footprint f, int32_t tokens) {
    const tmm_stream_load load = tmm_expected_load(s->request, tokens, s->crowded);
    const int32_t most_slices = s->most_slices ? s->most_slices : MOST_SLICES;
    for (int32_t team = 1; team <= f.warps; team *= 2) {
        for (int32_t slices = 1; slices <= most_slices && team * slices <= f.warps; slices *= 2) {
            const tmm_stream_tactic tactic = {
                f.warp_panels, team,     slices, f.warps / (team * slices),
                tokens,        f.blocks, f.room, TMM_STREAM_MOST_STAGES,
                f.adds_slots};
            if ((s->slices && slices != s->slices) || (s->team_warps && team != s->team_warps))
                continue;
            try_rings(best, s, tactic, load);
        }
    }
}

/* Groups shrink below 8 tokens only where shared memory is short. */
static candidate best_of(const search *s, footprint f) {
    candidate best = {.cost = INFINITY};
    if (f.adds_slots && !s->request->is_down) return best;
    int32_t tokens = most_group_tokens(s);
    for (; tokens > TMM_STREAM_TOKEN_GROUP;
         tokens = (int32_t)tmm_round_up(tokens / 2, TMM_STREAM_TOKEN_GROUP))
        try_arrangements(&best, s, f, tokens);
    do {
        try_arrangements(&best, s, f, tokens);
        tokens /= 2;
    } while (tokens && isinf(best.cost));
    return best;
}

/* Adds the arrangement for tokens that crowd onto few experts, in the same launch. */
static void plan_for_crowds(candidate *c, search s, footprint f) {
    const float usual = tmm_expected_load(s.request, s.request->tokens, false).experts;
    const float fewest = (float)s.request->top_k;
    if (usual < 2 * fewest) return;
    s.crowded = true;
    if (f.adds_slots) s.team_warps = 1 << c->plan.crews[0].team_shift; /* The runs must stay. */
    const candidate other = best_of(&s, f);
    c->risk = CROWDS_WEIGHT * other.cost;
    c->plan.few_experts = (int32_t)sqrtf(usual * fewest);
    c->plan.crews[1] = other.plan.crews[0];
    if (other.plan.shared_bytes > c->plan.shared_bytes)
        c->plan.shared_bytes = other.plan.shared_bytes;
}

static void choose_pair(tmm_stream_plan plans[2], const search searches[2]) {
    candidate found[2][FOOTPRINTS];
    for (int32_t i = 0; i < 2 * FOOTPRINTS; i++) {
        const search *s = &searches[i % 2];
        candidate *c = &found[i % 2][i / 2];
        *c = best_of(s, footprints[i / 2]);
        if (isinf(c->cost)) continue;
        plan_for_crowds(c, *s, footprints[i / 2]);
        c->risk += tmm_stream_neighbours_cost(&c->plan, c->cost, s->info);
    }
    float least = INFINITY;
    plans[0] = plans[1] =
        (tmm_stream_plan){0}; /* Better an empty launch's error than an old plan. */
    for (int32_t i = 0; i < FOOTPRINTS * FOOTPRINTS; i++) {
        const candidate *up = &found[0][i / FOOTPRINTS];
        const candidate *down = &found[1][i % FOOTPRINTS];
        float cost = up->cost + up->risk + down->cost + down->risk;
        if (isinf(cost)) continue;
        cost += tmm_stream_handover_cost(&up->plan, &down->plan, searches[1].request, down->cost,
                                         searches[1].info);
        if (cost < least) least = cost, plans[0] = up->plan, plans[1] = down->plan;
    }
}

/* Each slice has a ring of its own, and the table of pairs takes room from the rings. */
static int32_t slices_for_any_batch(tmm_stream_request request, const tmm_device_info *info) {
    request.tokens = TMM_STREAM_MOST_PAIRS / request.top_k;
    for (search s = {&request, info, .slices = MOST_SLICES}; s.slices > 1; s.slices /= 2) {
        for (int32_t i = 0; i < FOOTPRINTS; i++) {
            if (!footprints[i].adds_slots && !isinf(best_of(&s, footprints[i]).cost))
                return s.slices;
        }
    }
    return 1;
}

/* A batch-invariant plan has the slices that are best for one token. */
static void choose(tmm_stream_plan plans[2], const tmm_stream_request requests[2],
                   const tmm_device_info *info) {
    search searches[2] = {{.request = &requests[0], .info = info},
                          {.request = &requests[1], .info = info}};
    if (requests[0].batch_invariant) {
        tmm_stream_request alone[2] = {requests[0], requests[1]};
        search for_one[2];
        for (int32_t i = 0; i < 2; i++) {
            alone[i].tokens = 1;
            for_one[i] =
                (search){&alone[i], info, .most_slices = slices_for_any_batch(alone[i], info)};
        }
        choose_pair(plans, for_one);
        for (int32_t i = 0; i < 2; i++) searches[i].slices = plans[i].crews[0].slices;
    }
    choose_pair(plans, searches);
}

void tmm_choose_stream_plans(tmm_stream_plan plans[2], const tmm_stream_request requests[2],
                             const tmm_device_info *info) {
    typedef struct question {
        tmm_stream_request requests[2];
        int32_t cores, shared_bytes_per_block, shared_bytes_per_core;
    } question;
    static _Thread_local question questions[REMEMBERED];
    static _Thread_local tmm_stream_plan answers[REMEMBERED][2];
    static _Thread_local int32_t newest;
    const question asked = {{requests[0], requests[1]},
                            info->cores,
                            info->shared_bytes_per_block,
                            info->shared_bytes_per_core};
    int32_t known = 0;
    while (known < REMEMBERED && memcmp(&questions[known], &asked, sizeof asked) != 0) known++;
    if (known == REMEMBERED) {
        known = newest = (newest + 1) % REMEMBERED;
        questions[known] = asked;
        choose(answers[known], requests, info);
    }
    memcpy(plans, answers[known], sizeof answers[known]);
}
