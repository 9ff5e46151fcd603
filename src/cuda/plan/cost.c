#include "cuda/plan/cost.h"

#include <math.h>
#include <string.h>

#include "cuda/plan/rates.h"

#include "cuda/plan/cost_weights.inc"

_Static_assert(sizeof first_weights == sizeof(float[TMM_COST_FEATURES + 1][FIRST_LAYER]) &&
                   sizeof second_weights == sizeof(float[FIRST_LAYER + 1][SECOND_LAYER]) &&
                   sizeof last_weights == sizeof(float[SECOND_LAYER + 1]),
               "the weights are of another network: run tools/cost_model/fit.py");

enum { BLOCK = 32 };
_Static_assert(FIRST_LAYER % BLOCK == 0 && SECOND_LAYER % BLOCK == 0, "layers are whole blocks");

/* How the blocks spread over the device. */
typedef struct spread {
    float row_tiles, token_tiles, batches, blocks;
    float load;     /* Blocks a multiprocessor, on average. */
    float busiest;  /* And on the one with most. */
    float resident; /* How many fit on one at a time. */
    float waves;
} spread;

/* A grid has room for the most groups that the ids could make, and the blocks of the others end at
 * once. Ids that are drawn evenly leave some experts out, and the last group of some part full. */
static float busy_batches(const tmm_problem *p) {
    if (!p->groups.table) return (float)p->batch;
    const float experts = (float)p->groups.experts, rows = (float)p->groups.rows;
    const float used = -experts * expm1f(-rows / experts);
    return fminf((float)p->batch, fmaxf(used, rows / (float)p->m + used / 3.0F));
}

static spread spread_of(const tmm_cuda_schedule *s, const tmm_problem *p,
                        const tmm_cuda_layout *layout, const tmm_device_info *info) {
    const float cores = tmm_cuda_cluster_reach(info, s->splits * s->sharers);
    spread d = {
        .row_tiles = (float)tmm_round_up(tmm_ceil_div(layout->panels, s->panels), s->sharers),
        .token_tiles = (float)tmm_ceil_div(p->m, s->tokens),
        .batches = busy_batches(p),
        .resident = fmaxf(1.0F, (float)tmm_cuda_resident_blocks(s, layout, p->m, info))};
    d.blocks = d.row_tiles * d.token_tiles * (float)s->splits * d.batches;
    d.load = d.blocks / fmaxf(1.0F, cores);
    d.busiest = ceilf(d.load);
    d.waves = ceilf(d.busiest / d.resident);
    return d;
}

/* Keeps an input within the range that the network was fitted on. */
static float limited_log(float value) { return fmaxf(-4.0F, fminf(4.0F, logf(value + 1e-9F))); }

float tmm_cuda_cost_features(float features[TMM_COST_FEATURES], const tmm_cuda_schedule *s,
                             const tmm_problem *p, const tmm_device_info *info) {
    const tmm_cuda_layout layout = tmm_cuda_weight_layout(p);
    const spread d = spread_of(s, p, &layout, info);
    const tmm_encoding_traits traits = tmm_traits_of(layout.encoding);
    const tmm_cuda_rates rates = tmm_cuda_rates_of(info);
    const bool ring = s->family != TMM_FAMILY_MMA;
    const bool wgmma = s->family == TMM_FAMILY_WGMMA;
    const bool plain = layout.encoding == TMM_ENCODING_PLAIN;
    const float panels = (float)s->panels;
    const float tokens = (float)(p->m < s->tokens ? p->m : s->tokens);
    const float lines = (float)traits.chunk / TMM_LINE;
    const float spans = traits.span ? TMM_LINE / (float)traits.span : 0.0F; /* In a line. */
    const float work = (float)traits.work;
    const float chunks = (float)tmm_ceil_div(layout.chunks, s->splits);
    const float steps = ceilf(chunks / (float)s->slices);
    const float ring_chunks = (float)(s->stages * (ring ? 1 : s->slices));
    const float unit = (float)layout.unit_bytes;
    const float ring_bytes = ring_chunks * panels * unit;
    const float weight_bytes = unit * (float)layout.panels * (float)layout.chunks * d.batches;
    const float x_bytes = 2.0F * (float)p->m * (float)p->k * d.batches;
    const float sum_bytes = 4.0F * TMM_PANEL * panels * tokens;
    const float busy_panels =
        (float)(ring ? tmm_slice_warps(s->family, s->panels, s->tokens) : s->panels);
    const float lines_a_core = d.busiest * chunks * lines * busy_panels;
    /* For 1024 weights: decoding, the ring, scaling the sums, and mma.sync with its loads of x. */
    const float decodings = tmm_pairs_warps(s->family, s->tokens) ? 2.0F : 1.0F;
    const float instructions = decodings * work + (ring ? 24.0F : 48.0F) / lines +
                               (float)s->tokens * (0.5F * spans + (wgmma ? 0.0F : 0.75F));

    const float memory = weight_bytes / rates.memory;
    const float cache =
        (weight_bytes * d.token_tiles + x_bytes * d.row_tiles / (float)s->sharers) / rates.cache;
    const float intake =
        d.busiest * chunks * (panels * unit + lines * tokens * TMM_ROW_BYTES) / rates.intake;
    const float refills = d.waves * chunks / ring_chunks * rates.latency;
    const float walk = d.waves * steps * (0.15F + 4.0F * lines * work * rates.instruction);
    const float issue = lines_a_core * instructions * rates.instruction;
    const float tensor = lines_a_core * (float)s->tokens * (wgmma ? rates.wgmma : rates.mma);
    const float exchange =
        d.busiest * sum_bytes * (1.5F - 1.0F / (float)s->splits) / rates.exchange;
    const float stream = fmaxf(fmaxf(fmaxf(memory, cache), fmaxf(intake, refills)),
                               fmaxf(walk, fmaxf(issue, tensor)));
    const float estimate = rates.start + stream + exchange / fminf(d.busiest, d.resident);

    const float inputs[TMM_COST_FEATURES] = {
        memory / estimate,
        cache / estimate,
        intake / estimate,
        refills / estimate,
        walk / estimate,
        issue / estimate,
        tensor / estimate,
        exchange / estimate,
        rates.start / estimate,
        limited_log(estimate / 10.0F),
        limited_log(d.load),
        d.load / d.busiest,
        d.load / (d.waves * d.resident),
        1.0F / d.busiest,
        1.0F / d.resident,
        1.0F / d.waves,
        fminf(1.0F, fmaxf(0.0F, d.resident / d.load - 1.0F)), /* Room for the next kernel. */
        fminf(1.0F, ring_chunks / fmaxf(1.0F, chunks)),
        limited_log(panels),
        limited_log((float)s->tokens),
        limited_log((float)s->splits),
        limited_log((float)s->slices),
        limited_log((float)s->sharers),
        limited_log(d.token_tiles),
        limited_log(steps),
        tokens / (float)s->tokens,
        (float)(s->splits * s->sharers > 1),
        (float)(s->panels % 2),
        (float)wgmma,
        (float)ring,
        (float)(s->family == TMM_FAMILY_ASYNC),
        (float)(info->capability < TMM_HOPPER), /* No dependent launch. */
        unit / lines / TMM_WIDE_UNIT_BYTES,
        work / 64.0F,
        lines - 1.0F,
        spans,
        (float)(plain && !(p->flags & TMM_STATIC_WEIGHT)),
        (float)(plain && p->k % TMM_LINE != 0),
        (float)(p->n % TMM_PANEL != 0),
        limited_log((float)(s->splits * s->sharers)),
        limited_log((float)s->stages),
        limited_log(busy_panels * (float)s->slices),
        limited_log(weight_bytes / (float)info->cache_bytes),
        tanhf(8.0F * limited_log(d.load)), /* A few blocks too many cost a second wave. */
        tanhf(8.0F * limited_log(d.load / d.resident)),
        (float)layout.panels / (d.row_tiles * panels),
        (float)plain,
        limited_log(chunks / 16.0F),
        fminf(4.0F, d.waves * rates.start / estimate), /* Every wave has to start up. */
        /* Rows that are a large power of two apart meet in the same banks of memory. */
        plain ? log2f(fminf(8192.0F, fmaxf(1.0F, (float)(p->k & -p->k)))) / 8.0F : 0.0F,
        limited_log((float)p->m / 16.0F),
        limited_log(ring_bytes / 32768.0F),
        limited_log(ring_bytes * fminf(d.load, d.resident) / 32768.0F), /* In flight. */
        limited_log(panels * unit / 4096.0F),
        (float)layout.chunks / fmaxf(1.0F, steps * (float)(s->splits * s->slices)),
        tanhf(8.0F * limited_log(2.0F * d.load / d.resident)), /* Two kernels fit at once. */
        tanhf(8.0F * limited_log(d.load / 2.0F)),
        (float)(s->family == TMM_FAMILY_TMA),
        (float)(traits.trailer_bytes && !traits.span),
        (float)(info->shared_bytes_per_core < 128 * 1024),
        (float)((s->splits & (s->splits - 1)) == 0),
        (float)(s->panels % TMM_PANELS_PER_WARPGROUP == 0),
        limited_log((float)p->n / 4096.0F) / 2.0F,
        limited_log((float)p->k / 4096.0F) / 2.0F,
    };
    memcpy(features, inputs, sizeof inputs);
    return logf(estimate);
}

/* `weights` has a row for each input, and then one of biases. A block's sums stay in registers. */
static void apply_layer(float *restrict out, int outputs, const float *in, int inputs,
                        const float *weights) {
    for (int first = 0; first < outputs; first += BLOCK) {
        float sums[BLOCK];
        memcpy(sums, &weights[inputs * outputs + first], sizeof sums);
        for (int i = 0; i < inputs; i++) {
            for (int j = 0; j < BLOCK; j++) sums[j] += in[i] * weights[i * outputs + first + j];
        }
        for (int j = 0; j < BLOCK; j++) out[first + j] = sums[j] > 0.0F ? sums[j] : 0.0F;
    }
}

/* What the timings behind the network do not show: a norm in a kernel of its own, and blocks that
 * crowd onto the first multiprocessors that a kernel of another shape frees. */
static float added_time(const tmm_cuda_schedule *s, const tmm_problem *p,
                        const tmm_device_info *info) {
    const tmm_cuda_rates rates = tmm_cuda_rates_of(info);
    const float norm = p->norm.weight.dtype && !s->fuses_norm ? rates.start : 0.0F;
    if (!(p->flags & TMM_AFTER_ANOTHER_LAYER) || info->capability < TMM_HOPPER) return norm;
    const tmm_cuda_layout layout = tmm_cuda_weight_layout(p);
    const spread d = spread_of(s, p, &layout, info);
    const float room = fminf(1.0F, fmaxf(0.0F, d.resident / d.busiest - 1.0F));
    const float memory =
        (float)layout.unit_bytes * (float)layout.panels * (float)layout.chunks / rates.memory;
    return norm + room * fminf(rates.crowding, 0.5F * memory);
}

float tmm_cuda_log_time(const tmm_cuda_schedule *schedule, const tmm_problem *problem,
                        const tmm_device_info *info) {
    float features[TMM_COST_FEATURES];
    float first[FIRST_LAYER];
    float second[SECOND_LAYER];
    const float estimate = tmm_cuda_cost_features(features, schedule, problem, info);
    apply_layer(first, FIRST_LAYER, features, TMM_COST_FEATURES, first_weights);
    apply_layer(second, SECOND_LAYER, first, FIRST_LAYER, second_weights);
    float correction = last_weights[SECOND_LAYER];
    for (int i = 0; i < SECOND_LAYER; i++) correction += second[i] * last_weights[i];
    const float log_time = estimate + 0.7F * tanhf(correction); /* At most a factor of two. */
    const float added = added_time(schedule, problem, info);
    return added > 0.0F ? logf(expf(log_time) + added) : log_time;
}
