#include "cpu/common/input.h"

#include "cpu/common/gather.h"

/* Values handled at once, and also how many separate sums of squares a row has. */
#define RUN 64

float tmm_norm_factor(const tmm_problem *problem, int64_t batch, int64_t row) {
    if (problem->norm.weight.dtype == TMM_DTYPE_NONE || problem->k == 0) return 1.0F;
    float squares[RUN] = {0};
    for (int64_t first = 0; first < problem->k; first += RUN) {
        const int64_t count = min64(RUN, problem->k - first);
        float x[RUN];
        load_floats(x, &problem->x, offset_of(&problem->x, batch, row, first), count);
        for (int64_t j = 0; j < count; j++) squares[j] += x[j] * x[j];
    }
    for (int half = RUN / 2; half > 0; half /= 2) {
        for (int j = 0; j < half; j++) squares[j] += squares[half + j];
    }
    return 1.0F / sqrtf(squares[0] / (float)problem->k + problem->norm.eps);
}

static void apply_norm(uint16_t *values, const tmm_input_row *input, int64_t first, int64_t count) {
    const tmm_problem *const problem = input->problem;
    const tmm_operand *const weight = &problem->norm.weight;
    float x[RUN];
    float weights[RUN];
    widen_all(x, values, count, problem->x.dtype);
    if (input->order) {
        for (int64_t j = 0; j < count; j++) {
            const int64_t column = column_at(input->order, first + j, problem->k);
            weights[j] = load_float(weight, offset_of(weight, 0, 0, column));
        }
    } else {
        load_floats(weights, weight, offset_of(weight, 0, 0, first), count);
    }
    for (int64_t j = 0; j < count; j++) {
        x[j] = x[j] * input->norm_factor * (weights[j] + problem->norm.offset);
    }
    store_floats(&(tmm_operand){values, problem->x.dtype, 0, 0, 1}, 0, x, count);
}

void tmm_read_input(uint16_t *values, const tmm_input_row *input, int64_t first, int64_t count) {
    const tmm_problem *const problem = input->problem;
    const int64_t stride = problem->x.column_stride;
    const uint16_t *const row =
        (const uint16_t *)problem->x.data + offset_of(&problem->x, input->batch, input->row, 0);
    if (!input->order && stride == 1) {
        memcpy(values, row + first, (size_t)count * sizeof *values);
    } else {
        for (int64_t j = 0; j < count; j++) {
            values[j] = row[column_at(input->order, first + j, problem->k) * stride];
        }
    }
    if (problem->norm.weight.dtype == TMM_DTYPE_NONE) return;
    for (int64_t j = 0; j < count; j += RUN) {
        apply_norm(values + j, input, first + j, min64(RUN, count - j));
    }
}
