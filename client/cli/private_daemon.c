#include "client/cli/private_daemon.h"

#include "base/integer.h"
#include "client/cli/signals.h"
#include "client/common/connection.h"
#include "client/common/terminal.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 32, LOG_TAIL_BYTES = 4096 };
enum { POLL_MS = 20, EXIT_PATIENCE_MS = 1000, STOP_PATIENCE_MS = 5000 };

/* These are static so that the handler of a fatal signal can reach them. */
static volatile sig_atomic_t daemon_pid;
static char folder[PATH_MAX], socket_path[PATH_MAX + 8];

static int log_fd = -1;
static int wait_status;
static bool ended_by_itself;

static bool reap(int patience_ms) {
    for (int waited_ms = 0; daemon_pid > 0; waited_ms += POLL_MS) {
        if (waitpid(daemon_pid, &wait_status, WNOHANG) != 0)
            daemon_pid = 0;
        else if (waited_ms >= patience_ms)
            return false;
        else
            poll(NULL, 0, POLL_MS);
    }
    return true;
}

static void remove_socket(void) {
    if (!folder[0])
        return;
    unlink(socket_path);
    rmdir(folder);
    folder[0] = '\0';
}

void lt_private_daemon_stop(void) {
    if (daemon_pid > 0)
        kill(daemon_pid, SIGTERM);
    if (!reap(STOP_PATIENCE_MS)) {
        kill(daemon_pid, SIGKILL);
        reap(STOP_PATIENCE_MS);
    }
    remove_socket();
}

static bool has_ended(int patience_ms) {
    ended_by_itself = ended_by_itself || (daemon_pid > 0 && reap(patience_ms));
    return ended_by_itself;
}

static void show_log_tail(void) {
    struct stat facts;
    char tail[LOG_TAIL_BYTES];
    off_t from = fstat(log_fd, &facts) == 0 ? LT_MAX(facts.st_size - LOG_TAIL_BYTES, 0) : 0;
    ssize_t size = pread(log_fd, tail, sizeof tail, from);
    if (size <= 0)
        return;
    const char *cut_line_end = from > 0 ? memchr(tail, '\n', (size_t)size - 1) : NULL;
    const char *start = cut_line_end ? cut_line_end + 1 : tail;
    lt_write_harmless(stderr, start, (size_t)(tail + size - start));
}

void lt_private_daemon_explain_end(void) {
    if (!has_ended(EXIT_PATIENCE_MS))
        return;
    lt_progress_clear();
    show_log_tail();
    if (WIFSIGNALED(wait_status))
        lt_complain("latentd was ended by a signal: %s", strsignal(WTERMSIG(wait_status)));
    else
        lt_complain("latentd ended with status %d", WEXITSTATUS(wait_status));
}

/* The latentd of the same build or installation, else the one on PATH. */
static void find_program(char program[PATH_MAX]) {
    char own[PATH_MAX] = "";
    const char *slash = readlink("/proc/self/exe", own, sizeof own - 1) > 0 ? strrchr(own, '/') : NULL;
    if (!slash || snprintf(program, PATH_MAX, "%.*s/latentd", (int)(slash - own), own) >= PATH_MAX ||
        access(program, X_OK) < 0)
        snprintf(program, PATH_MAX, "latentd");
}

static _Noreturn void become_daemon(const char *const *arguments, pid_t parent, const sigset_t *mask) {
    /* If this process runs in a systemd service, the daemon must not inherit that service's variables. */
    static const char *const service_variables[] = {"NOTIFY_SOCKET", "WATCHDOG_USEC", "LISTEN_FDS", "JOURNAL_STREAM"};
    for (size_t i = 0; i < LT_COUNT(service_variables); i++)
        unsetenv(service_variables[i]);
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(1);
    dup2(log_fd, STDOUT_FILENO);
    dup2(log_fd, STDERR_FILENO);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    sigprocmask(SIG_SETMASK, mask, NULL);
    execvp(arguments[0], (char *const *)arguments);
    dprintf(STDERR_FILENO, "cannot run latentd, which should be beside latent or on PATH: %s\n", strerror(errno));
    _exit(127);
}

static bool make_folder(void) {
    const char *temporary = getenv("TMPDIR");
    temporary = temporary && temporary[0] ? temporary : "/tmp";
    snprintf(folder, sizeof folder, "%s/latent-XXXXXX", temporary);
    if (!mkdtemp(folder)) {
        lt_complain("cannot create a folder in %s: %s", temporary, strerror(errno));
        folder[0] = '\0';
        return false;
    }
    snprintf(socket_path, sizeof socket_path, "%s/socket", folder);
    return true;
}

static bool spawn(const char *const *flags) {
    char program[PATH_MAX];
    find_program(program);
    /* The empty configuration keeps the system daemon's settings out. */
    const char *arguments[MAX_ARGUMENTS] = {program, "--config", "/dev/null", "--socket", socket_path};
    for (size_t count = 5; *flags; count++) {
        assert(count + 1 < MAX_ARGUMENTS);
        arguments[count] = *flags++;
    }

    /* Signals are blocked until the folder and the child's pid are recorded for the cleanup handler. */
    sigset_t all, usual;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &usual);
    lt_signals_add_cleanup(lt_private_daemon_stop);
    if (make_folder()) {
        pid_t parent = getpid();
        log_fd = memfd_create("latentd-log", MFD_CLOEXEC);
        pid_t child = log_fd < 0 ? -1 : fork();
        if (child == 0)
            become_daemon(arguments, parent, &usual);
        if (child < 0)
            lt_complain("cannot start latentd: %s", strerror(errno));
        daemon_pid = LT_MAX(child, 0);
    }
    sigprocmask(SIG_SETMASK, &usual, NULL);
    return daemon_pid > 0;
}

static int connect_when_listening(latent_client **client, latent_error *error) {
    const latent_options options = {.size = sizeof options, .socket_path = socket_path, .timeout_ms = -1};
    int result;
    while ((result = latent_connect(&options, client, error)) == -ECONNREFUSED && !has_ended(POLL_MS))
        lt_progress_show("starting latentd");
    return result;
}

latent_client *lt_private_daemon_start(const char *const *flags) {
    if (!spawn(flags))
        return NULL;
    latent_client *client = NULL;
    latent_error error;
    int result = connect_when_listening(&client, &error);
    if (result == 0) {
        /* No other client will connect, so the socket is removed now, and not even SIGKILL can leave it behind. */
        remove_socket();
        result = lt_cli_wait_until_ready(client, &error);
    }
    if (result == 0)
        return client;
    if (has_ended(STOP_PATIENCE_MS))
        lt_private_daemon_explain_end();
    else
        lt_complain("%s", error.message);
    latent_close(client);
    return NULL;
}
