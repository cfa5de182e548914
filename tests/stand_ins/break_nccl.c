/* Preloaded into latentd, it makes the real NCCL's start fail on every rank but 0 until NVLS is turned off, by refusing
 * it a listening socket. Rank 0 is left waiting inside NCCL. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int listen(int fd, int n) {
    int domain = AF_UNIX;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    if (domain != AF_UNIX && strcmp(program_invocation_name, "latentd-rank") == 0 && !getenv("NCCL_NVLS_ENABLE")) {
        errno = EPERM;
        return -1;
    }
    return (int)syscall(SYS_listen, fd, n);
}
