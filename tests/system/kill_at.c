/* For LD_PRELOAD: kills the process just before its $KILL_AT-th rename or removal of a file. */
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void count_change(void) {
    static atomic_long changes;
    const char *limit = getenv("KILL_AT");
    if (limit && ++changes >= strtol(limit, NULL, 10))
        raise(SIGKILL);
}

int rename(const char *old, const char *new) {
    count_change();
    return renameat(AT_FDCWD, old, AT_FDCWD, new);
}

int unlink(const char *name) {
    count_change();
    return unlinkat(AT_FDCWD, name, 0);
}
