/* Every call that can fail returns a tmm_status and describes the failure in a tmm_error. */
#ifndef THINMM_ERROR_H
#define THINMM_ERROR_H

#include "thinmm/api.h"
#include "thinmm/status.h"

TMM_BEGIN_DECLS

/** Caller-owned and written only on failure. Every `err` parameter may be NULL. */
typedef struct tmm_error {
    tmm_status code;   /* Permanent: a code is never renumbered or reused. */
    char message[508]; /* NUL-terminated; names the offending value and the way out. */
} tmm_error;

/** The long form of an error. The library owns it, and later releases may append fields. */
typedef struct tmm_explanation {
    tmm_status code;
    const char *name;    /* The code's name without TMM_E_. */
    const char *message; /* With {placeholders} where the values go. */
    const char *meaning;
    const char *triggers;          /* The calls that raise it. */
    const char *situations;        /* How programs get there. */
    const char *const *solutions;  /* This list and the next two end with NULL. */
    const char *const *prevention; /* Ways to avoid it. */
    const char *const *tags;
    const tmm_status *related; /* Ends with TMM_OK. */
    const char *language;      /* Of the three snippets below: "c" or "python". */
    const char *failing_example;
    const char *fixed_example;
    const char *guard; /* A check to make before the call. */
} tmm_explanation;

/** Returns NULL for TMM_OK and for a number that is no code of this release. */
TMM_API const tmm_explanation *tmm_explain(tmm_status code);

TMM_END_DECLS

#endif
