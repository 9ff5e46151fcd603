/* The plain loop: the definition of the result, and the kernel of processors that have no other. */
#include "cpu/reference.h"

#include "backend/activation.h"
#include "cpu/formats/packed.h"
#include "cpu/threads/threads.h"

#define PRODUCTS_PER_RANGE 16384

static float biased_sum(const tmm_problem *problem, int64_t batch, int64_t row, int64_t column) {
    const bool is_plain = problem->packed.format == TMM_FORMAT_PLAIN;
    tmm_row_reader reader = {0};
    if (!is_plain && problem->k > 0) reader = tmm_start_row(&problem->packed, column);
    float sum = 0.0F;
    for (int64_t first = 0; first < problem->k; first += TMM_STEP) {
        const int64_t count = min64(TMM_STEP, problem->k - first);
        float x[TMM_STEP];
        float weights[TMM_STEP];
        load_floats(x, &problem->x, offset_of(&problem->x, batch, row, first), count);
        if (is_plain) {
            load_floats(weights, &problem->weight,
                        offset_of(&problem->weight, batch, column, first), count);
        } else {
            tmm_read_step(&reader, weights);
        }
        for (int64_t i = 0; i < count; i++) sum += x[i] * weights[i];
    }
    const tmm_operand *const bias = &problem->bias;
    return bias->dtype ? sum + load_float(bias, offset_of(bias, 0, 0, column)) : sum;
}

static void multiply_columns(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    const tmm_problem *const problem = context;
    const tmm_operand *const residual = &problem->residual;
    for (int64_t batch = 0; batch < problem->batch; batch++) {
        for (int64_t j = begin; j < end; j++) {
            for (int64_t i = 0; i < problem->m; i++) {
                float value = tmm_activate(problem->activation, biased_sum(problem, batch, i, j));
                if (problem->gate) value *= biased_sum(problem, batch, i, j + problem->n / 2);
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
