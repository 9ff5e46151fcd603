/* The tuning table in memory. */
#include "gemm/tuning.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/lookup.h"
#include "error/fail.h"
#include "tensor/layout.h"

tmm_status tmm_tuning_create(tmm_tuning **tuning, tmm_device device, tmm_error *err) {
    if (!tuning) return TMM_FAIL(err, NULL_ARGUMENT, "tuning");
    const tmm_backend *backend = NULL;
    tmm_device_info info;
    TMM_TRY(tmm_find_backend(&backend, device, err));
    TMM_TRY(backend->describe(&info, device.index, err));
    tmm_tuning *created = malloc(sizeof *created);
    if (!created) return TMM_FAIL(err, OUT_OF_MEMORY, (int64_t)sizeof *created, "a tuning table");
    created->backend = backend;
    created->info = info;
    created->count = created->skipped = 0;
    *tuning = created;
    return TMM_OK;
}

int32_t tmm_tuning_skipped(const tmm_tuning *tuning) { return tuning ? tuning->skipped : 0; }

void tmm_tuning_free(tmm_tuning *tuning) { free(tuning); }

static int compare_keys(const tmm_tuning_key *a, const tmm_tuning_key *b) {
    const int32_t differences[] = {a->n - b->n,           a->k - b->k,         a->m - b->m,
                                   a->layout - b->layout, a->dtype - b->dtype, a->gate - b->gate,
                                   a->batch - b->batch};
    for (size_t i = 0; i < sizeof differences / sizeof differences[0]; i++) {
        if (differences[i]) return differences[i];
    }
    return 0;
}

/* Sets `index` to where the key is, or belongs. */
static bool find(int32_t *index, const tmm_tuning *tuning, const tmm_tuning_key *key) {
    int32_t low = 0;
    for (int32_t high = tuning->count; low < high;) {
        const int32_t middle = (low + high) / 2;
        if (compare_keys(&tuning->entries[middle].key, key) < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    *index = low;
    return low < tuning->count && compare_keys(&tuning->entries[low].key, key) == 0;
}

tmm_status tmm_tuning_set(tmm_tuning *tuning, const char *key, const char *tactic, tmm_error *err) {
    if (!tuning) return TMM_FAIL(err, NULL_ARGUMENT, "tuning");
    if (!key) return TMM_FAIL(err, NULL_ARGUMENT, "key");
    if (!tactic) return TMM_FAIL(err, NULL_ARGUMENT, "tactic");
    tmm_tuning_entry entry = {.tactic = tmm_find_tactic(tuning->backend, tactic)};
    if (!tmm_read_tuning_key(&entry.key, key)) return TMM_FAIL(err, TUNING_KEY, key);
    if (entry.tactic < 0) {
        return TMM_FAIL(err, UNKNOWN_TACTIC, tmm_device_text(tuning->info.device).text, tactic);
    }
    int32_t index = 0;
    if (!find(&index, tuning, &entry.key)) {
        if (tuning->count == TMM_TUNING_MAX_ENTRIES) {
            return TMM_FAIL(err, TUNING_FULL, (int64_t)TMM_TUNING_MAX_ENTRIES);
        }
        memmove(&tuning->entries[index + 1], &tuning->entries[index],
                (size_t)(tuning->count++ - index) * sizeof entry);
    }
    tuning->entries[index] = entry;
    return TMM_OK;
}

/* A CPU's count of cores is only a setting; a GPU's tells the partitions of one card apart. */
static int32_t fixed_cores(const tmm_device_info *info) {
    return info->device.type == TMM_CPU ? 0 : info->cores;
}

tmm_model tmm_model_of(const tmm_device_info *info) {
    tmm_model model;
    (void)snprintf(model.text, sizeof model.text, "%s %d %s", info->isa, fixed_cores(info),
                   info->name);
    /* Some names are padded, and the file's reader drops the blanks at a line's end. */
    for (size_t end = strlen(model.text); model.text[end - 1] == ' ';) model.text[--end] = '\0';
    return model;
}

static bool same_model(const tmm_device_info *a, const tmm_device_info *b) {
    return fixed_cores(a) == fixed_cores(b) && strcmp(a->isa, b->isa) == 0 &&
           strcmp(a->name, b->name) == 0;
}

int32_t tmm_tuned_tactic(const tmm_tuning *tuning, const tmm_problem *problem,
                         const tmm_device_info *info) {
    const tmm_tuning_key key = tmm_tuning_key_of(problem);
    int32_t index = 0;
    if (!same_model(&tuning->info, info) || !find(&index, tuning, &key)) return -1;
    return tuning->entries[index].tactic;
}
