#include "client/measure/bench_round.h"

#include "client/common/terminal.h"

#include <errno.h>
#include <stdlib.h>

typedef struct listener {
    struct round_state *state;
    lt_bench_stream *stream;
    latent_request *request;
} listener;

/* A round in progress. Its arrays are preallocated, so that timing a token costs one clock read and one store. */
typedef struct round_state {
    const lt_bench_load *load;
    listener *listeners;      /* [streams] */
    lt_bench_stream *streams; /* [streams] */
    double *times;            /* [streams][output_tokens], then [streams] of scratch */
    int32_t *prompt;          /* [input_tokens] */
    uint64_t cached_tokens;
    latent_error failure;
} round_state;

static int on_event(const latent_event *event, void *user) {
    listener *self = user;
    lt_bench_stream *stream = self->stream;
    if (event->type == LATENT_EVENT_TOKENS) {
        double now = lt_cli_seconds();
        for (size_t i = 0; i < event->token_count && stream->tokens < self->state->load->output_tokens; i++)
            stream->token_at[stream->tokens++] = now;
    } else if (event->type == LATENT_EVENT_FINISH) {
        self->state->cached_tokens += event->usage->cached_tokens;
        stream->drafted_tokens = event->usage->drafted_tokens;
        stream->accepted_tokens = event->usage->accepted_tokens;
    } else if (event->type == LATENT_EVENT_ERROR) {
        self->state->failure = *event->error;
    }
    return 0;
}

static void prepare(round_state *state, unsigned short random[3]) {
    const lt_bench_load *load = state->load;
    for (size_t i = 0; i < load->streams; i++) {
        for (size_t at = 0; at < load->input_tokens; at++)
            state->prompt[at] = (int32_t)(nrand48(random) % load->vocab_size);
        latent_request *request = latent_request_new();
        latent_request_set_tokens(request, state->prompt, load->input_tokens);
        latent_request_set_max_tokens(request, (int32_t)load->output_tokens);
        latent_request_set_temperature(request, load->temperature);
        latent_request_set_ignore_eos(request, true);
        state->streams[i].token_at = state->times + i * load->output_tokens;
        state->listeners[i] = (listener){state, &state->streams[i], request};
    }
}

static int run(latent_client *client, round_state *state, lt_error *error) {
    const lt_bench_load *load = state->load;
    latent_error failure;
    for (size_t i = 0; i < load->streams; i++) {
        state->streams[i].sent_at = lt_cli_seconds();
        if (latent_submit(client, state->listeners[i].request, on_event, &state->listeners[i], NULL, &failure) < 0)
            return lt_fail(error, failure.number, "%s", failure.message);
    }
    while (latent_in_flight(client) > 0) {
        int result = latent_wait(client, -1, &failure);
        if (result < 0 && result != -EINTR)
            return lt_fail(error, result, "%s", failure.message);
        if (state->failure.number < 0)
            return lt_fail(error, state->failure.number, "%s", state->failure.message);
    }
    for (size_t i = 0; i < load->streams; i++)
        if (state->streams[i].tokens != load->output_tokens)
            return lt_fail(error, -EIO, "a request ended after %zu of its %zu tokens", state->streams[i].tokens,
                           load->output_tokens);
    return 0;
}

int lt_bench_run_round(latent_client *client, const lt_bench_load *load, unsigned short random[3],
                       lt_bench_round *round, lt_error *error) {
    round_state state = {
        .load = load,
        .listeners = calloc(load->streams, sizeof(listener)),
        .streams = calloc(load->streams, sizeof(lt_bench_stream)),
        .times = calloc(load->streams * (load->output_tokens + 1), sizeof(double)),
        .prompt = calloc(load->input_tokens, sizeof(int32_t)),
    };
    int result;
    if (state.listeners && state.streams && state.times && state.prompt) {
        prepare(&state, random);
        result = run(client, &state, error);
        for (size_t i = 0; i < load->streams; i++)
            latent_request_free(state.listeners[i].request);
    } else {
        result = lt_fail(error, -ENOMEM, "out of memory");
    }
    if (result == 0) {
        double *scratch = state.times + load->streams * load->output_tokens;
        lt_bench_figures(state.streams, load->streams, load->input_tokens, scratch, round->figures);
        round->cached_tokens = state.cached_tokens;
    }
    free(state.listeners);
    free(state.streams);
    free(state.times);
    free(state.prompt);
    return result;
}
