/* Divides a problem among threads. No sum is ever split, so the division never changes a bit. */
#include "cpu/walks/multiply.h"

#include <stdlib.h>

#include "cpu/threads/threads.h"
#include "error/fail.h"

#define PANEL_ROWS 128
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
    int64_t width;                   /* Of the output. */
    int64_t tile_width, block_width; /* In outputs. */
    int64_t group, panel_rows, panels_per_batch;
    int64_t x_bytes, sums_bytes, worker_bytes;
    char *scratch; /* For each worker: sums, those of the gate's other half, and maybe a panel. */
} schedule;

typedef struct panel_job {
    const schedule *plan;
    tmm_panel panel;
} panel_job;

static void multiply_block(const panel_job *job, int64_t first, int64_t count, float *sums) {
    const schedule *const plan = job->plan;
    const tmm_panel *const panel = &job->panel;
    const bool by_rows = plan->walk != TMM_WALK_COLUMNS;
    const int halves = plan->problem->gate ? 2 : 1;
    const int64_t size = round_up(count, plan->tile_width) * panel->padded_rows;
    if (plan->walk != TMM_WALK_OUTER || plan->problem->k == 0)
        memset(sums, 0, (size_t)(halves * size) * sizeof *sums);
    tmm_block blocks[2];
    for (int half = 0; half < halves; half++) {
        blocks[half] = (tmm_block){first + half * plan->width, count, sums + half * size};
        (by_rows ? tmm_walk_rows : tmm_walk_columns)(panel, &blocks[half]);
    }
    for (int64_t row = 0; row < panel->rows; row += TMM_LINES) {
        for (int64_t j = 0; j < count; j += TMM_FINISH_WIDTH) {
            _Alignas(TMM_CACHE_LINE) tmm_lines lines[2];
            for (int half = 0; half < halves; half++) {
                if (by_rows) {
                    tmm_collect_rows(lines[half], panel, &blocks[half], row);
                } else {
                    tmm_collect_columns(lines[half], panel, &blocks[half], row, j);
                }
            }
            for (int64_t i = 0; i < min64(TMM_LINES, panel->rows - row); i++) {
                plan->kernels->finish(plan->problem, panel->batch, panel->first_row + row + i,
                                      first + j, min64(TMM_FINISH_WIDTH, count - j), lines[0][i],
                                      lines[1][i]);
            }
        }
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
                       (float *)(plan->scratch + worker * plan->worker_bytes));
    }
}

static panel_job start_panel(const schedule *plan, int64_t index, char *x) {
    const int64_t first_row = index % plan->panels_per_batch * plan->panel_rows;
    const int64_t rows = min64(plan->panel_rows, plan->problem->m - first_row);
    return (panel_job){plan,
                       {plan->problem, plan->kernels, plan->walk, index / plan->panels_per_batch,
                        first_row, rows, plan->group, round_up(rows, plan->group),
                        plan->walk == TMM_WALK_COLUMNS ? TMM_STEP : plan->kernels->chunk, x}};
}

static void multiply_whole_panels(void *context, int64_t begin, int64_t end, int32_t worker) {
    const schedule *const plan = context;
    for (int64_t index = begin; index < end; index++) {
        panel_job job = start_panel(plan, index,
                                    plan->scratch + worker * plan->worker_bytes + plan->sums_bytes);
        tmm_prepare_pieces(&job.panel, 0, tmm_panel_pieces(&job.panel), worker);
        multiply_tiles(&job, 0, ceil_div(plan->width, plan->tile_width), worker);
    }
}

/* How many items, each of `outputs` outputs of a panel, are worth a thread. */
static int64_t items_per_range(const schedule *plan, int64_t outputs) {
    const int64_t weights = outputs * (plan->problem->gate ? 2 : 1) * (plan->problem->k + TMM_STEP);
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
        panel_job job = start_panel(plan, index, plan->scratch + threads * plan->worker_bytes);
        const int64_t pieces = tmm_panel_pieces(&job.panel);
        const int64_t x_grain =
            ceil_div(X_ELEMENTS_PER_RANGE * pieces, max64(job.panel.rows * problem->k, 1));
        tmm_parallel_for(threads, pieces, x_grain, tmm_prepare_pieces, &job.panel);
        tmm_parallel_for(threads, tiles, grain, multiply_tiles, &job);
    }
}

tmm_status tmm_multiply_panels(const tmm_problem *problem, const tmm_kernels *kernels,
                               tmm_walk walk, int32_t threads, tmm_error *err) {
    schedule plan = {.problem = problem,
                     .kernels = kernels,
                     .walk = walk,
                     .width = problem->gate ? problem->n / 2 : problem->n,
                     .tile_width = TMM_TILE * (walk == TMM_WALK_COLUMNS ? kernels->lanes : 1),
                     .group = walk == TMM_WALK_OUTER ? TMM_OUTER_GROUP : kernels->group,
                     .panel_rows = ceil_div(problem->m, ceil_div(problem->m, PANEL_ROWS))};

    /* With many batches, or few outputs, each thread takes panels of its own. */
    const bool is_tall =
        problem->n <= max64(2 * plan.panel_rows, PANEL_ROWS) && problem->m >= threads * plan.group;
    const bool by_panels = is_tall || problem->batch >= 4 * (int64_t)threads;
    if (is_tall) plan.panel_rows = min64(plan.panel_rows, min64(16, ceil_div(problem->m, threads)));
    plan.panel_rows = round_up(plan.panel_rows, plan.group);
    plan.panels_per_batch = ceil_div(problem->m, plan.panel_rows);

    plan.block_width = min64(BLOCK_SUMS / plan.panel_rows, TMM_ROW_BLOCK);
    if (walk == TMM_WALK_COLUMNS)
        plan.block_width = min64(BLOCK_SUMS / plan.panel_rows, COLUMN_BLOCK_MAX);
    plan.block_width = round_up(min64(plan.block_width, plan.width), plan.tile_width);
    plan.x_bytes = plan.panel_rows * round_up(problem->k, TMM_STEP) * kernels->term_bytes;
    plan.sums_bytes = round_up(
        (problem->gate ? 2 : 1) * plan.block_width * plan.panel_rows * (int64_t)sizeof(float),
        TMM_CACHE_LINE);
    plan.worker_bytes = plan.sums_bytes + (by_panels ? plan.x_bytes : 0);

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
