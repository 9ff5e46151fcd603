/* The tuning file. The last line lets a reader tell a whole file from the start of one.
 *
 *     thinmm tuning 1
 *     device sm_90 132 NVIDIA H100 80GB HBM3
 *     bfloat16,plain,ungated,batch=1,m=16,n=4096,k=4096 a_tactic
 *     end
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backend/lookup.h"
#include "error/fail.h"
#include "gemm/tuning.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define FIRST_LINE "thinmm tuning 1"
#define DEVICE_PREFIX "device "
#define LAST_LINE "end"

enum {
    LINE_BYTES = 256,
    FILE_BYTES = (TMM_TUNING_MAX_ENTRIES + 3) * LINE_BYTES,
    PATH_BYTES = 4096
};

typedef struct reader {
    const char *next;
    size_t bytes_left;
    int64_t line_number;
    char line[LINE_BYTES];
} reader;

static tmm_status damaged(const reader *file, const char *problem, tmm_error *err) {
    return TMM_FAIL(err, TUNING_DAMAGED, file->line_number, problem);
}

static bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

static void skip_blanks(reader *file) {
    for (; file->bytes_left && is_blank(*file->next); file->bytes_left--) {
        file->line_number += *file->next++ == '\n';
    }
}

/* Reads the next line that is not blank, without the blanks around it. */
static tmm_status read_line(reader *file, tmm_error *err) {
    file->line_number++;
    skip_blanks(file);
    if (!file->bytes_left) return damaged(file, "is missing", err);
    const char *newline = memchr(file->next, '\n', file->bytes_left);
    size_t length = newline ? (size_t)(newline - file->next) : file->bytes_left;
    if (length >= LINE_BYTES) return damaged(file, "is too long", err);
    memcpy(file->line, file->next, length);
    file->next += length + (newline != NULL);
    file->bytes_left -= length + (newline != NULL);
    while (length && is_blank(file->line[length - 1])) length--;
    file->line[length] = '\0';
    for (size_t i = 0; i < length; i++) {
        if ((unsigned char)file->line[i] < ' ') return damaged(file, "is not text", err);
    }
    return TMM_OK;
}

static tmm_status create_for_model(tmm_tuning **tuning, const char *model, tmm_error *err) {
    static const tmm_device_type types[] = {TMM_CPU, TMM_CUDA};
    for (size_t i = 0; i < sizeof types / sizeof types[0]; i++) {
        for (tmm_device device = {types[i], 0}; device.index < tmm_device_count(device.type);
             device.index++) {
            tmm_device_info info;
            TMM_TRY(tmm_describe_device(&info, device, err));
            if (strcmp(tmm_model_of(&info).text, model) == 0) {
                return tmm_tuning_create(tuning, device, err);
            }
        }
    }
    return TMM_FAIL(err, TUNING_FOREIGN, model);
}

static tmm_status read_entries(tmm_tuning *tuning, reader *file, tmm_error *err) {
    for (;;) {
        TMM_TRY(read_line(file, err));
        if (strcmp(file->line, LAST_LINE) == 0) break;
        char *space = strchr(file->line, ' ');
        if (space) *space = '\0';
        if (!space || !tmm_read_tuning_key(&(tmm_tuning_key){0}, file->line)) {
            return damaged(file, "is not a key and a tactic", err);
        }
        const char *tactic = space + strspn(space + 1, " ") + 1;
        if (tmm_find_tactic(tuning->backend, tactic) < 0) {
            tuning->skipped++;
        } else {
            TMM_TRY(tmm_tuning_set(tuning, file->line, tactic, err));
        }
    }
    reader rest = *file;
    skip_blanks(&rest);
    return rest.bytes_left ? damaged(file, "ends the table, but more follows", err) : TMM_OK;
}

tmm_status tmm_tuning_parse(tmm_tuning **tuning, const char *text, size_t size, tmm_error *err) {
    if (!tuning) return TMM_FAIL(err, NULL_ARGUMENT, "tuning");
    if (!text && size) return TMM_FAIL(err, NULL_ARGUMENT, "text");
    reader file = {.next = text, .bytes_left = size};
    const size_t mark_size = strlen(BYTE_ORDER_MARK);
    if (size >= mark_size && memcmp(text, BYTE_ORDER_MARK, mark_size) == 0) {
        file.next += mark_size;
        file.bytes_left -= mark_size;
    }
    TMM_TRY(read_line(&file, err));
    if (strcmp(file.line, FIRST_LINE) != 0) return damaged(&file, "is not \"" FIRST_LINE "\"", err);
    if (size > FILE_BYTES) return damaged(&file, "starts more text than a full table has", err);
    TMM_TRY(read_line(&file, err));
    if (strncmp(file.line, DEVICE_PREFIX, strlen(DEVICE_PREFIX)) != 0) {
        return damaged(&file, "names no device", err);
    }
    tmm_tuning *parsed = NULL;
    TMM_TRY(create_for_model(&parsed, file.line + strlen(DEVICE_PREFIX), err));
    const tmm_status status = read_entries(parsed, &file, err);
    if (status == TMM_OK) {
        *tuning = parsed;
    } else {
        tmm_tuning_free(parsed);
    }
    return status;
}

static tmm_status file_failure(const char *action, const char *path, int number, tmm_error *err) {
    return TMM_FAIL(err, TUNING_FILE, action, path, strerror(number));
}

static tmm_status read_file(char *text, size_t *size, const char *path, tmm_error *err) {
    FILE *file = fopen(path, "rb");
    if (!file) return file_failure("read", path, errno, err);
    *size = fread(text, 1, *size, file);
    const tmm_status status = ferror(file) ? file_failure("read", path, errno, err) : TMM_OK;
    (void)fclose(file);
    return status;
}

tmm_status tmm_tuning_load(tmm_tuning **tuning, const char *path, tmm_error *err) {
    if (!path) return TMM_FAIL(err, NULL_ARGUMENT, "path");
    size_t size = FILE_BYTES + 1;
    char *text = malloc(size);
    if (!text) return TMM_FAIL(err, OUT_OF_MEMORY, (int64_t)size, "a tuning file");
    tmm_status status = read_file(text, &size, path, err);
    if (status == TMM_OK) status = tmm_tuning_parse(tuning, text, size, err);
    free(text);
    return status;
}

/* Returns 0 or an errno. */
static int write_and_close(FILE *file, const tmm_tuning *tuning) {
    (void)fprintf(file, FIRST_LINE "\n" DEVICE_PREFIX "%s\n", tmm_model_of(&tuning->info).text);
    for (int32_t i = 0; i < tuning->count; i++) {
        char key[LINE_BYTES];
        tmm_write_tuning_key(key, sizeof key, tuning->entries[i].key);
        (void)fprintf(file, "%s %s\n", key,
                      tuning->backend->tactic_name(tuning->entries[i].tactic));
    }
    (void)fputs(LAST_LINE "\n", file);
    const int failure = fflush(file) || ferror(file) || fsync(fileno(file)) ? errno : 0;
    return fclose(file) && !failure ? errno : failure;
}

/* Opens a new file beside `path`, since a rename is atomic only within one file system. */
static FILE *create_draft(char draft[PATH_BYTES], const char *path) {
    for (int attempt = 0; attempt < 1000; attempt++) {
        if (snprintf(draft, PATH_BYTES, "%s.%d-%d.tmp", path, getpid(), attempt) >= PATH_BYTES) {
            errno = ENAMETOOLONG;
            return NULL;
        }
        FILE *file = fopen(draft, "wx");
        if (file || errno != EEXIST) return file;
    }
    return NULL;
}

tmm_status tmm_tuning_save(const tmm_tuning *tuning, const char *path, tmm_error *err) {
    if (!tuning) return TMM_FAIL(err, NULL_ARGUMENT, "tuning");
    if (!path) return TMM_FAIL(err, NULL_ARGUMENT, "path");
    /* Renaming would replace a link, or a device such as /dev/null, instead of writing to it. */
    char resolved[PATH_BYTES];
    const char *target = realpath(path, resolved) ? resolved : path;
    struct stat existing;
    const bool exists = stat(target, &existing) == 0;
    if (exists && !S_ISREG(existing.st_mode)) {
        return TMM_FAIL(err, TUNING_FILE, "write", path, "Not a regular file");
    }
    char draft[PATH_BYTES];
    FILE *file = create_draft(draft, target);
    if (!file) return file_failure("write", path, errno, err);
    if (exists) (void)fchmod(fileno(file), existing.st_mode & 0777);
    int failure = write_and_close(file, tuning);
    if (!failure && rename(draft, target) != 0) failure = errno;
    if (!failure) return TMM_OK;
    (void)remove(draft);
    return file_failure("write", path, failure, err);
}
