#include "daemon/engine/fabric.h"

#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/backend.h"

#define PROBE_NAME "latentd-probe"

enum { EXIT_PENDING = 3 };

bool lt_fabric_is_pending(int device_index) {
    char index[16];
    snprintf(index, sizeof index, "%d", device_index);
    pid_t pid;
    int status = 0;
    return posix_spawn(&pid, "/proc/self/exe", NULL, NULL, (char *[]){PROBE_NAME, index, NULL}, environ) == 0 &&
           waitpid(pid, &status, 0) == pid && WIFEXITED(status) && WEXITSTATUS(status) == EXIT_PENDING;
}

void lt_run_fabric_probe(int argc, char **argv) {
    if (argc != 2 || strcmp(argv[0], PROBE_NAME) != 0)
        return;
    const lt_backend_options options = {.device_index = (int32_t)strtol(argv[1], NULL, 10)};
    lt_backend *backend;
    lt_error error;
    _exit(lt_cuda_open(&options, &backend, &error) == -EAGAIN ? EXIT_PENDING : EXIT_SUCCESS);
}
