/* A fixed pool of threads between two queues. No uid gets all of them, and no tenant all of its uid's. Compiling a
 * schema may take any time, so it gets fewer still. A free thread goes to the uid with the fewest, then to its tenant
 * with the fewest, and between equals round robin. */
#include "daemon/requests/workers.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

enum { WORKER_COUNT = 8 };

/* Threads in use, or the most that may be: by everyone, by one uid and by one of its tenants. */
typedef struct usage {
    int all, uid, tenant;
} usage;

static const usage MOST_THREADS = {WORKER_COUNT, 6, 3}, MOST_COMPILERS = {6, 4, 2};

typedef struct job {
    const lt_request *request;
    bool compiles;
} job;

struct lt_workers {
    const lt_served *served;
    lt_server *server;
    pthread_t threads[WORKER_COUNT];
    int thread_count;

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t changed;
    struct lt_request_queue given, done;
    job busy[WORKER_COUNT];
    int busy_count;
    uint64_t round; /* the latest work_round that has started */
    bool stopping;
};

/* As seen from the uid and tenant of `request`. */
static usage usage_of(const lt_workers *workers, const lt_request *request, bool only_compilers) {
    usage used = {0};
    for (const job *entry = workers->busy; entry < workers->busy + workers->busy_count; entry++) {
        if (only_compilers && !entry->compiles)
            continue;
        used.all++;
        used.uid += entry->request->uid == request->uid;
        used.tenant += entry->request->account == request->account;
    }
    return used;
}

static bool is_below(usage used, usage most) {
    return used.all < most.all && used.uid < most.uid && used.tenant < most.tenant;
}

/* NULL if there is nothing to do for now. */
static lt_request *start_next(lt_workers *workers) {
    lt_request *next = NULL, *request;
    int least_load = 0;
    STAILQ_FOREACH(request, &workers->given, queue_link) {
        usage used = usage_of(workers, request, false);
        int load = used.uid * WORKER_COUNT + used.tenant;
        bool goes_first = !next || load < least_load || (load == least_load && request->work_round < next->work_round);
        if (goes_first && is_below(used, MOST_THREADS) &&
            (!lt_request_compiles(request) || is_below(usage_of(workers, request, true), MOST_COMPILERS))) {
            least_load = load;
            next = request;
        }
    }
    if (next) {
        workers->round = LT_MAX(workers->round, next->work_round);
        STAILQ_REMOVE(&workers->given, next, lt_request, queue_link);
        workers->busy[workers->busy_count++] = (job){next, lt_request_compiles(next)};
    }
    return next;
}

static void finish(lt_workers *workers, lt_request *request) {
    job *entry = workers->busy;
    while (entry->request != request)
        entry++;
    *entry = workers->busy[--workers->busy_count];
    STAILQ_INSERT_TAIL(&workers->done, request, queue_link);
    lt_server_wake(workers->server);
    pthread_cond_signal(&workers->changed); /* a schema and a prompt may both have waited for this */
}

static void *work(void *context) {
    lt_workers *workers = context;
    pthread_setname_np(pthread_self(), "latentd-worker");
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        lt_request *request = start_next(workers);
        if (!request) {
            pthread_cond_wait(&workers->changed, &workers->lock);
            continue;
        }
        pthread_mutex_unlock(&workers->lock);
        if (!atomic_load_explicit(&request->is_closed, memory_order_relaxed))
            lt_request_prepare(request, workers->served);
        pthread_mutex_lock(&workers->lock);
        finish(workers, request);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

int lt_workers_start(const lt_served *served, lt_server *server, lt_workers **workers, lt_error *error) {
    lt_workers *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    *fresh = (lt_workers){
        .served = served,
        .server = server,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    STAILQ_INIT(&fresh->given);
    STAILQ_INIT(&fresh->done);
    for (; fresh->thread_count < WORKER_COUNT; fresh->thread_count++) {
        int number = pthread_create(&fresh->threads[fresh->thread_count], NULL, work, fresh);
        if (number) {
            lt_workers_free(fresh);
            return lt_fail(error, -number, "cannot start a worker thread: %s", strerror(number));
        }
    }
    *workers = fresh;
    return 0;
}

void lt_workers_free(lt_workers *workers) {
    if (!workers)
        return;
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_broadcast(&workers->changed);
    for (int i = 0; i < workers->thread_count; i++)
        pthread_join(workers->threads[i], NULL);
    free(workers);
}

void lt_workers_give(lt_workers *workers, lt_request *request) {
    pthread_mutex_lock(&workers->lock);
    request->work_round = workers->round;
    const lt_request *earlier;
    STAILQ_FOREACH(earlier, &workers->given, queue_link) {
        if (earlier->account == request->account)
            request->work_round = LT_MAX(request->work_round, earlier->work_round + 1);
    }
    STAILQ_INSERT_TAIL(&workers->given, request, queue_link);
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->changed);
}

lt_request *lt_workers_take(lt_workers *workers) {
    pthread_mutex_lock(&workers->lock);
    lt_request *request = STAILQ_FIRST(&workers->done);
    if (request)
        STAILQ_REMOVE_HEAD(&workers->done, queue_link);
    pthread_mutex_unlock(&workers->lock);
    return request;
}
