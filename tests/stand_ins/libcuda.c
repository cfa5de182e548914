/* Stands in for libcuda.so.1 on a host whose Fabric Manager is ready once the file $FABRIC_READY exists. With
 * $KEEPS_ANSWER it repeats its first answer. It has no GPU. */
#include <stdlib.h>
#include <unistd.h>

enum { NO_DEVICE = 100, SYSTEM_NOT_READY = 802 };

int cuInit(unsigned flags) {
    (void)flags;
    static int answer;
    const char *path = getenv("FABRIC_READY");
    if (!answer || !getenv("KEEPS_ANSWER"))
        answer = path && access(path, F_OK) == 0 ? NO_DEVICE : SYSTEM_NOT_READY;
    return answer;
}
