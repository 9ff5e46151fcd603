/* From a tactic to a plan: the block's shared memory, and what can run at all. */
#include "cuda/experts/plan.h"

#include <stdlib.h>

enum {
    LINE_BYTES = 128,
    SWIZZLE_BYTES = 1024, /* wgmma takes a tile's swizzle from its address. */
    WARPGROUP = 4,
    RESERVED_SHARED_BYTES = 1024, /* The system's share of each block. */
    FRAGMENT_BYTES = 512,         /* A warp's sums for one panel and 8 tokens. */
    MEMBER_BYTES = 8,
    GROUP_BYTES = 4,
    MOST_FIELD = 64
};

static int32_t whole_lines(int64_t bytes) { return (int32_t)tmm_round_up(bytes, LINE_BYTES); }

/* A member and at most one group for each pair. Members are read 8 at a time, past the last one. */
static int32_t table_bytes(int32_t pairs) {
    const int32_t groups = GROUP_BYTES * pairs;
    const int32_t read_past = MEMBER_BYTES * (TMM_STREAM_TOKEN_GROUP - 1);
    return MEMBER_BYTES * pairs + (groups > read_past ? groups : read_past);
}

static bool is_sound(const tmm_stream_tactic *t, const tmm_stream_request *request) {
    const int32_t counts[] = {t->warp_panels, t->team_warps, t->slices, t->crews,
                              t->tokens,      t->blocks,     t->room,   t->stages};
    for (size_t i = 0; i < sizeof counts / sizeof counts[0]; i++) {
        if (counts[i] < 1 || counts[i] > MOST_FIELD) return false;
    }
    return t->warp_panels <= tmm_stream_most_panels(request->encoding) &&
           (t->warp_panels == 2 || !request->has_odd_strides) &&
           (t->team_warps & (t->team_warps - 1)) == 0 &&
           t->team_warps * t->slices * t->crews <= TMM_STREAM_MOST_WARPS &&
           t->slices <= request->chunks && t->tokens <= TMM_STREAM_MOST_TOKENS &&
           (!t->adds_slots || request->is_down);
}

/* The kernel can wait for 2, 3, 4 or 6 stages. */
static int32_t stages_within(int32_t most) {
    if (most >= TMM_STREAM_MOST_STAGES) return TMM_STREAM_MOST_STAGES;
    return most == 5 ? 4 : most;
}

bool tmm_make_stream_plan(tmm_stream_plan *plan, const tmm_stream_tactic *t,
                          const tmm_stream_request *request, const tmm_device_info *info) {
    if (!is_sound(t, request)) return false;
    const tmm_encoding_traits traits = tmm_traits_of(request->encoding);
    const int32_t pairs = request->tokens * request->top_k;
    const int32_t teams = t->slices * t->crews;
    const int32_t run_panels = t->warp_panels * t->team_warps;
    *plan = (tmm_stream_plan){
        .warp_panels = t->warp_panels,
        .warps = teams * t->team_warps,
        .block_registers =
            32 * teams * t->team_warps * tmm_stream_registers(request->encoding, t->warp_panels),
        .adds_slots = t->adds_slots,
        .warp_bytes = t->warp_panels * (request->unit_bytes + TMM_PANEL * traits.row_bytes),
        .slots = whole_lines(TMM_STREAM_HEADER_BYTES + table_bytes(pairs))};
    const int32_t slot_bytes =
        plan->adds_slots ? 4 * (pairs + request->tokens) * run_panels * TMM_PANEL : 0;
    plan->exchange = plan->slots + whole_lines(slot_bytes);

    int32_t most = info->shared_bytes_per_core / t->room - RESERVED_SHARED_BYTES;
    if (most > info->shared_bytes_per_block) most = info->shared_bytes_per_block;
    tmm_crews crews = {
        .team_shift = __builtin_ctz((unsigned)t->team_warps),
        .slices = t->slices,
        .count = t->crews,
        .tokens = t->tokens,
        .runs = (int32_t)tmm_ceil_div(request->panels, run_panels),
        .steps = (int32_t)tmm_ceil_div(request->chunks, t->slices),
        .rings = plan->exchange + (t->slices > 1) * plan->warps * t->warp_panels * FRAGMENT_BYTES,
        .stage_bytes =
            whole_lines(2 * t->tokens * traits.chunk + t->team_warps * plan->warp_bytes)};
    crews.mma_tokens = t->tokens;
    if (request->allows_wgmma && t->team_warps >= WARPGROUP &&
        t->tokens > TMM_STREAM_MOST_MMA_TOKENS && t->tokens % TMM_STREAM_TOKEN_GROUP == 0) {
        crews.mma_tokens = TMM_STREAM_MOST_MMA_TOKENS;
        crews.rings = (int32_t)tmm_round_up(crews.rings, SWIZZLE_BYTES);
        crews.stage_bytes = (int32_t)tmm_round_up(crews.stage_bytes, SWIZZLE_BYTES);
    }
    if (t->warp_panels == 1 && crews.mma_tokens > TMM_STREAM_MOST_MMA_TOKENS) return false;
    const int32_t stages_that_fit = (most - crews.rings) / (teams * crews.stage_bytes);
    crews.stages = stages_within(stages_that_fit < t->stages ? stages_that_fit : t->stages);
    plan->crews[0] = plan->crews[1] = crews;
    plan->blocks = t->adds_slots ? crews.runs : t->blocks * info->cores;

    /* The sort counts in the exchange and the rings, before they are used. */
    const int32_t sort_end = plan->exchange + 4 * (request->experts + 2 * pairs);
    const int32_t rings_end = crews.rings + teams * crews.stages * crews.stage_bytes;
    plan->shared_bytes = rings_end > sort_end ? rings_end : sort_end;
    return crews.stages >= 2 && plan->shared_bytes <= most;
}

int32_t tmm_read_stream_tactic(tmm_stream_tactic *t, const char *text) {
    static const char letters[] = "upkctbmsa";
    int32_t *const fields[] = {&t->warp_panels, &t->team_warps, &t->slices,
                               &t->crews,       &t->tokens,     &t->blocks,
                               &t->room,        &t->stages,     &t->adds_slots};
    const char *at = text;
    for (int32_t i = 0; letters[i]; i++) {
        if (i && *at++ != '_') return 0;
        if (*at++ != letters[i]) return 0;
        char *end = NULL;
        const long value = strtol(at, &end, 10);
        if (end == at || value < 0 || value > MOST_FIELD) return 0;
        *fields[i] = (int32_t)value;
        at = end;
    }
    return (int32_t)(at - text);
}
