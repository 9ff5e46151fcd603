/* Routed experts on a GPU: the launches of one call, and its workspace.
 *
 *     few tokens    up, down (stream.cuh), and combine unless down adds the slots itself
 *     many tokens   sort, gather unless up does, up and down by the dense kernels, combine
 *
 * Either takes a limited number of tokens at a time, which bounds the workspace.
 */
#include <string.h>

#include "cuda/experts/launches.h"
#include "cuda/runtime/on_device.h"
#include "gemm/memo.h"

enum { SECTION_ALIGNMENT = 256, FEW_TOKENS_AN_EXPERT = 32, SHORT_GROUP = 32 };

static const int64_t MOST_WORKSPACE_BYTES = INT64_C(1) << 30;
static const int64_t MOST_SORTED_PAIRS = INT64_C(1) << 17;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t row_bytes(int64_t values) { return 2 * tmm_round_up(values, 8); }

static int64_t sum_floats(const tmm_experts_problem *p) {
    return tmm_round_up(p->down.n, 2 * (int64_t)TMM_PANEL);
}

static int64_t tokens_a_pass(const tmm_experts_problem *p) {
    const int64_t pair_bytes = 4 * sum_floats(p) + 2 * row_bytes(p->down.k);
    const int64_t tokens = least(MOST_WORKSPACE_BYTES / pair_bytes, MOST_SORTED_PAIRS) / p->top_k;
    return least(p->tokens, tokens ? tokens : 1);
}

static int64_t most_groups(const tmm_experts_problem *p, int64_t pairs, int64_t group_rows) {
    return least(pairs, p->experts + pairs / group_rows);
}

/* Offsets. The gathered x, or the list of its rows, lies where the sums will, since up is done with
 * it by then. */
typedef struct sections {
    int64_t sums, hidden, gathered_hidden, rows, groups, end;
} sections;

static sections sections_of(const tmm_experts_problem *p) {
    const int64_t pairs = tokens_a_pass(p) * p->top_k;
    const int64_t hidden_bytes = tmm_round_up(pairs * row_bytes(p->down.k), SECTION_ALIGNMENT);
    sections s = {.hidden = tmm_round_up(4 * pairs * sum_floats(p), SECTION_ALIGNMENT)};
    s.gathered_hidden = s.hidden + hidden_bytes;
    s.rows = s.gathered_hidden + hidden_bytes;
    s.groups = s.rows + tmm_round_up(4 * pairs, SECTION_ALIGNMENT);
    s.end = s.groups + most_groups(p, pairs, SHORT_GROUP) * (int64_t)sizeof(tmm_row_group);
    return s;
}

static int64_t workspace_bytes(const tmm_experts_problem *p) { return sections_of(p).end; }

/* Some tokens of a call. */
typedef struct pass {
    tmm_experts_problem problem;
    sections sections;
    const tmm_device_info *info;
} pass;

static void *section(const pass *self, int64_t offset) {
    return (char *)self->problem.workspace + offset;
}

static tmm_operand hidden_of(const pass *self) {
    const tmm_experts_problem *p = &self->problem;
    return (tmm_operand){section(self, self->sections.hidden), p->x.dtype, 0,
                         row_bytes(p->down.k) / 2, 1};
}

/* A layer as the dense kernels see it, without its rows. */
static tmm_problem dense_problem(const tmm_experts_problem *p, const tmm_stacked_layer *layer) {
    tmm_problem dense = {.device = p->device,
                         .n = layer->n,
                         .k = layer->k,
                         .x = {.dtype = p->x.dtype},
                         .weight = layer->weight,
                         .packed = layer->packed,
                         .bias = layer->bias,
                         .flags = p->flags & TMM_NO_PDL};
    if (layer == &p->down) return dense;
    dense.activation = p->activation;
    dense.gate = p->gate;
    memcpy(dense.activation_constants, p->activation_constants, sizeof dense.activation_constants);
    return dense;
}

static tmm_access access_to(const tmm_stacked_layer *layer, const tmm_cuda_layout *layout) {
    const tmm_operand *w = &layer->weight;
    if (layer->packed.format || tmm_has_whole_pieces(w, layer->k)) return TMM_ACCESS_ROWS;
    const tmm_operand transposed = {w->data, w->dtype, w->batch_stride, w->column_stride,
                                    w->row_stride};
    return tmm_has_whole_pieces(&transposed, layer->n) && layout->half % TMM_HALF_PANEL == 0
               ? TMM_ACCESS_COLUMNS
               : TMM_ACCESS_ELEMENTS;
}

/* A forced tactic is up's and down's, with a "+" between them. */
static bool force_plans(tmm_stream_plan plans[2], const tmm_stream_request requests[2],
                        const char *text, const tmm_device_info *info) {
    for (int32_t i = 0; i < 2; i++) {
        tmm_stream_tactic tactic;
        const int32_t length = tmm_read_stream_tactic(&tactic, text);
        if (!length || text[length] != (i ? '\0' : '+')) return false;
        if (!tmm_make_stream_plan(&plans[i], &tactic, &requests[i], info)) return false;
        text += length + 1;
    }
    return true;
}

/* All of a layer but its plan, for which it fills in the request. */
static tmm_streamed_layer describe_layer(const pass *self, const tmm_stacked_layer *layer,
                                         tmm_stream_request *request) {
    const tmm_experts_problem *p = &self->problem;
    const tmm_problem dense = dense_problem(p, layer);
    const tmm_cuda_layout layout = tmm_cuda_weight_layout(&dense);
    const tmm_access access = access_to(layer, &layout);
    *request = (tmm_stream_request){.tokens = (int32_t)p->tokens,
                                    .top_k = (int32_t)p->top_k,
                                    .experts = (int32_t)p->experts,
                                    .encoding = layout.encoding,
                                    .panels = layout.panels,
                                    .chunks = layout.chunks,
                                    .unit_bytes = layout.unit_bytes,
                                    .is_down = layer == &p->down,
                                    .has_odd_strides = access != TMM_ACCESS_ROWS,
                                    .batch_invariant = (p->flags & TMM_BATCH_INVARIANT) != 0};
    request->allows_wgmma = self->info->capability == TMM_HOPPER && !request->batch_invariant;
    return (tmm_streamed_layer){
        .layer = layer,
        .layout = layout,
        .access = access,
        .hidden = {hidden_of(self).data, (uint32_t)row_bytes(p->down.k), true},
        .sums = {section(self, self->sections.sums), TMM_PANEL * layout.panels, 1, layout.half,
                 NULL}};
}

/* Rows that the kernel cannot read where they lie are first copied to `spare`, one for each pair.
 */
static tmm_status stream_layer(const pass *self, tmm_streamed_layer *streamed, tmm_operand x,
                               int64_t spare, tmm_error *err) {
    const tmm_experts_problem *p = &self->problem;
    const tmm_stacked_layer *layer = streamed->layer;
    const bool by_pair = layer == &p->down;
    const bool permuted = layer->packed.flags & TMM_HAS_GROUP_INDEX;
    streamed->x = (tmm_rows){x.data, (uint32_t)(2 * x.row_stride), by_pair};
    if (permuted || !tmm_has_whole_pieces(&x, layer->k) ||
        streamed->x.row_bytes != 2 * x.row_stride) {
        streamed->x = (tmm_rows){section(self, spare), (uint32_t)row_bytes(layer->k), true};
        const tmm_gathering gathering = {
            .source = x,
            .source_by_pair = by_pair,
            .k = (int32_t)layer->k,
            .target = streamed->x,
            .places = permuted ? (const char *)layer->packed.data + streamed->layout.places : NULL,
            .expert_bytes = layer->packed.nbytes / p->experts};
        TMM_TRY(tmm_cuda_launch_gather(p, &gathering, self->info, err));
    }
    return tmm_cuda_launch_stream(p, streamed, self->info, err);
}

static tmm_status run_streamed(const pass *self, tmm_error *err) {
    const tmm_experts_problem *p = &self->problem;
    tmm_stream_request requests[2];
    tmm_streamed_layer up = describe_layer(self, &p->up, &requests[0]);
    tmm_streamed_layer down = describe_layer(self, &p->down, &requests[1]);
    tmm_stream_plan plans[2];
    if (!p->tactic) {
        tmm_choose_stream_plans(plans, requests, self->info);
    } else if (!force_plans(plans, requests, p->tactic, self->info)) {
        return TMM_FAIL(err, EXPERTS_TACTIC, p->tactic, self->info->name);
    }
    up.plan = plans[0];
    down.plan = plans[1];
    TMM_TRY(stream_layer(self, &up, p->x, self->sections.sums, err));
    TMM_TRY(stream_layer(self, &down, hidden_of(self), self->sections.gathered_hidden, err));
    return down.plan.adds_slots ? TMM_OK : tmm_cuda_launch_combine(p, &down.sums, self->info, err);
}

static int32_t bits_a_weight(const tmm_experts_problem *p) {
    const tmm_problem up = dense_problem(p, &p->up);
    const tmm_encoding_traits traits = tmm_traits_of(tmm_cuda_weight_layout(&up).encoding);
    return 8 * traits.body_bytes / (TMM_PANEL * traits.chunk);
}

/* Writing x out for each pair costs as much as the weights of a narrow expert. A wide one reads its
 * rows many times, which is quicker by TMA. */
static bool gains_by_listing(const pass *self) {
    const tmm_experts_problem *p = &self->problem;
    const tmm_problem up = dense_problem(p, &p->up);
    const int64_t most_outputs = bits_a_weight(p) > 4 ? 2048 : 1024;
    return self->info->capability == TMM_HOPPER && up.n <= most_outputs && up.k > 0 &&
           tmm_cuda_weight_access(&up) == TMM_ACCESS_ROWS;
}

static bool can_list_x(const tmm_experts_problem *p) {
    return !(p->flags & TMM_WEIGHT_ON_INPUT) && tmm_has_whole_pieces(&p->x, p->up.k) &&
           p->x.row_stride >= 0 && p->x.row_stride <= INT32_MAX;
}

static tmm_problem grouped_problem(const tmm_experts_problem *p, const tmm_stacked_layer *layer,
                                   const tmm_sorting *sorting, tmm_operand x, tmm_operand out) {
    tmm_problem dense = dense_problem(p, layer);
    dense.batch = sorting->group_count;
    dense.m = sorting->group_rows;
    dense.x = x;
    dense.out = out;
    dense.groups = (tmm_row_groups){sorting->groups, p->experts, p->tokens * p->top_k, NULL};
    return dense;
}

/* With the best tactic for `modelled`. */
static tmm_status multiply_groups(const pass *self, const tmm_problem *dense,
                                  const tmm_problem *modelled, tmm_error *err) {
    const tmm_backend *backend = tmm_cuda_backend();
    return backend->multiply(tmm_modelled_tactic(backend, modelled, self->info), dense, self->info,
                             self->problem.stream, err);
}

/* Half as many rows again as an expert gets on average, so that most have one group. A group's
 * tiles run side by side and share the weights in L2, which pays where those are wide. With 4 bits
 * the arithmetic is the limit, and short groups waste less of it. */
static int32_t rows_of_a_group(const tmm_experts_problem *p) {
    const int32_t bits = bits_a_weight(p);
    const int32_t most = bits > 8 ? 512 : 16 * bits;
    int32_t rows = SHORT_GROUP;
    while (rows < most && 2 * p->experts * rows < 3 * p->tokens * p->top_k) rows *= 2;
    return rows;
}

static tmm_status run_sorted(const pass *self, tmm_error *err) {
    const tmm_experts_problem *p = &self->problem;
    const int64_t pairs = p->tokens * p->top_k;
    const int32_t group_rows = rows_of_a_group(p);
    const bool prefers_list = gains_by_listing(self);
    const bool in_place = prefers_list && can_list_x(p);
    int32_t *list = section(self, self->sections.sums);
    const tmm_sorting sorting = {section(self, self->sections.rows), in_place ? list : NULL,
                                 section(self, self->sections.groups),
                                 (int32_t)most_groups(p, pairs, group_rows), group_rows};
    const tmm_gathering gathering = {
        .source = p->x,
        .weighted = p->flags & TMM_WEIGHT_ON_INPUT,
        .k = (int32_t)p->up.k,
        .target = {section(self, self->sections.sums), (uint32_t)row_bytes(p->up.k), true},
        .rows = sorting.rows};
    const tmm_slot_sums sums = {section(self, self->sections.sums), (int32_t)sum_floats(p), 2, 1,
                                sorting.rows};
    const tmm_operand x = {gathering.target.data, p->x.dtype, 0, row_bytes(p->up.k) / 2, 1};
    const tmm_operand out = {sums.data, TMM_F32, 0, sums.row_floats, 1};
    const tmm_problem gathered = grouped_problem(p, &p->up, &sorting, x, hidden_of(self));
    tmm_problem listed = grouped_problem(p, &p->up, &sorting, p->x, hidden_of(self));
    listed.groups.listed_rows = list;
    const tmm_problem down = grouped_problem(p, &p->down, &sorting, hidden_of(self), out);
    TMM_TRY(tmm_cuda_launch_sort(p, &sorting, self->info, err));
    if (!in_place) TMM_TRY(tmm_cuda_launch_gather(p, &gathering, self->info, err));
    /* An x that had to be gathered gets the same tactic, and so the same bits. */
    TMM_TRY(multiply_groups(self, in_place ? &listed : &gathered,
                            prefers_list ? &listed : &gathered, err));
    TMM_TRY(multiply_groups(self, &down, &down, err));
    return tmm_cuda_launch_combine(p, &sums, self->info, err);
}

/* Hopper's dense kernels make up for the extra launches early, above all if the tokens crowd onto
 * few experts. That takes packed weights, and either full tiles or a down with a long enough k. */
static bool gains_by_sorting(const tmm_experts_problem *p, const tmm_device_info *info) {
    enum { FEWEST_TOKENS = 64, TOKENS_AN_EXPERT = 12, SHORT_K = 256 };
    if (info->capability != TMM_HOPPER || p->tokens < FEWEST_TOKENS) return false;
    if (!p->up.packed.format || !p->down.packed.format) return false;
    const int32_t bits = bits_a_weight(p);
    return p->tokens * p->top_k > TOKENS_AN_EXPERT * p->experts ||
           (bits >= 8 && bits < 16 && p->down.k > SHORT_K);
}

static bool is_sorted_first(const tmm_experts_problem *p, const tmm_device_info *info) {
    if ((p->up.packed.flags | p->down.packed.flags) & TMM_HAS_GROUP_INDEX) return false;
    if (p->tactic) return strcmp(p->tactic, "sorted") == 0;
    if (p->flags & TMM_BATCH_INVARIANT) return false;
    const int64_t pairs = p->tokens * p->top_k;
    return pairs > TMM_STREAM_MOST_PAIRS || pairs > FEW_TOKENS_AN_EXPERT * p->experts ||
           gains_by_sorting(p, info);
}

static tmm_status run_passes(const tmm_experts_problem *p, const tmm_device_info *info,
                             tmm_error *err) {
    const bool sorted = is_sorted_first(p, info);
    const int64_t most =
        least(tokens_a_pass(p), sorted ? p->tokens : TMM_STREAM_MOST_PAIRS / p->top_k);
    const int64_t tokens = tmm_ceil_div(p->tokens, tmm_ceil_div(p->tokens, most));
    for (int64_t first = 0; first < p->tokens; first += tokens) {
        const pass self = {tmm_some_tokens(p, first, tokens), sections_of(p), info};
        TMM_TRY(sorted ? run_sorted(&self, err) : run_streamed(&self, err));
    }
    return TMM_OK;
}

static tmm_status run(const tmm_experts_problem *p, const tmm_device_info *info, tmm_error *err) {
    RETURN_ON_DEVICE(p->device.index, run_passes(p, info, err), err);
}

static tmm_status route(const tmm_route_problem *p, const tmm_device_info *info, tmm_error *err) {
    RETURN_ON_DEVICE(p->device.index, tmm_cuda_launch_route(p, info, err), err);
}

const tmm_experts_backend *tmm_cuda_experts(void) {
    static const tmm_experts_backend backend = {workspace_bytes, run, route};
    return &backend;
}
