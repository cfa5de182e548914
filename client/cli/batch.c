/* `latent batch`: one loop over standard input, the daemon and standard output. It blocks on none of them alone, so a
 * slow writer does not hold back finished replies and a slow reader does not make the daemon see a stalled client. */
#include "base/integer.h"
#include "base/json_text.h"
#include "client/cli/batch_reply.h"
#include "client/common/arguments.h"
#include "client/common/commands.h"
#include "client/common/connection.h"
#include "client/common/lines.h"
#include "client/common/terminal.h"
#include "client/lib/request_json.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LINE_BYTES = 64 << 20, MAX_CONCURRENCY = 4096 };

/* No request is started while this much finished output waits, for an earlier request or for the reader. */
enum { MAX_WAITING_BYTES = 16 << 20 };

/* A request from when it is read until its line is written. */
typedef struct entry {
    struct batch *owner;
    struct entry *next;
    lt_batch_reply *reply; /* until it ends */
    char *line;            /* once it has ended */
    size_t line_size, written;
} entry;

typedef struct batch {
    latent_client *client;
    bool disconnected;
    size_t concurrency;
    lt_lines input;
    entry *first, *last; /* in input order */
    size_t waiting_bytes;
    size_t requests, failures;
    bool out_of_memory;
} batch;

static void end_entry(entry *item, char *line) {
    lt_batch_reply_free(item->reply);
    item->reply = NULL;
    item->line = line;
    item->line_size = line ? strlen(line) : 0;
    item->owner->waiting_bytes += item->line_size;
    item->owner->out_of_memory |= !line;
}

static void fail_entry(entry *item, const char *code, const char *message) {
    item->owner->failures++;
    end_entry(item, lt_batch_reply_failure(item->reply, code, message));
}

static int on_event(const latent_event *event, void *user) {
    entry *item = user;
    if (event->type == LATENT_EVENT_FINISH)
        end_entry(item, lt_batch_reply_success(item->reply, event));
    else if (event->type == LATENT_EVENT_ERROR)
        fail_entry(item, event->error->code, event->error->message);
    else
        lt_batch_reply_add(item->reply, event);
    return 0;
}

/* `result` and `problem` are those of lt_request_keys_read. */
static void submit(entry *item, const lt_request_keys *keys, int result, lt_error problem, size_t line_number) {
    latent_request *request = latent_request_new();
    latent_error error;
    latent_request_set_echo_prompt(request, true);
    if (result == 0)
        result = lt_request_json_fill_one(request, keys, &problem);
    if (result < 0) {
        lt_error_set(&problem, "line %zu: %s", line_number, problem.message);
        const char *code = result == -ENOMEM ? "out_of_memory" : result == -ENOTSUP ? "unsupported" : "invalid_request";
        fail_entry(item, code, problem.message);
    } else if (latent_submit(item->owner->client, request, on_event, item, NULL, &error) < 0) {
        fail_entry(item, error.code, error.message);
    }
    latent_request_free(request);
}

static void start_request(batch *job, const lt_line *line) {
    lt_error problem;
    json_t *json = lt_json_read((lt_string){line->text, line->size}, &problem);
    /* An integer id beyond 64 bits was parsed as a double, so it cannot be echoed exactly. */
    bool id_is_rounded = fabs(json_real_value(json_object_get(json, "id"))) >= 0x1p63;
    if (id_is_rounded)
        json_object_del(json, "id");
    lt_request_keys keys = {0};
    int result = json ? lt_request_keys_read(json, (lt_key_options){0}, &keys, &problem) : -EINVAL;
    entry *item = calloc(1, sizeof *item);
    if (!item || !(item->reply = lt_batch_reply_new(json_object_get(json, "id"), &keys))) {
        job->out_of_memory = true;
        lt_request_keys_release(&keys);
        json_decref(json);
        free(item);
        return;
    }
    item->owner = job;
    *(job->first ? &job->last->next : &job->first) = item;
    job->last = item;
    job->requests++;

    if (line->too_long) {
        lt_error_set(&problem, "line %zu is longer than %d MiB", line->number, MAX_LINE_BYTES >> 20);
        fail_entry(item, "too_large", problem.message);
    } else if (!json) {
        lt_error_set(&problem, "line %zu is not valid JSON: %s", line->number, problem.message);
        fail_entry(item, "invalid_request", problem.message);
    } else if (id_is_rounded) {
        lt_error_set(&problem, "line %zu: id does not fit 64 bits; write it as a string", line->number);
        fail_entry(item, "invalid_request", problem.message);
    } else {
        submit(item, &keys, result, problem, line->number);
    }
    lt_request_keys_release(&keys);
    json_decref(json);
}

static void drop_first(batch *job) {
    entry *item = job->first;
    job->first = item->next;
    job->waiting_bytes -= item->line_size;
    lt_batch_reply_free(item->reply);
    free(item->line);
    free(item);
}

/* A pipe that polls as writable takes PIPE_BUF bytes without blocking. */
static int write_some(batch *job) {
    entry *item = job->first;
    ssize_t size = write(STDOUT_FILENO, item->line + item->written, LT_MIN(item->line_size - item->written, PIPE_BUF));
    if (size < 0)
        return errno == EINTR || errno == EAGAIN ? 0 : -errno;
    item->written += (size_t)size;
    if (item->written == item->line_size)
        drop_first(job);
    return 0;
}

static bool has_room(const batch *job) {
    return latent_in_flight(job->client) < job->concurrency && job->waiting_bytes < MAX_WAITING_BYTES &&
           !job->out_of_memory;
}

static int serve(batch *job, lt_error *error) {
    for (;;) {
        for (lt_line line; has_room(job) && lt_lines_next(&job->input, &line);)
            start_request(job, &line);
        if (job->out_of_memory)
            return lt_fail(error, -ENOMEM, "out of memory");
        if (job->input.ended && !job->first)
            return 0;

        struct pollfd fds[] = {
            {has_room(job) && !job->input.ended ? STDIN_FILENO : -1, POLLIN, 0},
            {job->first && job->first->line ? STDOUT_FILENO : -1, POLLOUT, 0},
            {job->disconnected ? -1 : latent_fd(job->client), POLLIN, 0},
        };
        if (poll(fds, LT_COUNT(fds), -1) < 0 && errno != EINTR)
            return lt_fail(error, -EIO, "poll: %s", strerror(errno));
        int result;
        if (fds[0].revents && (result = lt_lines_read(&job->input)) < 0)
            return lt_fail(error, result, "cannot read standard input: %s", strerror(-result));
        if (fds[1].revents && job->first && (result = write_some(job)) < 0)
            return lt_fail(error, result, "cannot write to standard output: %s", strerror(-result));
        /* Without the daemon the loop goes on, so that every request still gets its line. */
        if (fds[2].revents && latent_dispatch(job->client, NULL) < 0)
            job->disconnected = true;
    }
}

int lt_command_batch(int argc, char **argv) {
    const char *socket_path = NULL;
    int64_t concurrency = 64;
    const lt_cli_option options[] = {
        {"concurrency", "N", "requests in flight (default 64)", .integer = &concurrency, .min = 1,
         .max = MAX_CONCURRENCY},
        LT_CLI_SOCKET_OPTION(&socket_path),
        {0},
    };
    const lt_cli_syntax syntax = {
        .description =
            "Reads one JSON request a line from standard input and writes one reply a line, in input order.\n"
            "The exit status is 1 if any request failed. For example:\n\n"
            "  {\"id\": 1, \"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}], \"max_tokens\": 64}",
        .options = options,
    };
    int status = lt_cli_parse(&syntax, argc, argv, NULL);
    if (status != LT_CLI_GO_ON)
        return status;

    batch job = {
        .client = lt_cli_connect_ready(socket_path),
        .concurrency = (size_t)concurrency,
        .input = {.fd = STDIN_FILENO, .max_line_bytes = MAX_LINE_BYTES},
    };
    if (!job.client)
        return LT_CLI_FAILED;
    lt_error error;
    int result = serve(&job, &error);
    if (result < 0)
        lt_complain("%s", error.message);
    else if (job.failures)
        lt_complain("%zu of %zu requests failed", job.failures, job.requests);
    latent_close(job.client);
    while (job.first)
        drop_first(&job);
    lt_lines_free(&job.input);
    return result < 0 || job.failures ? LT_CLI_FAILED : LT_CLI_OK;
}
