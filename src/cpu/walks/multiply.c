/* Divides a problem among threads. No sum is ever split, so the division never changes a bit. */
#include "cpu/walks/multiply.h"

#include <stdlib.h>

#include "cpu/common/input.h"
#include "cpu/formats/bands.h"
#include "cpu/threads/threads.h"
#include "error/fail.h"

/* A block's sums take a small part of a level 2 cache, yet its weights run for pages. */
#define BLOCK_SUMS (48 * 1024)
#define COLUMN_BLOCK_MAX 6144
/* Weights times rows of x that take about two microseconds, which is what a second thread costs. */
#define WORK_PER_RANGE (INT64_C(1) << 19)
/* Reading a weight from memory takes about as long as multiplying it by this many rows. */
#define MEMORY_BOUND_ROWS 8
#define X_ELEMENTS_PER_RANGE 32768

typedef struct schedule {
    const tmm_problem *problem;
    const tmm_kernels *kernels;
    tmm_walk walk;
    int halves;                             /* 2 if the gate's halves are walked side by side. */
    int64_t width, tile_width, block_width; /* In weight rows of one half. */
    int64_t group, panel_rows, panels_per_batch;
    int64_t x_sums_at, digits_at, x_bytes; /* Within a prepared panel, whose terms come first. */
    int64_t worker_bytes;
    char *scratch; /* For each worker: a tmm_room, the sums of each half, and maybe a panel. */
} schedule;

typedef struct panel_job {
    const schedule *plan;
    tmm_panel panel;
} panel_job;

static const struct {
    void (*multiply)(const tmm_panel *panel, const tmm_block *block);
    void (*collect)(tmm_lines lines, const tmm_panel *panel, const tmm_block *block, int64_t row,
                    int64_t first);
} walks[] = {
    [TMM_WALK_ROWS] = {tmm_walk_rows, tmm_collect_rows},
    [TMM_WALK_OUTER] = {tmm_walk_rows, tmm_collect_rows},
    [TMM_WALK_COLUMNS] = {tmm_walk_columns, tmm_collect_columns},
    [TMM_WALK_BANDS] = {tmm_walk_bands, tmm_collect_bands},
    [TMM_WALK_DIGITS] = {tmm_walk_bands, tmm_collect_bands},
};

static int64_t sums_per_row(const schedule *plan, int64_t count) {
    if (walks_bands(plan->walk)) return tmm_band_sums_pitch(plan->kernels, count);
    return round_up(count, plan->tile_width);
}

/* Turns the blocks' sums into results, for up to TMM_LINES rows of x and TMM_FINISH_WIDTH outputs.
 */
static void finish_lines(const panel_job *job, const tmm_block *blocks, int64_t row,
                         int64_t first) {
    const schedule *const plan = job->plan;
    const tmm_panel *const panel = &job->panel;
    const tmm_weight *const packed = &plan->problem->packed;
    const tmm_cpu_format *const format = cpu_format_of(packed);
    const int64_t rows = min64(TMM_LINES, panel->rows - row);
    const int64_t count = min64(TMM_FINISH_WIDTH, blocks->count - first);
    tmm_lines *const lines = blocks->room->lines;
    for (int half = 0; half < plan->halves; half++) {
        walks[plan->walk].collect(lines[half], panel, &blocks[half], row, first);
        for (int64_t i = 0; format->scale_sums && packed->k > 0 && i < rows; i++) {
            format->scale_sums(lines[half][i], packed, blocks[half].first + first, count,
                               plan->kernels);
        }
    }
    for (int64_t i = 0; i < rows; i++) {
        plan->kernels->finish(plan->problem, panel->batch, panel->first_row + row + i,
                              blocks->first + first, count, lines[0][i], lines[1][i]);
    }
}

static void multiply_block(const panel_job *job, int64_t first, int64_t count, tmm_room *room) {
    const schedule *const plan = job->plan;
    float *const sums = (float *)(room + 1);
    const int64_t size = sums_per_row(plan, count) * job->panel.padded_rows;
    if (plan->walk != TMM_WALK_OUTER || plan->problem->k == 0)
        memset(sums, 0, (size_t)(plan->halves * size) * sizeof *sums);
    const tmm_block blocks[2] = {{first, count, sums, room},
                                 {first + plan->width, count, sums + size, room}};
    for (int half = 0; half < plan->halves; half++)
        walks[plan->walk].multiply(&job->panel, &blocks[half]);
    for (int64_t row = 0; row < job->panel.rows; row += TMM_LINES) {
        for (int64_t j = 0; j < count; j += TMM_FINISH_WIDTH) finish_lines(job, blocks, row, j);
    }
}

static void multiply_tiles(void *context, int64_t begin, int64_t end, int32_t worker) {
    const panel_job *const job = context;
    const schedule *const plan = job->plan;
    const int64_t last = min64(end * plan->tile_width, plan->width);
    /* Equal blocks: a short one would read all of x for little work. */
    const int64_t blocks = ceil_div((end - begin) * plan->tile_width, plan->block_width);
    const int64_t width = ceil_div(end - begin, blocks) * plan->tile_width;
    for (int64_t first = begin * plan->tile_width; first < last; first += width) {
        multiply_block(job, first, min64(width, last - first),
                       (tmm_room *)(plan->scratch + worker * plan->worker_bytes));
    }
}

static void start_panel(panel_job *job, const schedule *plan, int64_t index, char *x) {
    const tmm_problem *const problem = plan->problem;
    const int64_t first_row = index % plan->panels_per_batch * plan->panel_rows;
    const int64_t rows = min64(plan->panel_rows, problem->m - first_row);
    job->plan = plan;
    job->panel = (tmm_panel){
        .problem = problem,
        .kernels = plan->kernels,
        .walk = plan->walk,
        .batch = index / plan->panels_per_batch,
        .first_row = first_row,
        .rows = rows,
        .group = plan->group,
        .padded_rows = round_up(rows, plan->group),
        .chunk = plan->walk == TMM_WALK_COLUMNS ? TMM_STEP : plan->kernels->chunk,
        .x = x,
        .x_sums = plan->digits_at > plan->x_sums_at ? (float *)(x + plan->x_sums_at) : NULL,
        .digits = plan->walk == TMM_WALK_DIGITS ? (tmm_digits *)(x + plan->digits_at) : NULL,
        .order = tmm_column_order(&problem->packed)};
    for (int64_t i = 0; i < rows; i++) {
        job->panel.norm_factors[i] = tmm_norm_factor(problem, job->panel.batch, first_row + i);
    }
}

static void multiply_whole_panels(void *context, int64_t begin, int64_t end, int32_t worker) {
    const schedule *const plan = context;
    for (int64_t index = begin; index < end; index++) {
        panel_job job;
        start_panel(&job, plan, index,
                    plan->scratch + (worker + 1) * plan->worker_bytes - plan->x_bytes);
        tmm_prepare_pieces(&job.panel, 0, tmm_panel_pieces(&job.panel), worker);
        multiply_tiles(&job, 0, ceil_div(plan->width, plan->tile_width), worker);
    }
}

/* How many items, each of `outputs` outputs of a panel, are worth a thread. */
static int64_t items_per_range(const schedule *plan, int64_t outputs) {
    const int64_t weights = outputs * plan->halves * (plan->problem->k + TMM_STEP);
    return ceil_div(WORK_PER_RANGE / max64(plan->panel_rows, MEMORY_BOUND_ROWS), weights);
}

static void share_each_panel(const schedule *plan, int32_t threads) {
    const tmm_problem *const problem = plan->problem;
    const int64_t tiles = ceil_div(plan->width, plan->tile_width);
    int64_t grain = items_per_range(plan, plan->tile_width);
    /* A second thread must get enough, but once it runs, shorter ranges pay. */
    grain = tiles < 2 * grain ? tiles : ceil_div(grain, 2);
    /* Narrow ranges of a [k, n] weight would be read in short pieces. */
    if (plan->walk == TMM_WALK_COLUMNS) {
        grain = max64(grain, min64(ceil_div(tiles, threads), plan->block_width / plan->tile_width));
    }
    for (int64_t index = 0; index < problem->batch * plan->panels_per_batch; index++) {
        panel_job job;
        start_panel(&job, plan, index, plan->scratch + threads * plan->worker_bytes);
        const int64_t pieces = tmm_panel_pieces(&job.panel);
        const int64_t x_grain =
            ceil_div(X_ELEMENTS_PER_RANGE * pieces, max64(job.panel.rows * problem->k, 1));
        tmm_parallel_for(threads, pieces, x_grain, tmm_prepare_pieces, &job.panel);
        tmm_parallel_for(threads, tiles, grain, multiply_tiles, &job);
    }
}

static schedule start_schedule(const tmm_problem *problem, const tmm_kernels *kernels,
                               tmm_walk walk) {
    const int halves = problem->gate == TMM_GATE_HALVES ? 2 : 1;
    schedule plan = {.problem = problem,
                     .kernels = kernels,
                     .walk = walk,
                     .halves = halves,
                     .width = problem->n / halves,
                     .tile_width = TMM_TILE,
                     .group = kernels->group,
                     .panel_rows = ceil_div(problem->m, ceil_div(problem->m, TMM_PANEL_ROWS))};
    if (walk == TMM_WALK_OUTER) plan.group = TMM_OUTER_GROUP;
    if (walk == TMM_WALK_COLUMNS) plan.tile_width = TMM_TILE * kernels->lanes;
    if (walks_bands(walk)) plan.tile_width = kernels->band_tile, plan.group = 1;
    return plan;
}

static void size_scratch(schedule *plan, bool by_panels) {
    const int64_t values = plan->panel_rows * round_up(plan->problem->k, TMM_STEP);
    const int64_t x_sums = plan->problem->packed.zero == TMM_ZERO_OFFSET ? values / TMM_RUN : 0;
    const int64_t digits = plan->walk == TMM_WALK_DIGITS ? values / TMM_RUN : 0;
    plan->x_sums_at = values * plan->kernels->term_bytes;
    plan->digits_at = plan->x_sums_at + x_sums * (int64_t)sizeof(float);
    plan->x_bytes =
        round_up(plan->digits_at + digits * (int64_t)sizeof(tmm_digits), TMM_CACHE_LINE);
    const int64_t sums = plan->halves * sums_per_row(plan, plan->block_width) * plan->panel_rows;
    plan->worker_bytes = (int64_t)sizeof(tmm_room) +
                         round_up(sums * (int64_t)sizeof(float), TMM_CACHE_LINE) +
                         (by_panels ? plan->x_bytes : 0);
}

tmm_status tmm_multiply_panels(const tmm_problem *problem, const tmm_kernels *kernels,
                               tmm_walk walk, int32_t threads, tmm_error *err) {
    schedule plan = start_schedule(problem, kernels, walk);

    /* With many batches, or few outputs, each thread takes panels of its own. */
    const bool is_tall = problem->n <= max64(2 * plan.panel_rows, TMM_PANEL_ROWS) &&
                         problem->m >= threads * plan.group;
    const bool by_panels = is_tall || problem->batch >= 4 * (int64_t)threads;
    if (is_tall) plan.panel_rows = min64(plan.panel_rows, min64(16, ceil_div(problem->m, threads)));
    plan.panel_rows = round_up(plan.panel_rows, plan.group);
    plan.panels_per_batch = ceil_div(problem->m, plan.panel_rows);

    const int64_t widest = walk == TMM_WALK_COLUMNS ? COLUMN_BLOCK_MAX : TMM_FINISH_WIDTH;
    plan.block_width =
        round_up(min64(min64(BLOCK_SUMS / plan.panel_rows, widest), plan.width), plan.tile_width);
    size_scratch(&plan, by_panels);

    const int64_t bytes =
        threads * plan.worker_bytes + (by_panels ? 0 : plan.x_bytes) + TMM_CACHE_LINE;
    char *const memory = malloc((size_t)bytes);
    if (!memory) return TMM_FAIL(err, OUT_OF_MEMORY, bytes, "a copy of up to 128 rows of x");
    plan.scratch = memory + -(uintptr_t)memory % TMM_CACHE_LINE;
    if (by_panels) {
        tmm_parallel_for(threads, problem->batch * plan.panels_per_batch,
                         items_per_range(&plan, plan.width), multiply_whole_panels, &plan);
    } else {
        share_each_panel(&plan, threads);
    }
    free(memory);
    return TMM_OK;
}
