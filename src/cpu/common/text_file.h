#ifndef TMM_CPU_TEXT_FILE_H
#define TMM_CPU_TEXT_FILE_H

#include <stdbool.h>
#include <stdio.h>

/* Reads as much of a small system file as fits. `text` may be the path's own buffer. */
static inline bool tmm_read_text(char *text, size_t size, const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) return false;
    text[fread(text, 1, size - 1, file)] = '\0';
    (void)fclose(file);
    return true;
}

#endif
