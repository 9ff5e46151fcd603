/* Chooses a tactic for each of a call's problems, and runs or reports it. */
#include "backend/lookup.h"
#include "error/fail.h"
#include "gemm/lower.h"
#include "gemm/memo.h"
#include "gemm/tuning.h"
#include "pack/lock.h"
#include "tensor/layout.h"

typedef struct planner {
    const tmm_backend *backend;
    const tmm_tuning *tuning;
    int32_t forced; /* -1 leaves the choice open. */
    tmm_device_info info;
    tmm_lowered lowered;
} planner;

static int32_t choose(const planner *self, const tmm_problem *problem) {
    if (self->forced >= 0) return self->forced;
    /* Measurements differ by m, so following them would let a row's bits depend on m. */
    if (self->tuning && !(problem->flags & TMM_BATCH_INVARIANT)) {
        const int32_t tuned = tmm_tuned_tactic(self->tuning, problem, &self->info);
        if (tuned >= 0 && self->backend->tactic_fits(tuned, problem, &self->info)) return tuned;
    }
    return tmm_modelled_tactic(self->backend, problem, &self->info);
}

/* The problems of one call can differ in alignment. */
static bool fits_every_problem(const planner *self, int32_t tactic) {
    for (int64_t i = 0; i < self->lowered.problem_count; i++) {
        const tmm_problem problem = tmm_problem_at(&self->lowered, i);
        if (!self->backend->tactic_fits(tactic, &problem, &self->info)) return false;
    }
    return true;
}

static void report(tmm_plan *plan, const planner *self) {
    plan->tactic = self->backend->tactic_name(choose(self, &self->lowered.first));
    tmm_write_tuning_key(plan->key, sizeof plan->key, tmm_tuning_key_of(&self->lowered.first));
    plan->count = 0;
    for (int32_t tactic = 0; tactic < self->backend->tactic_count; tactic++) {
        if (!fits_every_problem(self, tactic)) continue;
        if (plan->fitting && plan->count < plan->capacity) {
            plan->fitting[plan->count] = self->backend->tactic_name(tactic);
        }
        plan->count++;
    }
}

static tmm_status multiply(const planner *self, void *stream, tmm_error *err) {
    const tmm_problem *first = &self->lowered.first; /* Usually the only one, and large to copy. */
    TMM_TRY(self->backend->multiply(choose(self, first), first, &self->info, stream, err));
    for (int64_t i = 1; i < self->lowered.problem_count; i++) {
        const tmm_problem problem = tmm_problem_at(&self->lowered, i);
        TMM_TRY(
            self->backend->multiply(choose(self, &problem), &problem, &self->info, stream, err));
    }
    return TMM_OK;
}

static tmm_status multiply_packed(const planner *self, void *stream, tmm_error *err) {
    tmm_begin_reading(self->lowered.first.device);
    const tmm_status status = multiply(self, stream, err);
    tmm_end_reading(self->lowered.first.device);
    return status;
}

tmm_status tmm_run(const tmm_call *call, const tmm_tensor *out, tmm_error *err) {
    if (!call->out_is_new) TMM_TRY(tmm_check_out(call, out, err));
    const tmm_gemm_options *options = &call->options;
    tmm_plan *plan = options->plan_only;
    planner self;
    self.backend = call->backend;
    self.tuning = options->tuning;
    self.forced = options->tactic ? tmm_find_tactic(call->backend, options->tactic) : -1;
    if (options->tactic && self.forced < 0) {
        return TMM_FAIL(err, UNKNOWN_TACTIC, tmm_device_text(out->device).text, options->tactic);
    }
    if (!tmm_element_count(out)) {
        if (options->workspace_query) *options->workspace_query = 0;
        if (plan) *plan = (tmm_plan){.fitting = plan->fitting, .capacity = plan->capacity};
        return TMM_OK;
    }

    TMM_TRY(call->backend->describe(&self.info, out->device.index, err));
    tmm_lower(&self.lowered, call, out);
    if (options->tactic && !fits_every_problem(&self, self.forced)) {
        return TMM_FAIL(err, TACTIC_DOES_NOT_FIT, options->tactic, self.lowered.first.m, call->n,
                        call->k, self.info.name);
    }
    /* The problems of one call have one size, and use the workspace in turn. */
    const int64_t workspace_bytes =
        tmm_prepares_x(call) ? self.backend->workspace_bytes(&self.lowered.first) : 0;
    if (options->workspace_query) *options->workspace_query = workspace_bytes;
    if (plan) report(plan, &self);
    if (plan || options->workspace_query) return TMM_OK;
    if (workspace_bytes) TMM_TRY(tmm_check_workspace(call, out, workspace_bytes, err));
    return (call->packed ? multiply_packed : multiply)(&self, options->stream, err);
}
