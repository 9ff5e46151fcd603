/* The plain loop: the definition of the result, and the kernel of processors that have no other. */
#include "cpu/reference.h"

#include "backend/activation.h"
#include "cpu/common/input.h"
#include "cpu/formats/bands.h"
#include "cpu/formats/pack.h"
#include "cpu/threads/threads.h"

#define PRODUCTS_PER_RANGE 16384

static float biased_sum(const tmm_input_row *input, int64_t column) {
    const tmm_problem *const problem = input->problem;
    float sum = 0.0F;
    for (int64_t first = 0; first < problem->k; first += TMM_READ_WIDTH) {
        const int64_t count = min64(TMM_READ_WIDTH, problem->k - first);
        uint16_t bits[TMM_READ_WIDTH];
        float x[TMM_READ_WIDTH];
        float weights[TMM_READ_WIDTH];
        tmm_read_input(bits, input, first, count);
        widen_all(x, bits, count, problem->x.dtype);
        if (problem->packed.format == TMM_FORMAT_PLAIN) {
            load_floats(weights, &problem->weight,
                        offset_of(&problem->weight, input->batch, column, first), count);
        } else {
            tmm_read_values(weights, &problem->packed, column, first, count);
        }
        for (int64_t i = 0; i < count; i++) sum += x[i] * weights[i];
    }
    const tmm_operand *const bias = &problem->bias;
    return bias->dtype ? sum + load_float(bias, offset_of(bias, 0, 0, column)) : sum;
}

static float activated_sum(const tmm_input_row *input, int64_t column) {
    const tmm_problem *const problem = input->problem;
    if (!problem->gate) return tmm_activate(problem->activation, biased_sum(input, column));
    const bool has_halves = problem->gate == TMM_GATE_HALVES;
    const int64_t gate = has_halves ? column : 2 * column;
    const int64_t up = gate + (has_halves ? problem->n / 2 : 1);
    return tmm_activate_gated(problem->activation, problem->activation_constants,
                              biased_sum(input, gate), biased_sum(input, up));
}

static void multiply_columns(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const tmm_problem *const problem = context;
    const tmm_operand *const residual = &problem->residual;
    const int32_t *const order = tmm_column_order(&problem->packed);
    for (int64_t batch = 0; batch < problem->batch; batch++) {
        for (int64_t i = 0; i < problem->m; i++) {
            const tmm_input_row input = {problem, order, batch, i,
                                         tmm_norm_factor(problem, batch, i)};
            for (int64_t j = begin; j < end; j++) {
                float value = activated_sum(&input, j);
                if (residual->dtype)
                    value += load_float(residual, offset_of(residual, batch, i, j));
                store_float(&problem->out, offset_of(&problem->out, batch, i, j), value);
            }
        }
    }
}

void tmm_multiply_reference(const tmm_problem *problem, int32_t threads) {
    tmm_problem context = *problem;
    tmm_parallel_for(threads, problem->gate ? problem->n / 2 : problem->n,
                     ceil_div(PRODUCTS_PER_RANGE, problem->m * max64(problem->k, 1)),
                     multiply_columns, &context);
}
