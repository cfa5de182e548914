#include "hub/http.h"

#include "base/clock.h"
#include "base/integer.h"
#include "base/version.h"

#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_URL_BYTES = 8192, MAX_REDIRECTS = 10, RECEIVE_BUFFER_BYTES = 512 << 10 };
enum { CONNECT_SECONDS = 20, STALL_SECONDS = 120, MAX_WAIT_SECONDS = 1 << 24 };
enum { FIRST_PAUSE_MS = 250, MAX_DOUBLINGS = 7, NAP_MS = 50, NOTE_INTERVAL_MS = 10000 };

/* A hub that has never answered is more likely a wrong address or no network than an outage. */
enum { FIRST_CONTACT_SECONDS = 30 };

void lt_hub_note(lt_hub *hub, const char *format, ...) {
    char line[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    pthread_mutex_lock(&hub->output_lock);
    hub->note(line);
    pthread_mutex_unlock(&hub->output_lock);
}

typedef struct transfer {
    lt_hub *hub;
    lt_hub_request *request;
    int write_result;
    char url[MAX_URL_BYTES], detail[CURL_ERROR_SIZE];
} transfer;

static size_t on_bytes(char *bytes, size_t size, size_t count, void *context) {
    transfer *job = context;
    job->write_result = job->request->write(job->request->context, bytes, size * count);
    return job->write_result < 0 ? 0 : size * count;
}

static int on_tick(void *context, curl_off_t down_total, curl_off_t down, curl_off_t up_total, curl_off_t up) {
    (void)down_total, (void)down, (void)up_total, (void)up;
    return ((transfer *)context)->hub->cancelled;
}

/* Of the last response; empty if it has none. Valid until the next call. */
static const char *header(CURL *curl, const char *name, size_t index) {
    struct curl_header *found;
    return curl_easy_header(curl, name, index, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

/* Only the query of the Link header is kept, so that the token goes to the user's endpoint and nowhere else. */
static void read_next_page(CURL *curl, lt_hub_request *request) {
    const char *link = header(curl, "Link", 0), *relation = strstr(link, "rel=\"next\"");
    const char *query = relation ? memrchr(link, '?', (size_t)(relation - link)) : NULL;
    snprintf(request->next_query, sizeof request->next_query, "%.*s", query ? (int)strcspn(query, ">") : 0,
             query ? query : "");
}

/* The parameter `name`, such as "t=", of the RateLimit item that starts at `item`; -1 if it has none. */
static int64_t limit_parameter(const char *item, const char *name) {
    for (const char *at = item; *(at += strcspn(at, ";,")) == ';';) {
        at += 1 + strspn(at + 1, " ");
        if (strncmp(at, name, strlen(name)) == 0)
            return strtoll(at + strlen(name), NULL, 10);
    }
    return -1;
}

/* The longer of Retry-After and the time until each spent quota is renewed, as in `RateLimit: "api";r=0;t=55`. */
static int64_t seconds_to_wait(CURL *curl) {
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
    const char *items;
    for (size_t i = 0; *(items = header(curl, "RateLimit", i)); i++)
        for (const char *item = items; item; item = strchr(item + 1, ','))
            if (limit_parameter(item + 1, "r=") == 0)
                seconds = LT_MAX(seconds, limit_parameter(item + 1, "t="));
    return LT_MIN(LT_MAX(seconds, 0), MAX_WAIT_SECONDS);
}

static bool is_permanent(CURLcode code) {
    return code == CURLE_UNSUPPORTED_PROTOCOL || code == CURLE_URL_MALFORMAT || code == CURLE_TOO_MANY_REDIRECTS ||
           code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
}

static int explain(CURL *curl, CURLcode code, long status, const transfer *job, lt_error *error) {
    if (code == CURLE_ABORTED_BY_CALLBACK)
        return lt_fail(error, -ECANCELED, "cancelled");
    if (status == 401 || status == 403)
        return lt_fail(error, -EACCES, "no access (HTTP %ld): check the name; a private or gated model needs HF_TOKEN",
                       status);
    if (status == 404 && strcmp(header(curl, "X-Error-Code", 0), "RevisionNotFound") == 0)
        return lt_fail(error, -ENOENT, "it has no such branch, tag or commit");
    if (status == 404)
        return lt_fail(error, -ENOENT, "not found (HTTP 404) at %s", job->url);
    if (status == 429)
        return lt_fail(error, -EAGAIN, "the hub's rate limit is reached (HTTP 429)");
    if (status == 416 || (code == CURLE_RANGE_ERROR && status < 400))
        return lt_fail(error, -ERANGE, "%s cannot be resumed", job->url);
    if (status >= 400)
        return lt_fail(error, status == 408 || status >= 500 ? -EAGAIN : -EIO, "HTTP %ld from %s", status, job->url);
    return lt_fail(error, is_permanent(code) ? -EIO : -EAGAIN, "%s (%s)",
                   job->detail[0] ? job->detail : curl_easy_strerror(code), job->url);
}

static void configure(CURL *curl, transfer *job) {
    curl_easy_setopt(curl, CURLOPT_URL, job->url);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "latent/" LT_VERSION);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)job->request->offset);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, job->detail);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, job);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, job);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    const char *token = getenv("HF_TOKEN");
    if (token && token[0]) { /* libcurl withholds it from the other hosts that a redirect names */
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token);
    }
}

int lt_hub_get(lt_hub *hub, const char *path, lt_hub_request *request, lt_error *error) {
    const char *endpoint = getenv("HF_ENDPOINT");
    if (!endpoint || !endpoint[0])
        endpoint = "https://huggingface.co";
    transfer job = {.hub = hub, .request = request};
    snprintf(job.url, sizeof job.url, "%s%s%s", endpoint, endpoint[strlen(endpoint) - 1] == '/' ? "" : "/", path);
    CURL *curl = curl_easy_init();
    if (!curl)
        return lt_fail(error, -ENOMEM, "cannot start libcurl");
    configure(curl, &job);
    CURLcode code = curl_easy_perform(curl);
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    if (status)
        hub->has_answered = true;
    read_next_page(curl, request);
    request->wait_seconds = status >= 400 ? seconds_to_wait(curl) : 0;
    int result = 0;
    if (job.write_result < 0)
        result = lt_fail(error, job.write_result, "%s", strerror(-job.write_result));
    else if (code != CURLE_OK || status >= 400)
        result = explain(curl, code, status, &job, error);
    curl_easy_cleanup(curl);
    return result;
}

int lt_hub_await_retry(lt_hub *hub, lt_hub_backoff *backoff, const lt_hub_request *failed, lt_error *error) {
    int64_t now_ms = lt_now_ms();
    if (backoff->failures == 0)
        backoff->began_ms = now_ms;
    int64_t allowed_seconds =
        hub->has_answered ? hub->retry_seconds : LT_MIN(hub->retry_seconds, FIRST_CONTACT_SECONDS);
    int64_t left_ms = backoff->began_ms + 1000 * allowed_seconds - now_ms, asked_ms = 1000 * failed->wait_seconds;
    if (asked_ms > 0 && asked_ms > left_ms)
        return lt_fail(error, -EAGAIN, "%s, and it asks for a wait of %" PRId64 " s", error->message,
                       failed->wait_seconds);
    if (left_ms <= 0)
        return lt_fail(error, -EAGAIN, "%s; gave up after %" PRId64 " s", error->message, allowed_seconds);

    int64_t growing_ms = (int64_t)FIRST_PAUSE_MS << LT_MIN(backoff->failures, MAX_DOUBLINGS);
    int64_t pause_ms = LT_MAX(asked_ms, LT_MIN(growing_ms, left_ms)), quiet_until_ms = hub->quiet_until_ms;
    backoff->failures++;
    if (pause_ms >= 1000 && now_ms >= quiet_until_ms &&
        atomic_compare_exchange_strong(&hub->quiet_until_ms, &quiet_until_ms, now_ms + NOTE_INTERVAL_MS))
        lt_hub_note(hub, "%s; trying again in %" PRId64 " s", error->message, pause_ms / 1000);
    while (!hub->cancelled && lt_now_ms() <= now_ms + pause_ms)
        usleep(1000 * NAP_MS);
    return hub->cancelled ? lt_fail(error, -ECANCELED, "cancelled") : 0;
}
