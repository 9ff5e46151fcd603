/* Reading x as it is multiplied: after its RMS norm, and in the order of the weight's columns. */
#ifndef TMM_CPU_COMMON_INPUT_H
#define TMM_CPU_COMMON_INPUT_H

#include "backend/backend.h"

typedef struct tmm_input_row {
    const tmm_problem *problem;
    const int32_t *order; /* See column_at. */
    int64_t batch, row;
    float norm_factor; /* From tmm_norm_factor. */
} tmm_input_row;

/* 1 / sqrt(mean(x^2) + eps) of a row, or 1 if the problem has no norm. */
float tmm_norm_factor(const tmm_problem *problem, int64_t batch, int64_t row);

/* Writes places [first, first + count) of a row, in x's dtype. */
void tmm_read_input(uint16_t *values, const tmm_input_row *input, int64_t first, int64_t count);

#endif
