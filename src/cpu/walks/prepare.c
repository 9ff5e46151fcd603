/* Copies a panel's rows of x into the form that its kernel reads. */
#include "cpu/common/gather.h"
#include "cpu/common/input.h"
#include "cpu/formats/format.h"
#include "cpu/walks/walk.h"

static int64_t chunk_count(const tmm_panel *panel) {
    const int64_t whole = whole_step_columns(panel);
    return ceil_div(whole, panel->chunk) + (whole < panel->problem->k);
}

int64_t tmm_panel_pieces(const tmm_panel *panel) {
    return panel->padded_rows / panel->group * chunk_count(panel);
}

static float sum_of_run(const uint16_t *bits, tmm_dtype dtype) {
    float values[TMM_RUN];
    float sums[4] = {0};
    widen_all(values, bits, TMM_RUN, dtype);
    for (int j = 0; j < TMM_RUN; j++) sums[j % 4] += values[j];
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

static void prepare_runs(const tmm_panel *panel, const tmm_x_piece *piece, int64_t row,
                         int64_t column) {
    for (int64_t j = 0; j < piece->steps * TMM_STEP; j += TMM_RUN) {
        const int64_t index = (column + j) / TMM_RUN * panel->rows + row;
        if (panel->x_sums) panel->x_sums[index] = sum_of_run(piece->values + j, piece->dtype);
        if (panel->digits)
            panel->kernels->split_into_digits(&panel->digits[index], piece->values + j,
                                              piece->dtype);
    }
}

/* Prepares a piece that starts `skipped` columns into the chunk at `column`. */
static void prepare_steps(const tmm_panel *panel, const tmm_x_piece *piece, int64_t row,
                          int64_t column, int64_t skipped) {
    const tmm_kernels *const kernels = panel->kernels;
    const int64_t row_pitch =
        walks_bands(panel->walk) ? TMM_STEP : round_up(chunk_end(panel, column) - column, TMM_STEP);
    char *const to = chunk_of_x(panel, column) +
                     (row * row_pitch + skipped * piece->step_rows) * kernels->term_bytes;
    (panel->walk == TMM_WALK_OUTER ? kernels->prepare_outer : kernels->prepare)(to, piece);
    if (panel->x_sums || panel->digits) prepare_runs(panel, piece, row, column + skipped);
}

static void prepare_piece(const tmm_panel *panel, int64_t row, int64_t column) {
    const tmm_problem *const problem = panel->problem;
    const tmm_operand *const x = &problem->x;
    const bool is_for_bands = walks_bands(panel->walk);
    const int64_t columns = chunk_end(panel, column) - column;
    const uint16_t *const values =
        (const uint16_t *)x->data + offset_of(x, panel->batch, panel->first_row + row, column);
    tmm_x_piece piece = {.values = values,
                         .pitch = x->row_stride,
                         .rows = min64(panel->group, panel->rows - row),
                         .steps = ceil_div(columns, TMM_STEP),
                         .step_rows = is_for_bands ? panel->rows : panel->group,
                         .dtype = x->dtype,
                         .in_order = is_for_bands || panel->walk == TMM_WALK_COLUMNS ||
                                     cpu_format_of(&problem->packed)->encoding == TMM_AS_E4M3};
    const bool is_changed = panel->order || problem->norm.weight.dtype;
    if (!is_changed && x->column_stride == 1 && columns >= TMM_STEP) {
        prepare_steps(panel, &piece, row, column, 0);
        return;
    }
    uint16_t copy[TMM_OUTER_GROUP * TMM_STEP];
    piece.values = copy, piece.pitch = TMM_OUTER_GROUP / panel->group * TMM_STEP;
    if (columns < TMM_STEP) memset(copy, 0, sizeof copy);
    for (int64_t j = 0; j < columns; j += piece.pitch) {
        const int64_t count = min64(piece.pitch, columns - j);
        for (int64_t i = 0; is_changed && i < piece.rows; i++) {
            const tmm_input_row input = {problem, panel->order, panel->batch,
                                         panel->first_row + row + i, panel->norm_factors[row + i]};
            tmm_read_input(copy + i * piece.pitch, &input, column + j, count);
        }
        if (!is_changed) {
            gather(copy, piece.pitch, values + j * x->column_stride, x->row_stride,
                   x->column_stride, piece.rows, count, sizeof *copy);
        }
        piece.steps = ceil_div(count, TMM_STEP);
        prepare_steps(panel, &piece, row, column, j);
    }
}

void tmm_prepare_pieces(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const tmm_panel *const panel = context;
    const int64_t chunks = chunk_count(panel);
    const int64_t whole = whole_step_columns(panel);
    for (int64_t piece = begin; piece < end; piece++) {
        prepare_piece(panel, piece / chunks * panel->group,
                      min64(piece % chunks * panel->chunk, whole));
    }
}
