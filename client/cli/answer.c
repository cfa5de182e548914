#include "client/cli/answer.h"

#include "base/integer.h"
#include "client/cli/signals.h"
#include "client/cli/text_view.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <string.h>

/* A second Ctrl-C gives up on the daemon only if the first has gone unanswered for this long. */
enum { CANCEL_PATIENCE_SECONDS = 3 };

typedef struct stream {
    lt_answer *answer;
    lt_text_view text, reasoning;
    bool has_reasoned, has_answered, cancelled, ended;
    double sent_at, first_token_at, last_token_at;
    size_t tokens, later_tokens; /* all, and those after the first event */
    int write_errno;
    latent_error failure;
} stream;

void lt_answer_note(const char *format, ...) {
    char line[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    lt_text_view view = lt_text_view_open(stderr, LT_LOOK_DIMMED, true);
    lt_text_view_add(&view, lt_string_of(line));
    lt_text_view_end(&view);
}

static void show(stream *state, const latent_event *event) {
    lt_text_view_add(&state->reasoning, (lt_string){event->reasoning, event->reasoning_size});
    state->has_reasoned |= event->reasoning_size > 0;
    if (!event->text_size)
        return;
    if (state->has_reasoned && !state->has_answered) {
        lt_text_view_end(&state->reasoning);
        fputc('\n', stderr);
    }
    state->has_answered = true;
    state->answer->size += event->text_size;
    int result = lt_text_view_add(&state->text, (lt_string){event->text, event->text_size});
    if (result < 0)
        state->write_errno = -result;
}

static void count_tokens(stream *state, size_t count) {
    state->last_token_at = lt_cli_seconds();
    if (state->tokens == 0)
        state->first_token_at = state->last_token_at;
    else
        state->later_tokens += count;
    state->tokens += count;
}

static int on_event(const latent_event *event, void *user) {
    stream *state = user;
    if (event->type == LATENT_EVENT_TOKENS) {
        if (event->token_count)
            count_tokens(state, event->token_count);
        show(state, event);
    } else if (event->type == LATENT_EVENT_FINISH) {
        state->answer->usage = *event->usage;
        state->answer->cut_short = !strcmp(event->finish_reason, "length");
        state->ended = true;
    } else if (event->type == LATENT_EVENT_ERROR) {
        state->failure = *event->error;
        state->ended = true;
    }
    return 0;
}

static void show_speed(const stream *state) {
    const char *stopped = state->cancelled ? "stopped; " : "";
    if (state->tokens == 0) {
        lt_answer_note("[%s0 tokens]", stopped);
        return;
    }
    char rate[48] = "";
    if (state->later_tokens)
        snprintf(rate, sizeof rate, ", %.1f tok/s",
                 (double)state->later_tokens / (state->last_token_at - state->first_token_at));
    const latent_usage *usage = &state->answer->usage;
    lt_answer_note("[%s%zu token%s%s; first after %.0f ms; prompt %u tokens, %u cached]", stopped, state->tokens,
                   state->tokens == 1 ? "" : "s", rate, 1e3 * (state->first_token_at - state->sent_at),
                   usage->prompt_tokens, usage->cached_tokens);
}

static int follow(latent_client *client, uint64_t request_id, stream *state, latent_error *error) {
    double cancelled_at = 0;
    while (!state->ended) {
        struct pollfd fds[] = {{lt_signals_fd(), POLLIN, 0}, {latent_fd(client), POLLIN, 0}};
        if (poll(fds, LT_COUNT(fds), -1) < 0)
            continue;
        bool interrupted = fds[0].revents && lt_signals_take() == SIGINT;
        if (interrupted && !state->cancelled) {
            latent_cancel(client, request_id);
            state->cancelled = true;
            cancelled_at = lt_cli_seconds();
        } else if (interrupted && lt_cli_seconds() - cancelled_at > CANCEL_PATIENCE_SECONDS) {
            *error = (latent_error){-EINTR, "interrupted", "the daemon does not respond"};
            return error->number;
        }
        if (fds[1].revents && latent_dispatch(client, error) < 0)
            return error->number;
        if (state->write_errno) {
            *error = (latent_error){-EIO, "cannot_write", ""};
            snprintf(error->message, sizeof error->message, "cannot write to standard output: %s",
                     strerror(state->write_errno));
            return error->number;
        }
    }
    *error = state->failure;
    return error->number;
}

int lt_answer_stream(latent_client *client, const latent_request *request, bool plain, lt_answer *answer,
                     latent_error *error) {
    *answer = (lt_answer){0};
    stream state = {.answer = answer,
                    .text = lt_text_view_open(stdout, LT_LOOK_STYLED, plain),
                    .reasoning = lt_text_view_open(stderr, LT_LOOK_DIMMED, plain)};
    uint64_t request_id;
    state.sent_at = lt_cli_seconds();
    int result = latent_submit(client, request, on_event, &state, &request_id, error);
    if (result == 0)
        result = follow(client, request_id, &state, error);
    if (state.cancelled && !state.text.line_open && !state.reasoning.line_open)
        fputc('\n', stderr); /* the terminal has echoed ^C */
    lt_text_view_end(&state.reasoning);
    lt_text_view_end(&state.text);
    answer->cancelled = state.cancelled;
    if (result == 0)
        show_speed(&state);
    return result;
}
