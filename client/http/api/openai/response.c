#include "client/http/api/openai/response.h"

#include "client/http/api/openai/choice.h"
#include "client/http/api/openai/error.h"

#include <stdlib.h>

typedef struct response {
    lt_openai_request request;
    lt_openai_choice *choices; /* each prompt's in turn */
    size_t choice_count;
    lt_buffer head; /* what every object of the reply begins with, up to its list of choices */
} response;

static bool parse(response *self, json_t *body, lt_api_request *request, lt_http_error *error) {
    if (!lt_openai_request_parse(&self->request, body, request, error))
        return false;
    size_t count = request->prompt_count * request->choices;
    if (!(self->choices = calloc(count, sizeof *self->choices)))
        return lt_http_fail_no_memory(error);
    self->choice_count = count;
    for (size_t i = 0; i < count; i++)
        self->choices[i] =
            (lt_openai_choice){.request = &self->request,
                               .index = i,
                               .prompt = json_array_get(self->request.echoed_texts, i / request->choices)};
    return true;
}

static bool parse_chat(void *state, json_t *body, lt_api_request *request, lt_http_error *error) {
    response *self = state;
    self->request.is_chat = true;
    return parse(self, body, request, error);
}

static bool parse_completion(void *state, json_t *body, lt_api_request *request, lt_http_error *error) {
    return parse(state, body, request, error);
}

static void make_head(response *self, const lt_api_reply *reply) {
    const lt_openai_request *request = &self->request;
    const char *object = !request->is_chat  ? "text_completion"
                         : request->streams ? "chat.completion.chunk"
                                            : "chat.completion";
    lt_buffer_print(&self->head, "%s{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%lld,\"model\":",
                    request->streams ? "data: " : "", request->is_chat ? "chatcmpl" : "cmpl", reply->id, object,
                    (long long)reply->created);
    lt_buffer_quote(&self->head, reply->model, strlen(reply->model));
    lt_buffer_put(&self->head, ",\"choices\":[");
}

static void write_head(response *self, const lt_api_reply *reply, lt_buffer *out) {
    if (self->head.size == 0)
        make_head(self, reply);
    lt_buffer_append(out, lt_buffer_view(&self->head));
    out->failed |= self->head.failed;
}

static void add_to_choice(response *self, const lt_api_reply *reply, lt_openai_choice *choice,
                          const latent_event *event, lt_buffer *out) {
    choice->vocabulary = reply->vocabulary;
    if (!lt_openai_choice_add(choice, event) || !self->request.streams)
        return;
    write_head(self, reply, out);
    lt_openai_choice_write(choice, out);
    lt_buffer_put(out, self->request.streams_usage ? "],\"usage\":null}\n\n" : "]}\n\n");
}

/* A prompt's echo comes once, for all its choices. */
static void on_event(void *state, const lt_api_reply *reply, size_t prompt, const latent_event *event, lt_buffer *out) {
    response *self = state;
    size_t count = reply->request->choices;
    lt_openai_choice *choices = self->choices + prompt * count;
    if (event->type != LATENT_EVENT_PROMPT)
        add_to_choice(self, reply, &choices[event->choice], event, out);
    else
        for (size_t i = 0; i < count; i++)
            add_to_choice(self, reply, &choices[i], event, out);
}

/* Ends the object that write_head began. */
static void write_usage(const latent_usage *usage, lt_buffer *out) {
    lt_buffer_print(out,
                    "],\"usage\":{\"prompt_tokens\":%u,\"completion_tokens\":%u,\"total_tokens\":%u,"
                    "\"prompt_tokens_details\":{\"cached_tokens\":%u}}}",
                    usage->prompt_tokens, usage->completion_tokens, usage->prompt_tokens + usage->completion_tokens,
                    usage->cached_tokens);
}

static void finish_stream(response *self, const lt_api_reply *reply, lt_buffer *out) {
    if (self->request.streams_usage) {
        write_head(self, reply, out);
        write_usage(&reply->usage, out);
        lt_buffer_put(out, "\n\n");
    }
    lt_buffer_put(out, "data: [DONE]\n\n");
}

static void finish(void *state, const lt_api_reply *reply, lt_buffer *out) {
    response *self = state;
    if (self->request.streams) {
        finish_stream(self, reply, out);
        return;
    }
    write_head(self, reply, out);
    for (size_t i = 0; i < self->choice_count; i++) {
        lt_buffer_put(out, i ? "," : "");
        lt_openai_choice_write(&self->choices[i], out);
    }
    write_usage(&reply->usage, out);
}

static void release(void *state) {
    response *self = state;
    for (size_t i = 0; i < self->choice_count; i++)
        lt_openai_choice_release(&self->choices[i]);
    free(self->choices);
    lt_buffer_release(&self->head);
    lt_openai_request_release(&self->request);
}

const lt_api lt_openai_chat = {
    .route = "/v1/chat/completions",
    .state_bytes = sizeof(response),
    .parse = parse_chat,
    .on_event = on_event,
    .finish = finish,
    .write_error = lt_openai_write_error,
    .release = release,
};

const lt_api lt_openai_completions = {
    .route = "/v1/completions",
    .state_bytes = sizeof(response),
    .parse = parse_completion,
    .on_event = on_event,
    .finish = finish,
    .write_error = lt_openai_write_error,
    .release = release,
};
