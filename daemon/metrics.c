/* Times are taken where the daemon meets its clients, so they include tokenizing and queueing. */
#include "daemon/metrics.h"

#include "base/clock.h"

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
        lt_histogram_observe(&metrics->first_token, waited, 1);
        lt_histogram_observe(&metrics->later_tokens, 0, tokens - 1);
    } else {
        lt_histogram_observe(&metrics->later_tokens, waited / tokens, tokens);
    }
    metrics->generated_tokens += tokens;
    request->noted_tokens = request->sent_tokens;
    request->noted_seconds = now;
}
