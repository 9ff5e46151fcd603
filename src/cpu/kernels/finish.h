/* The epilogue, in plain loops that the compiler vectorises for each instruction set. */
#ifndef TMM_CPU_KERNELS_FINISH_H
#define TMM_CPU_KERNELS_FINISH_H

#include "backend/activation.h"
#include "cpu/kernels/inline.h"

static void add_row(float *values, const tmm_operand *operand, int64_t offset, int64_t count) {
    if (operand->dtype == TMM_DTYPE_NONE) return;
    float addends[TMM_FINISH_WIDTH];
    load_floats(addends, operand, offset, count);
    for (int64_t j = 0; j < count; j++) values[j] += addends[j];
}

static void apply_gate(const tmm_problem *problem, float *gates, const float *up, int64_t count) {
    for (int64_t j = 0; j < count; j++) {
        gates[j] =
            tmm_activate_gated(problem->activation, problem->activation_constants, gates[j], up[j]);
    }
}

static void finish(const tmm_problem *problem, int64_t batch, int64_t row, int64_t column,
                   int64_t count, float *sums, float *up) {
    const tmm_operand *const bias = &problem->bias;
    add_row(sums, bias, offset_of(bias, 0, 0, column), count);
    if (problem->gate == TMM_GATE_HALVES) {
        add_row(up, bias, offset_of(bias, 0, 0, column + problem->n / 2), count);
    } else if (problem->gate == TMM_GATE_INTERLEAVED) {
        column /= 2, count /= 2;
        for (int64_t j = 0; j < count; j++) up[j] = sums[2 * j + 1], sums[j] = sums[2 * j];
    }
    if (problem->gate) {
        apply_gate(problem, sums, up, count);
    } else if (problem->activation) {
        for (int64_t j = 0; j < count; j++) sums[j] = tmm_activate(problem->activation, sums[j]);
    }
    add_row(sums, &problem->residual, offset_of(&problem->residual, batch, row, column), count);
    /* Which of two NaNs an addition keeps depends on the order of its operands. */
    for (int64_t j = 0; j < count; j++) sums[j] = isnan(sums[j]) ? NAN : sums[j];
    store_floats(&problem->out, offset_of(&problem->out, batch, row, column), sums, count);
}

#endif
