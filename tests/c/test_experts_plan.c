/* The plans of the experts' streaming kernel, for GPUs that need not be there. */
#include <string.h>

#include "check.h"
#include "cuda/experts/plan.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* An H100, an A100 and an L4. */
static const tmm_device_info devices[] = {
    {.cores = 132, .shared_bytes_per_block = 232448, .shared_bytes_per_core = 233472},
    {.cores = 108, .shared_bytes_per_block = 166912, .shared_bytes_per_core = 167936},
    {.cores = 58, .shared_bytes_per_block = 101376, .shared_bytes_per_core = 102400}};

static const tmm_encoding encodings[] = {
#define TMM_ENCODING(name, ...) TMM_ENCODING_##name,
#include "cuda/plan/encodings.inc"
#undef TMM_ENCODING
};

static uint32_t state = 1;

static int32_t up_to(int32_t most) {
    state = state * 1664525U + 1013904223U;
    return 1 + (int32_t)(state >> 8) % most;
}

/* Small sizes as often as large ones. */
static int32_t size_up_to(int32_t bits) { return up_to(1 << (up_to(bits + 1) - 1)); }

static tmm_stream_request random_routing(void) {
    tmm_stream_request r = {.top_k = size_up_to(8)};
    r.experts = size_up_to(12);
    r.tokens = up_to(TMM_STREAM_MOST_PAIRS / r.top_k);
    r.batch_invariant = up_to(2) == 1;
    r.allows_wgmma = !r.batch_invariant && up_to(2) == 1;
    return r;
}

static void give_random_weight(tmm_stream_request *r) {
    r->encoding = encodings[up_to(COUNT(encodings)) - 1];
    r->panels = size_up_to(16);
    r->chunks = size_up_to(13);
    r->unit_bytes =
        tmm_traits_of(r->encoding).body_bytes + tmm_traits_of(r->encoding).trailer_bytes;
    r->has_odd_strides = r->encoding == TMM_ENCODING_PLAIN && up_to(2) == 1;
}

static void check_plan(const tmm_stream_plan *plan, const tmm_stream_request *r,
                       const tmm_device_info *device) {
    CHECK(plan->blocks >= 1 && plan->shared_bytes <= device->shared_bytes_per_block);
    CHECK(plan->warp_panels == 2 || (plan->warp_panels == 1 && !r->has_odd_strides));
    CHECK(plan->shared_bytes >= plan->exchange + 4 * r->experts + 8 * r->tokens * r->top_k);
    /* The last member's neighbours are read with it, while other warps write slots. */
    CHECK(plan->slots >= TMM_STREAM_HEADER_BYTES + 8 * (r->tokens * r->top_k + 7));
    for (int i = 0; i < 2; i++) {
        const tmm_crews *c = &plan->crews[i];
        const int32_t teams = c->count * c->slices;
        CHECK(teams << c->team_shift == plan->warps && c->slices <= r->chunks);
        CHECK(c->runs * (plan->warp_panels << c->team_shift) >= r->panels);
        CHECK(c->tokens >= 1 && c->tokens <= TMM_STREAM_MOST_TOKENS);
        CHECK(c->mma_tokens == c->tokens ||
              (r->allows_wgmma && c->team_shift >= 2 && c->tokens % 8 == 0 &&
               c->rings % 1024 == 0 && c->stage_bytes % 1024 == 0));
        CHECK(c->stages >= 2 &&
              c->rings + teams * c->stages * c->stage_bytes <= plan->shared_bytes);
        CHECK(!plan->adds_slots || (r->is_down && plan->blocks == c->runs));
    }
}

/* Gives the routing random weights for up and down, and checks the plans that they get. */
static void plan_random_layer(tmm_stream_plan plans[2], tmm_stream_request requests[2],
                              tmm_stream_request routing, const tmm_device_info *device) {
    requests[0] = requests[1] = routing;
    requests[1].is_down = true;
    for (int i = 0; i < 2; i++) give_random_weight(&requests[i]);
    tmm_choose_stream_plans(plans, requests, device);
    for (int i = 0; i < 2; i++) check_plan(&plans[i], &requests[i], device);
}

static void test_every_request_gets_a_plan_that_fits(void) {
    for (int trial = 0; trial < 1500; trial++) {
        const tmm_device_info *device = &devices[trial % COUNT(devices)];
        tmm_stream_request requests[2];
        tmm_stream_plan plans[2];
        plan_random_layer(plans, requests, random_routing(), device);
        if (!requests[0].batch_invariant) continue;
        tmm_stream_plan alone[2];
        requests[0].tokens = requests[1].tokens = 1;
        tmm_choose_stream_plans(alone, requests, device);
        for (int i = 0; i < 4; i++)
            CHECK(plans[i / 2].crews[i % 2].slices == alone[i / 2].crews[0].slices);
    }
}

static void test_the_shortest_tables_of_members_have_room_too(void) {
    for (int32_t top_k = 1; top_k <= 16; top_k++) {
        const tmm_stream_request one_token = {.tokens = 1, .top_k = top_k, .experts = 64};
        tmm_stream_request requests[2];
        tmm_stream_plan plans[2];
        plan_random_layer(plans, requests, one_token, &devices[0]);
    }
}

static void test_batch_invariant_slices_fit_the_most_pairs_in_little_shared_memory(void) {
    for (int trial = 0; trial < 500; trial++) {
        tmm_stream_request fullest = random_routing();
        fullest.tokens = TMM_STREAM_MOST_PAIRS / fullest.top_k;
        fullest.batch_invariant = true, fullest.allows_wgmma = false;
        tmm_stream_request requests[2];
        tmm_stream_plan plans[2];
        plan_random_layer(plans, requests, fullest, &devices[2]);
    }
}

static void test_a_tactic_is_read_whole_or_not_at_all(void) {
    const char *name = "u2_p4_k2_c1_t8_b2_m2_s3_a0";
    tmm_stream_tactic tactic;
    CHECK(tmm_read_stream_tactic(&tactic, name) == (int32_t)strlen(name));
    CHECK(tactic.team_warps == 4 && tactic.tokens == 8 && tactic.stages == 3);
    CHECK(tmm_read_stream_tactic(&tactic, "u2_p4") == 0);
    CHECK(tmm_read_stream_tactic(&tactic, "u2_p99999999999_k2_c1_t8_b2_m2_s3_a0") == 0);
    CHECK(tmm_read_stream_tactic(&tactic, "") == 0);
}

int main(void) {
    test_every_request_gets_a_plan_that_fits();
    test_the_shortest_tables_of_members_have_room_too();
    test_batch_invariant_slices_fit_the_most_pairs_in_little_shared_memory();
    test_a_tactic_is_read_whole_or_not_at_all();
    return 0;
}
