/* A fixed pool of threads between two queues. No uid gets all of them, and the uid with the fewest goes first.
 * Schemas get fewer still, since a gateway's tenants are one uid and a slow schema must not hold up their prompts. */
#include "daemon/requests/workers.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

enum { WORKER_COUNT = 4, COMPILERS_OF_UID = WORKER_COUNT - 2, COMPILERS = WORKER_COUNT - 1 };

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
    bool stopping;
};

static int threads_of(const lt_workers *workers, uid_t uid) {
    int count = 0;
    for (int i = 0; i < workers->busy_count; i++)
        count += workers->busy[i].request->uid == uid;
    return count;
}

static bool may_compile(const lt_workers *workers, uid_t uid) {
    int all = 0, own = 0;
    for (int i = 0; i < workers->busy_count; i++) {
        all += workers->busy[i].compiles;
        own += workers->busy[i].compiles && workers->busy[i].request->uid == uid;
    }
    return all < COMPILERS && own < COMPILERS_OF_UID;
}

/* NULL if there is nothing to do for now. */
static lt_request *start_next(lt_workers *workers) {
    lt_request *next = NULL;
    int fewest = WORKER_COUNT - 1;
    for (lt_request *request = STAILQ_FIRST(&workers->given); request && fewest > 0;
         request = STAILQ_NEXT(request, queue_link)) {
        int threads = threads_of(workers, request->uid);
        if (threads < fewest && (!lt_request_compiles(request) || may_compile(workers, request->uid))) {
            fewest = threads;
            next = request;
        }
    }
    if (next) {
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
