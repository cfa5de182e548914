/* Times are taken where the daemon meets its clients, so they include tokenizing and queueing. */
#include "daemon/metrics.h"

#include "base/clock.h"

const double lt_time_bounds[LT_TIME_BOUNDS] = {0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05,
                                               0.1,   0.25,  0.5,   1,     2.5,    5,    10,    30,    120};

static void observe(lt_time_histogram *histogram, double seconds, int32_t count) {
    int bucket = 0;
    while (bucket < LT_TIME_BOUNDS && seconds > lt_time_bounds[bucket])
        bucket++;
    histogram->counts[bucket] += count;
    histogram->seconds += seconds * count;
}

void lt_metrics_note_arrival(lt_metrics *metrics, lt_request *request) {
    metrics->requests++;
    request->noted_seconds = lt_now_seconds();
}

void lt_metrics_note_progress(lt_metrics *metrics, lt_request *request) {
    if (!request->noted_prompt) {
        request->noted_prompt = true;
        metrics->prompt_tokens += request->sequence->task.prompt_tokens;
        metrics->cached_tokens += request->cached_tokens;
    }
    int32_t tokens = request->sent_tokens - request->noted_tokens;
    if (tokens == 0)
        return;
    /* Tokens that come together, as accepted drafts do, divide the wait between them. */
    double now = lt_now_seconds(), waited = now - request->noted_seconds;
    if (request->noted_tokens == 0) {
        observe(&metrics->first_token, waited, 1);
        observe(&metrics->later_tokens, 0, tokens - 1);
    } else {
        observe(&metrics->later_tokens, waited / tokens, tokens);
    }
    metrics->generated_tokens += tokens;
    request->noted_tokens = request->sent_tokens;
    request->noted_seconds = now;
}
