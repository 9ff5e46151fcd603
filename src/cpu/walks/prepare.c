/* Copies a panel's rows of x into the form that its kernel reads. */
#include "cpu/common/gather.h"
#include "cpu/walks/multiply.h"

static int64_t chunk_count(const tmm_panel *panel) {
    const int64_t whole = whole_step_columns(panel);
    return ceil_div(whole, panel->chunk) + (whole < panel->problem->k);
}

int64_t tmm_panel_pieces(const tmm_panel *panel) {
    return panel->padded_rows / panel->group * chunk_count(panel);
}

static void prepare_piece(const tmm_panel *panel, int64_t row, int64_t column) {
    const tmm_problem *const problem = panel->problem;
    const tmm_kernels *const kernels = panel->kernels;
    const tmm_operand *const x = &problem->x;
    void (*const prepare)(void *, const tmm_x_piece *) =
        panel->walk == TMM_WALK_OUTER ? kernels->prepare_outer : kernels->prepare;
    const int64_t columns = chunk_end(panel, column) - column;
    const int64_t steps = ceil_div(columns, TMM_STEP);
    const uint16_t *const values =
        (const uint16_t *)x->data + offset_of(x, panel->batch, panel->first_row + row, column);
    char *const to = chunk_of_x(panel, column) + row * steps * TMM_STEP * kernels->term_bytes;
    tmm_x_piece piece = {
        .values = values,
        .pitch = x->row_stride,
        .rows = min64(panel->group, panel->rows - row),
        .steps = steps,
        .dtype = x->dtype,
        .in_order = panel->walk == TMM_WALK_COLUMNS || problem->packed.format == TMM_FORMAT_FP8};
    if (x->column_stride == 1 && columns >= TMM_STEP) {
        prepare(to, &piece);
        return;
    }
    uint16_t copy[TMM_OUTER_GROUP * TMM_STEP];
    memset(copy, 0, (size_t)piece.rows * TMM_STEP * sizeof *copy);
    piece.values = copy, piece.pitch = TMM_STEP, piece.steps = 1;
    for (int64_t j = 0; j < columns; j += TMM_STEP) {
        gather(copy, TMM_STEP, values + j * x->column_stride, x->row_stride, x->column_stride,
               piece.rows, min64(TMM_STEP, columns), sizeof *copy);
        prepare(to + j * panel->group * kernels->term_bytes, &piece);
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
