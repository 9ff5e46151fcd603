/* A container's share of processor time, from Linux control groups of either version. */
#include <stdlib.h>

#include "cpu/common/numbers.h"
#include "cpu/common/text_file.h"
#include "cpu/threads/threads.h"

enum { TEXT_BYTES = 4096 };

static bool read_file(char *text, const char *folder, const char *name) {
    return snprintf(text, TEXT_BYTES, "%s/%s", folder, name) < TEXT_BYTES &&
           tmm_read_text(text, TEXT_BYTES, text);
}

static int64_t folder_limit(const char *folder) {
    char text[TEXT_BYTES];
    int64_t quota = 0;
    int64_t period = 0;
    if (read_file(text, folder, "cpu.max")) { /* "max" parses as 0. */
        char *rest = NULL;
        quota = strtoll(text, &rest, 10);
        period = strtoll(rest, NULL, 10);
    } else if (read_file(text, folder, "cpu.cfs_quota_us")) {
        quota = strtoll(text, NULL, 10);
        if (read_file(text, folder, "cpu.cfs_period_us")) period = strtoll(text, NULL, 10);
    }
    /* Round down: threads that outrun the quota are all stopped for the rest of the period. */
    return quota > 0 && period > 0 ? max64(quota / period, 1) : TMM_MAX_THREADS;
}

/* Every ancestor limits a group. In a container, only the mount itself may exist. */
static int64_t group_limit(const char *root, const char *mount, const char *group) {
    char folder[TEXT_BYTES];
    if (snprintf(folder, sizeof folder, "%s%s%s/", root, mount, group) >= TEXT_BYTES) {
        return TMM_MAX_THREADS;
    }
    char *const below_mount = folder + strlen(root) + strlen(mount);
    int64_t limit = TMM_MAX_THREADS;
    for (char *slash = strrchr(below_mount, '/'); slash; slash = strrchr(below_mount, '/')) {
        *slash = '\0';
        limit = min64(limit, folder_limit(folder));
    }
    return limit;
}

static bool names_cpu(char *controllers) {
    char *rest = NULL;
    for (char *name = strtok_r(controllers, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        if (strcmp(name, "cpu") == 0) return true;
    }
    return false;
}

int32_t tmm_quota_processors(const char *root) {
    char lines[TEXT_BYTES];
    if (!read_file(lines, root, "proc/self/cgroup")) return TMM_MAX_THREADS;
    int64_t limit = TMM_MAX_THREADS;
    char *rest = NULL;
    /* Each line is "number:controllers:group", with no controllers in version 2. */
    for (char *line = strtok_r(lines, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        if (*controllers == '\0') {
            limit = min64(limit, group_limit(root, "/sys/fs/cgroup", group));
        } else if (names_cpu(controllers)) {
            limit = min64(limit, group_limit(root, "/sys/fs/cgroup/cpu", group));
        }
    }
    return (int32_t)limit;
}
