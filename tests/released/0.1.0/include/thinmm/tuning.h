/* Tuning tables: the tactics that were measured to be fastest, for one model of device.
 *
 * A table acts only on calls that name it in their options, and never with TMM_BATCH_INVARIANT.
 * Many threads may use one at a time, as long as none changes it.
 */
#ifndef THINMM_TUNING_H
#define THINMM_TUNING_H

#include "thinmm/gemm.h"

TMM_BEGIN_DECLS

#define TMM_TUNING_MAX_ENTRIES 16384

/** Makes an empty table for devices of the same model as `device`. */
TMM_API TMM_NODISCARD tmm_status tmm_tuning_create(tmm_tuning **tuning, tmm_device device,
                                                   tmm_error *err);

/** Adds or replaces the choice for calls whose tmm_plan has this key. */
TMM_API TMM_NODISCARD tmm_status tmm_tuning_set(tmm_tuning *tuning, const char *key,
                                                const char *tactic, tmm_error *err);

/** Replaces the file in one step: a reader, or a crash, sees all of the old one or of the new. */
TMM_API TMM_NODISCARD tmm_status tmm_tuning_save(const tmm_tuning *tuning, const char *path,
                                                 tmm_error *err);

/**
 * Makes a table from a file. One that is damaged, was made for a device that this machine lacks or
 * names an unknown tactic is refused whole, and `*tuning` is left as it was.
 */
TMM_API TMM_NODISCARD tmm_status tmm_tuning_load(tmm_tuning **tuning, const char *path,
                                                 tmm_error *err);

/** As tmm_tuning_load, from the `size` bytes of a file. */
TMM_API TMM_NODISCARD tmm_status tmm_tuning_parse(tmm_tuning **tuning, const char *text,
                                                  size_t size, tmm_error *err);

/** `tuning` may be NULL. */
TMM_API void tmm_tuning_free(tmm_tuning *tuning);

TMM_END_DECLS

#endif
