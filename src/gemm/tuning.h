#ifndef TMM_GEMM_TUNING_H
#define TMM_GEMM_TUNING_H

#include "backend/backend.h"

/* What a measurement stands for. A tactic is used only where it fits, so alignment is left out. */
typedef struct tmm_tuning_key {
    int32_t dtype;  /* Of x. */
    int32_t layout; /* A tmm_format, or one more for a plain weight whose rows are strided. */
    int32_t gate;
    int32_t batch, m, n, k;
} tmm_tuning_key;

typedef struct tmm_tuning_entry {
    tmm_tuning_key key;
    int32_t tactic;
} tmm_tuning_entry;

struct tmm_tuning {
    const tmm_backend *backend;
    tmm_device_info info;
    int32_t count, skipped;
    tmm_tuning_entry entries[TMM_TUNING_MAX_ENTRIES]; /* Sorted by key. */
};

tmm_tuning_key tmm_tuning_key_of(const tmm_problem *problem);

void tmm_write_tuning_key(char *text, size_t size, tmm_tuning_key key);

/* Accepts exactly what tmm_write_tuning_key writes. */
bool tmm_read_tuning_key(tmm_tuning_key *key, const char *text);

/* Names a model of device in a tuning file: "sm_90 132 NVIDIA H100 80GB HBM3". */
typedef struct tmm_model {
    char text[192];
} tmm_model;

tmm_model tmm_model_of(const tmm_device_info *info);

/* Returns -1 if the table is for another model of device, or has no entry for the problem. */
int32_t tmm_tuned_tactic(const tmm_tuning *tuning, const tmm_problem *problem,
                         const tmm_device_info *info);

#endif
