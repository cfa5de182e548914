/* NCCL's initialisation and its registration of a window cannot be interrupted, and hang on some ranks when they fail
 * on others. So each attempt runs in a thread that can be left behind, while the ranks compare their states over their
 * sockets. They all see the same states, and so make the same decisions. */
#include "kernels/comm/nccl_connect.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "kernels/comm/links.h"

/* NCCL takes other protocols and algorithms for a large message than for a small one, so both are tried. */
enum { SMALL_COUNT = 1 << 10, LARGE_COUNT = 1 << 20 };

enum { POLL_US = 2000, ABORT_TIMEOUT_MS = 3000 };

/* ---- One rank's attempt ---- */

typedef enum phase { FAILED, INITIALISING, REDUCING, CONNECTED } phase;

typedef struct attempt {
    lt_nccl nccl;
    lt_nccl_device device;
    lt_nccl_id id;
    int32_t device_index, rank, ranks;
    void *memory; /* to be registered with `comm`, or NULL to make a communicator */
    size_t bytes;
    pthread_t thread;

    lt_nccl_comm *comm; /* these two are the thread's until `phase` is CONNECTED */
    lt_nccl_window *window;
    lt_error error; /* likewise, until it is FAILED */
    phase phase;    /* atomic, like the two flags */
    bool is_accepted, is_cancelled;
} attempt;

static int32_t addend(size_t index) {
    return (int32_t)(index % 1009) + 1;
}

static int check_all_reduce(attempt *a, size_t count) {
    int32_t *values = malloc(sizeof *values * count);
    if (!values)
        return lt_fail(&a->error, -ENOMEM, "out of memory");
    for (size_t i = 0; i < count; i++)
        values[i] = (a->rank + 1) * addend(i);
    int status = a->device.all_reduce(&a->nccl, a->comm, values, count, &a->is_cancelled, &a->error);
    for (size_t i = 0; i < count && status == 0; i++)
        if (values[i] != a->ranks * (a->ranks + 1) / 2 * addend(i))
            status = lt_fail(&a->error, -EIO, "the first all-reduce gave a wrong sum");
    free(values);
    return status;
}

static int initialise_and_check(attempt *a) {
    lt_nccl_comm *comm = NULL;
    int status = a->device.select(a->device_index, &a->error);
    if (status == 0)
        status = lt_nccl_check(&a->nccl, a->nccl.comm_init_rank(&comm, a->ranks, a->id, a->rank), &a->error);
    if (status < 0)
        return status;
    a->comm = comm;
    __atomic_store_n(&a->phase, REDUCING, __ATOMIC_RELEASE);
    status = check_all_reduce(a, SMALL_COUNT);
    return status < 0 ? status : check_all_reduce(a, LARGE_COUNT);
}

/* The all-reduces are of zeros, and only show that NCCL's kernels end. trial.c checks their results. */
static int register_and_run(attempt *a) {
    int status = a->device.select(a->device_index, &a->error);
    if (status == 0)
        status = lt_nccl_check(
            &a->nccl, a->nccl.window_register(a->comm, a->memory, a->bytes, &a->window, LT_NCCL_SYMMETRIC_WINDOW),
            &a->error);
    if (status < 0)
        return status;
    __atomic_store_n(&a->phase, REDUCING, __ATOMIC_RELEASE);
    const size_t counts[] = {SMALL_COUNT, LARGE_COUNT};
    for (size_t i = 0; i < LT_COUNT(counts) && status == 0; i++)
        status =
            __atomic_load_n(&a->is_cancelled, __ATOMIC_ACQUIRE)
                ? -ECANCELED
                : a->device.all_reduce_in_place(&a->nccl, a->comm, a->memory, counts[i], &a->is_cancelled, &a->error);
    return status;
}

/* The thread frees an attempt that was cancelled, and its caller one that was accepted. */
static void *run_attempt(void *context) {
    attempt *a = context;
    int status = a->memory ? register_and_run(a) : initialise_and_check(a);
    __atomic_store_n(&a->phase, status < 0 ? FAILED : CONNECTED, __ATOMIC_RELEASE);
    while (!__atomic_load_n(&a->is_cancelled, __ATOMIC_ACQUIRE)) {
        if (__atomic_load_n(&a->is_accepted, __ATOMIC_ACQUIRE))
            return NULL;
        usleep(POLL_US);
    }
    /* After a failure NCCL's kernels may still use the window, which is then left to the abort. */
    if (a->window && status == 0)
        a->nccl.window_deregister(a->comm, a->window);
    if (a->comm)
        a->nccl.comm_abort(a->comm);
    free(a);
    return NULL;
}

static void accept_attempt(attempt *a, attempt *result) {
    __atomic_store_n(&a->is_accepted, true, __ATOMIC_RELEASE);
    pthread_join(a->thread, NULL);
    *result = *a;
    free(a);
}

/* Waits a little for the abort, which ends the communicator's kernels and frees its memory. */
static void cancel_attempt(attempt *a) {
    pthread_t thread = a->thread;
    __atomic_store_n(&a->is_cancelled, true, __ATOMIC_RELEASE);
    for (int64_t deadline_ms = lt_now_ms() + ABORT_TIMEOUT_MS; lt_now_ms() < deadline_ms; usleep(POLL_US))
        if (pthread_tryjoin_np(thread, NULL) == 0)
            return;
    pthread_detach(thread);
}

/* ---- All ranks together ---- */

/* What a rank tells the others before an attempt. */
typedef struct greeting {
    int32_t version;
    enum { NVLS_UNSET, NVLS_OFF, NVLS_DEMANDED } nvls;
    lt_nccl_id id; /* rank 0's */
} greeting;

/* What it tells them again and again during one. */
typedef struct rank_state {
    phase phase;
    lt_error error; /* if it has failed */
} rank_state;

typedef struct connector {
    lt_group *group;
    const lt_nccl_device *device;
    const lt_connect_log *log;
    lt_nccl *nccl;
    bool may_drop_nvls; /* some rank has left it to NCCL, and none demands it */
    bool has_failed;    /* NCCL itself has, and every rank knows */
} connector;

static void begin_stage(const connector *c, const char *name) {
    if (c->log->stage)
        c->log->stage(c->log->context, name);
}

static int exchange_greetings(connector *c, lt_nccl_id *id, lt_error *error) {
    lt_group *group = c->group;
    greeting all[LT_MAX_RANKS] = {0}, *own = &all[group->rank];
    const char *nvls = getenv("NCCL_NVLS_ENABLE");
    own->version = c->nccl->version;
    own->nvls = !nvls || !*nvls ? NVLS_UNSET : strcmp(nvls, "0") == 0 ? NVLS_OFF : NVLS_DEMANDED;
    int status = group->rank ? 0 : lt_nccl_check(c->nccl, c->nccl->get_unique_id(&own->id), error);
    if (status < 0 || (status = group->share(group, all, sizeof *all, error)) < 0)
        return status;
    bool is_unset = false, is_demanded = false;
    for (int32_t rank = 0; rank < group->ranks; rank++) {
        if (all[rank].version != all[0].version)
            return lt_fail(error, -EINVAL, "rank 0 has NCCL %s, but rank %d has %s; install the same on every host",
                           lt_nccl_version(all[0].version).text, rank, lt_nccl_version(all[rank].version).text);
        is_unset |= all[rank].nvls == NVLS_UNSET;
        is_demanded |= all[rank].nvls == NVLS_DEMANDED;
    }
    c->may_drop_nvls = is_unset && !is_demanded;
    *id = all[0].id;
    return 0;
}

/* `common` is the phase that every rank has reached, since `since_ms`. A rank that stays in it too long has failed. */
static rank_state own_state(const attempt *a, phase common, int64_t since_ms) {
    rank_state state = {.phase = __atomic_load_n(&a->phase, __ATOMIC_ACQUIRE)};
    int32_t timeout_ms =
        common == INITIALISING && !a->memory ? a->device.init_timeout_ms : a->device.all_reduce_timeout_ms;
    if (state.phase == FAILED) {
        state.error = a->error;
    } else if (state.phase == common && lt_now_ms() - since_ms >= timeout_ms) {
        state.phase = FAILED;
        lt_error_set(&state.error,
                     a->memory ? "its registration has not ended in %g s"
                     : common == INITIALISING
                         ? "ncclCommInitRank has not returned in %g s"
                         : "the first all-reduce has not ended in %g s; if PCIe ACS or an IOMMU blocks peer-to-peer "
                           "copies, turn that off or set NCCL_P2P_DISABLE=1",
                     timeout_ms / 1000.0);
    }
    return state;
}

static int await_all_ranks(connector *c, const attempt *a, lt_error *error) {
    lt_group *group = c->group;
    int64_t since_ms = lt_now_ms();
    for (phase common = INITIALISING; common != CONNECTED; usleep(POLL_US)) {
        rank_state all[LT_MAX_RANKS];
        all[group->rank] = own_state(a, common, since_ms);
        int status = group->share(group, all, sizeof *all, error);
        if (status < 0)
            return status;
        int32_t last = 0;
        for (int32_t rank = 1; rank < group->ranks; rank++)
            last = all[rank].phase < all[last].phase ? rank : last;
        if (all[last].phase == FAILED) {
            c->has_failed = true;
            return lt_fail(error, -EIO, "%s on rank %d: %.*s", a->memory ? "it failed" : "NCCL did not start", last,
                           (int)sizeof *error - 1, all[last].error.message);
        }
        if (common == INITIALISING && all[last].phase != INITIALISING && !a->memory) {
            begin_stage(c, "trying an all-reduce");
            since_ms = lt_now_ms();
        }
        common = all[last].phase;
    }
    return 0;
}

/* `job` has the attempt's id, or its communicator and memory, and gets its results. */
static int make_attempt(connector *c, attempt *job, lt_error *error) {
    attempt *a = malloc(sizeof *a);
    if (!a)
        return lt_fail(error, -ENOMEM, "out of memory");
    *a = *job;
    a->nccl = *c->nccl;
    a->device = *c->device;
    a->device_index = c->group->backend->options.device_index;
    a->rank = c->group->rank;
    a->ranks = c->group->ranks;
    a->phase = INITIALISING;
    int number = pthread_create(&a->thread, NULL, run_attempt, a);
    if (number) {
        free(a);
        return lt_fail(error, -number, "cannot start a thread: %s", strerror(number));
    }
    int status = await_all_ranks(c, a, error);
    if (status < 0)
        cancel_attempt(a);
    else
        accept_attempt(a, job);
    return status;
}

static int try_to_connect(connector *c, lt_nccl_comm **comm, lt_error *error) {
    attempt job = {0};
    int status = exchange_greetings(c, &job.id, error);
    if (status == 0 && (status = make_attempt(c, &job, error)) == 0)
        *comm = job.comm;
    return status;
}

int lt_nccl_connect(lt_group *group, const lt_nccl_device *device, const lt_connect_log *log, lt_nccl *nccl,
                    lt_nccl_comm **comm, lt_error *error) {
    connector c = {.group = group, .device = device, .log = log, .nccl = nccl};
    char line[sizeof *error + 128];
    snprintf(line, sizeof line, "starting NCCL %s", lt_nccl_version(nccl->version).text);
    begin_stage(&c, line);
    int status = try_to_connect(&c, comm, error);
    if (!c.has_failed || !c.may_drop_nvls)
        return status;
    snprintf(line, sizeof line, "trying again without NVLink SHARP, as NCCL_NVLS_ENABLE=0 would from the start: %s",
             error->message);
    if (log->line && group->rank == 0)
        log->line(log->context, line);
    begin_stage(&c, "starting NCCL without NVLS");
    status = lt_nccl_reload_without_nvls(nccl, error);
    return status < 0 ? status : try_to_connect(&c, comm, error);
}

/* ---- Symmetric memory ---- */

void lt_nccl_log_no_window(const lt_group *group, const lt_connect_log *log, const char *reason) {
    char line[sizeof(lt_error) + 64];
    snprintf(line, sizeof line, "symmetric memory: not used, since %s", reason);
    if (log->line && group->rank == 0)
        log->line(log->context, line);
}

/* Ranks of other hosts reach rank 0 over TCP. */
static bool is_on_first_host(lt_group *group) {
    int domain = AF_UNIX;
    if (group->rank)
        getsockopt(lt_links_of(group)->sockets[0], SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    return domain == AF_UNIX;
}

/* Why no window is to be asked for, or NULL. All ranks get the same answer. */
static const char *object_to_window(lt_group *group, const lt_nccl *nccl) {
    const char *setting = getenv("NCCL_WIN_ENABLE");
    if (!lt_holds_everywhere(group, nccl->window_register))
        return "it needs NCCL 2.27 or later";
    if (!lt_holds_everywhere(group, !setting || strcmp(setting, "0") != 0))
        return "NCCL_WIN_ENABLE is 0";
    return lt_holds_everywhere(group, is_on_first_host(group)) ? NULL : "there are several hosts";
}

int lt_nccl_register(lt_group *group, const lt_nccl_device *device, const lt_connect_log *log, lt_nccl *nccl,
                     lt_nccl_comm **comm, void *memory, size_t bytes, lt_nccl_window **window, lt_error *error) {
    *window = NULL;
    const char *objection = object_to_window(group, nccl);
    int status = group->check(group, error);
    if (status == 0 && objection)
        lt_nccl_log_no_window(group, log, objection);
    if (status < 0 || objection)
        return status;

    connector c = {.group = group, .device = device, .log = log, .nccl = nccl};
    attempt job = {.comm = *comm, .memory = memory, .bytes = bytes};
    begin_stage(&c, "trying symmetric memory");
    *comm = NULL;
    status = make_attempt(&c, &job, error);
    if (c.has_failed) {
        lt_nccl_log_no_window(group, log, error->message);
        return lt_nccl_connect(group, device, log, nccl, comm, error);
    }
    if (status < 0)
        return status;
    *comm = job.comm;
    if (lt_holds_everywhere(group, job.window)) {
        *window = job.window;
        return 0;
    }
    lt_nccl_log_no_window(group, log, "NCCL does not offer it on these GPUs");
    return job.window ? lt_nccl_check(nccl, nccl->window_deregister(*comm, job.window), error) : 0;
}
