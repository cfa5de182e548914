#include "base/host_memory.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/paths.h"

static uint64_t physical_memory(void) {
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize();
}

/* Copies what follows `key` in the first line of a file that starts with it. Empty if there is none. */
static lt_path value_in(const char *folder, const char *name, const char *key) {
    lt_path value = {0};
    FILE *file = fopen(lt_path_in(folder, name).text, "re");
    for (char line[PATH_MAX]; file && !value.text[0] && fgets(line, sizeof line, file);)
        if (strncmp(line, key, strlen(key)) == 0)
            sscanf(line + strlen(key), " %4095[^\n]", value.text);
    if (file)
        fclose(file);
    return value;
}

uint64_t lt_available_host_memory(void) {
    lt_path kibibytes = value_in("/proc", "meminfo", "MemAvailable:"); /* may be hidden from a confined service */
    return kibibytes.text[0] ? strtoull(kibibytes.text, NULL, 10) * 1024 : physical_memory();
}

static uint64_t cgroup_limit(const char *folder, const char *name) {
    lt_path bytes = value_in(folder, name, "");
    return isdigit((unsigned char)bytes.text[0]) ? strtoull(bytes.text, NULL, 10) : UINT64_MAX;
}

uint64_t lt_host_memory_limit(const char *root) {
    uint64_t limit = physical_memory();
    lt_path top = lt_path_in(root, "sys/fs/cgroup");
    lt_path folder = lt_path_in(top.text, value_in(root, "proc/self/cgroup", "0::").text);
    for (char *end = folder.text + strlen(folder.text); end && end >= folder.text + strlen(top.text);
         end = strrchr(folder.text, '/')) {
        *end = '\0';
        uint64_t most = cgroup_limit(folder.text, "memory.max"), high = cgroup_limit(folder.text, "memory.high");
        limit = LT_MIN(limit, LT_MIN(most, high));
    }
    return limit;
}
