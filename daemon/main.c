/* latentd: the process, its signals and what it inherits from systemd. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/version.h"
#include "daemon/engine/fabric.h"
#include "daemon/log.h"
#include "daemon/ranks/follower.h"
#include "daemon/ranks/host.h"
#include "daemon/ranks/network.h"
#include "daemon/ranks/process.h"
#include "daemon/service.h"
#include "daemon/tiers/folder.h"

enum { EXIT_WRONG_CALL = 2 };

/* Threads inherit the mask, so this comes before any is started. So do the other ranks, which a signal to the whole
 * unit or terminal must not end before the requests have drained. */
static int open_stop_signals(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
}

/* Each client takes a descriptor, and the usual soft limit is 1,024. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static int run(const lt_config *config, lt_fd_store *store, int listen_fd, int stop_fd) {
    if (config->host_index > 0)
        return lt_join_coordinator(config, store, stop_fd);
    lt_error error;
    int status = lt_has_other_ranks(config) ? lt_set_nccl_defaults(config, &error) : 0;
    if (status < 0) {
        lt_log(LOG_ERR, "%s", error.message);
        return status;
    }
    lt_set_nccl_host_id(config, 0);
    return lt_serve(config, store, listen_fd, stop_fd);
}

static int serve(const lt_config *config) {
    int stop_fd = open_stop_signals();
    if (stop_fd < 0) {
        lt_log(LOG_ERR, "cannot watch for signals: %m");
        return EXIT_FAILURE;
    }
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* a limit on the size of files is only a full disk */
    raise_descriptor_limit();
    int listen_fd;
    lt_fd_store *store;
    lt_error error;
    /* The folder stays claimed until the process ends. */
    if ((*config->kv_disk && lt_kv_disk_claim(config, &error) < 0) ||
        lt_fd_store_open(config, &listen_fd, &store, &error) < 0) {
        lt_log(LOG_ERR, "%s", error.message);
        return EXIT_FAILURE;
    }
    int status = run(config, store, listen_fd, stop_fd);
    if (status == -ETIMEDOUT)
        _exit(EXIT_FAILURE);
    lt_fd_store_close(store, status == 0);
    return status < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    lt_run_fabric_probe(argc, argv);
    lt_log_init();
    if (lt_is_rank_process(argc, argv))
        return lt_run_worker_rank() < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
    lt_config config;
    lt_error error;
    if (lt_config_read(argc, argv, &config, &error) < 0) {
        lt_log(LOG_ERR, "%s (see latentd --help)", error.message);
        return EXIT_WRONG_CALL;
    }
    if (config.action == LT_ACTION_SERVE)
        return serve(&config);
    if (config.action == LT_ACTION_HELP)
        lt_config_print_help(stdout);
    else
        puts("latentd " LT_VERSION);
    return EXIT_SUCCESS;
}
