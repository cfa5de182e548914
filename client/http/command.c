/* `latent http`: the gateway's settings, its start and its stop. */
#include "base/integer.h"
#include "client/common/arguments.h"
#include "client/common/commands.h"
#include "client/common/terminal.h"
#include "client/http/body.h"
#include "client/http/listener.h"
#include "client/http/server.h"
#include "client/lib/connect.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

enum { LEAST_KEEP_ALIVE_MS = 10, DRAIN_POLL_NS = 20 * 1000 * 1000 };

/* In multiples of --max-body, or of its default if that is more: one parsed body, and all requests' memory. */
enum { DEFAULT_BODY_MIB = 16, BODIES_PER_TREE = 8, BODIES_IN_MEMORY = 64 };

/* The path of the unit's credential `api-keys`, or NULL if it has none. */
static const char *find_credential(char path[PATH_MAX]) {
    const char *credentials = getenv("CREDENTIALS_DIRECTORY");
    if (!credentials)
        return NULL;
    snprintf(path, PATH_MAX, "%s/api-keys", credentials);
    return access(path, F_OK) == 0 || errno != ENOENT ? path : NULL;
}

static void reload_keys(lt_gateway *gateway, const char *path) {
    lt_error error;
    if (!path)
        lt_complain("there is no file of API keys to read again");
    else if (lt_keys_read(path, &gateway->keys, &error) < 0)
        lt_complain("the API keys stay as they were: %s", error.message);
    else
        lt_complain("read %s again; API keys: %zu", path, gateway->keys.count);
}

/* SIGHUP reloads the keys, unless it comes from the closing of the gateway's terminal. */
static void wait_for_stop(lt_gateway *gateway, const char *keys_path, const sigset_t *signals) {
    bool had_terminal = isatty(STDERR_FILENO);
    for (int received; sigwait(signals, &received) == 0 && received == SIGHUP && had_terminal == isatty(STDERR_FILENO);)
        reload_keys(gateway, keys_path);
}

/* Each connection takes a second descriptor, for the daemon. */
static void allow_many_descriptors(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

/* A second signal ends the wait. */
static void drain(const lt_gateway *gateway, const sigset_t *signals, double seconds) {
    for (double end = lt_cli_seconds() + seconds; gateway->metrics.active_requests > 0 && lt_cli_seconds() < end;)
        if (sigtimedwait(signals, NULL, &(struct timespec){0, DRAIN_POLL_NS}) > 0)
            return;
}

static int serve(lt_gateway *gateway, const lt_http_listener *listener, const char *keys_path, double drain_seconds) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    signal(SIGPIPE, SIG_IGN);
    allow_many_descriptors();
    lt_body_tune_malloc();
    gateway->listens_on_unix_socket = listener->is_unix;
    struct MHD_Daemon *server = lt_http_start(gateway, listener->fd);
    if (!server) {
        lt_complain("cannot serve on %s: %s", listener->name, strerror(errno));
        return LT_CLI_FAILED;
    }
    if (!listener->is_local && !gateway->has_keys)
        lt_complain("anyone on another host who can reach this address may use the model; see --api-keys");
    lt_complain("listening on %s; API keys: %zu", listener->name, gateway->keys.count);
    sd_notify(false, "READY=1");

    wait_for_stop(gateway, keys_path, &signals);
    sigdelset(&signals, SIGHUP);
    sd_notify(false, "STOPPING=1");
    gateway->is_stopping = true;
    lt_http_quiesce(server);
    drain(gateway, &signals, drain_seconds);
    lt_http_stop(server);
    return LT_CLI_OK;
}

static int run(lt_gateway *gateway, const char *keys_path, double drain_seconds) {
    lt_error error;
    lt_http_listener listener;
    char credential[PATH_MAX];
    keys_path = keys_path ? keys_path : find_credential(credential);
    gateway->has_keys = keys_path != NULL;
    /* Bad keys exit like a wrong call, after which the unit does not restart. */
    if (keys_path && lt_keys_read(keys_path, &gateway->keys, &error) < 0)
        return lt_cli_wrong_call("http", "%s", error.message);
    int result = lt_http_listen(gateway->address, &listener, &error);
    if (result == -EINVAL)
        return lt_cli_wrong_call("http", "%s", error.message);
    if (result < 0) {
        lt_complain("%s", error.message);
        return LT_CLI_FAILED;
    }
    int status = serve(gateway, &listener, keys_path, drain_seconds);
    lt_http_listener_close(&listener);
    return status;
}

/* Each option may be NULL. */
static int read_models(lt_http_models *models, const char *list, const char *name, const char *socket_path,
                       lt_error *error) {
    if (!list)
        return lt_http_models_add(models, name, lt_client_socket_path(&(latent_options){.socket_path = socket_path}),
                                  error);
    if (name || socket_path)
        return lt_fail(error, -EINVAL, "--models takes the place of --model-name and --socket");
    return lt_http_models_parse(models, list, error);
}

int lt_command_http(int argc, char **argv) {
    lt_gateway gateway = {
        .address = "127.0.0.1:8000", .keys.lock = PTHREAD_MUTEX_INITIALIZER, .metrics.lock = PTHREAD_MUTEX_INITIALIZER};
    const char *keys_path = NULL, *models = NULL, *model_name = NULL, *socket_path = NULL;
    int64_t body_mib = DEFAULT_BODY_MIB, connections = 4096;
    double drain_seconds = 30, keep_alive_seconds = 5;
    const lt_cli_option options[] = {
        {"listen", "ADDR:PORT", "or the path of a Unix socket (default 127.0.0.1:8000)", .text = &gateway.address},
        {"api-keys", "FILE", "admit only these keys, each a tenant; SIGHUP reads them again", .text = &keys_path},
        {"model-name", "NAME", "serve by this name alone (default: the folder's, and any other)", .text = &model_name},
        {"models", "NAME=SOCKET,...", "serve several daemons, by a request's model; * takes any other",
         .text = &models},
        {"operators", "CALLER,...", "who may see all tenants' metrics, as the log names them",
         .text = &gateway.operators},
        {"allow-origin", "ORIGIN", "let web pages from there call it; * for all", .text = &gateway.allowed_origin},
        {"allow-host", "NAME,...", "further names that clients may call it by; * for all",
         .text = &gateway.allowed_hosts},
        {"keep-alive", "SECONDS", "the longest silence of a stream (default 5)", .number = &keep_alive_seconds,
         .max = 3600},
        {"max-body", "MIB", "the largest request (default 16)", .integer = &body_mib, .min = 1, .max = 256},
        {"max-connections", "N", "open at once, half for one tenant (default 4096)", .integer = &connections, .min = 1,
         .max = 1 << 16},
        {"drain-timeout", "SECONDS", "how long requests may go on after SIGTERM (default 30)", .number = &drain_seconds,
         .max = 86400},
        LT_CLI_SOCKET_OPTION(&socket_path),
        {0},
    };
    const lt_cli_syntax syntax = {
        .description = "Serves OpenAI's Chat Completions, Completions and Responses, Anthropic's Messages, /tokenize,\n"
                       "/health and /metrics. A socket that systemd passes takes the place of --listen.",
        .options = options,
    };
    int status = lt_cli_parse(&syntax, argc, argv, NULL);
    if (status != LT_CLI_GO_ON)
        return status;
    gateway.max_body_bytes = (size_t)body_mib << 20;
    size_t unit = (size_t)LT_MAX(body_mib, DEFAULT_BODY_MIB) << 20;
    gateway.max_tree_bytes = BODIES_PER_TREE * unit;
    lt_http_quota_init(&gateway.quota, (size_t)connections, BODIES_IN_MEMORY * unit);
    gateway.keep_alive_ms = LT_MAX((int)(1000 * keep_alive_seconds), LEAST_KEEP_ALIVE_MS);
    lt_error error;
    status = read_models(&gateway.models, models, model_name, socket_path, &error) < 0
                 ? lt_cli_wrong_call("http", "%s", error.message)
                 : run(&gateway, keys_path, drain_seconds);
    lt_http_metrics_release(&gateway.metrics);
    lt_http_models_release(&gateway.models);
    lt_keys_release(&gateway.keys);
    return status;
}
