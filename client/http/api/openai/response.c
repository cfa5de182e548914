#include "client/http/api/openai/response.h"

#include "base/integer.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct lt_choice_slot {
    lt_completion *owner;
    lt_choice choice;
} slot;

static int on_event(const latent_event *event, void *user) {
    slot *self = user;
    lt_completion *owner = self->owner;
    lt_choice_add(&self->choice, event);
    if (event->type == LATENT_EVENT_ERROR && !owner->problem.status) {
        lt_problem_from(&owner->problem, event->error);
        lt_order_blame(&owner->order, &owner->problem);
    } else if (event->type == LATENT_EVENT_FINISH) {
        owner->usage.completion_tokens += event->usage->completion_tokens;
        /* A prompt counts once, however many choices it has. */
        if (self->choice.index % owner->order.choices_per_prompt == 0) {
            owner->usage.prompt_tokens += event->usage->prompt_tokens;
            owner->usage.cached_tokens += event->usage->cached_tokens;
        }
    }
    return 0;
}

static bool submit_prompt(lt_completion *self, size_t prompt, const lt_tenant *tenant) {
    latent_request *request = lt_order_request(&self->order, prompt, &self->problem);
    if (!request)
        return false;
    latent_request_set_tenant(request, tenant->name, LATENT_STRLEN);
    const json_t *seed = json_object_get(self->order.body, "seed");
    latent_error error;
    int result = 0;
    for (size_t i = 0; i < self->order.choices_per_prompt && result == 0; i++) {
        slot *target = &self->slots[self->choice_count];
        *target = (slot){self,
                         {.order = &self->order,
                          .vocabulary = self->vocabulary ? self->vocabulary->tokens : NULL,
                          .index = self->choice_count++,
                          .prompt = json_array_get(self->order.prompts, prompt)}};
        if (json_is_integer(seed)) /* or all the choices would be the same */
            latent_request_set_seed(request, (uint64_t)json_integer_value(seed) + i);
        result = latent_submit(self->client, request, on_event, target, NULL, &error);
    }
    latent_request_free(request);
    return result == 0 || lt_problem_from(&self->problem, &error);
}

static void write_head(lt_completion *self, const char *model) {
    const lt_order *order = &self->order;
    uint64_t id[2];
    arc4random_buf(id, sizeof id);
    const char *object = !order->is_chat  ? "text_completion"
                         : order->streams ? "chat.completion.chunk"
                                          : "chat.completion";
    lt_buffer_print(&self->head,
                    "{\"id\":\"%s-%016" PRIx64 "%016" PRIx64 "\",\"object\":\"%s\",\"created\":%lld,\"model\":",
                    order->is_chat ? "chatcmpl" : "cmpl", id[0], id[1], object, (long long)time(NULL));
    lt_buffer_quote(&self->head, model, strlen(model));
    lt_buffer_put(&self->head, ",\"choices\":[");
}

/* A parsed body can be many times its text's size, and from now on only its keys are looked at. */
static void forget_values(lt_order *order) {
    const char *key;
    json_t *value;
    json_object_foreach(order->body, key, value)
        json_object_iter_set(order->body, json_object_key_to_iter(key), json_null());
    for (size_t i = 0; i < json_array_size(order->prompts); i++)
        json_array_clear(json_array_get(order->prompts, i));
}

bool lt_completion_start(lt_completion *completion, lt_gateway *gateway, const lt_tenant *tenant, bool is_chat,
                         const lt_buffer *body) {
    lt_order *order = &completion->order;
    lt_problem *problem = &completion->problem;
    const latent_status *status;
    char model[LT_MODEL_NAME_BYTES];
    if (!lt_order_read(order, is_chat, body, problem) ||
        !(completion->client = lt_gateway_connect(gateway, 0, &status, problem)) ||
        !lt_gateway_model(gateway, status, json_string_value(json_object_get(order->body, "model")), model, problem))
        return false;
    if ((order->wants_logprobs || order->echoes) &&
        !(completion->vocabulary = lt_vocabulary_hold(&gateway->vocabularies, completion->client, status, problem)))
        return false;
    write_head(completion, model);
    size_t prompts = json_array_size(order->prompts);
    if (completion->head.failed || !(completion->slots = calloc(prompts * order->choices_per_prompt, sizeof(slot))))
        return lt_problem_no_memory(problem);
    for (size_t i = 0; i < prompts; i++)
        if (!submit_prompt(completion, i, tenant))
            return false;
    forget_values(order);
    return true;
}

static bool has_output(const lt_completion *self) {
    for (size_t i = 0; self->order.streams && i < self->choice_count; i++)
        if (self->slots[i].choice.has_news)
            return true;
    return latent_in_flight(self->client) == 0;
}

bool lt_completion_wait(lt_completion *completion, int caller) {
    while (!completion->problem.status && !has_output(completion)) {
        struct pollfd fds[] = {{latent_fd(completion->client), POLLIN, 0}, {caller, POLLRDHUP, 0}};
        if (poll(fds, LT_COUNT(fds), -1) < 0 && errno != EINTR)
            return lt_problem_no_memory(&completion->problem);
        if (fds[1].revents) {
            completion->is_abandoned = true;
            return false;
        }
        latent_dispatch(completion->client, NULL); /* a lost connection comes as each request's error */
    }
    return !completion->problem.status;
}

static void write_usage(const lt_completion *self, lt_buffer *out) {
    const latent_usage *usage = &self->usage;
    lt_buffer_print(out,
                    "],\"usage\":{\"prompt_tokens\":%u,\"completion_tokens\":%u,\"total_tokens\":%u,"
                    "\"prompt_tokens_details\":{\"cached_tokens\":%u}}}",
                    usage->prompt_tokens, usage->completion_tokens, usage->prompt_tokens + usage->completion_tokens,
                    usage->cached_tokens);
}

void lt_completion_write_whole(lt_completion *completion, lt_buffer *out) {
    lt_buffer_move(out, &completion->head);
    for (size_t i = 0; i < completion->choice_count; i++) {
        lt_buffer_put(out, i ? "," : "");
        lt_choice_write(&completion->slots[i].choice, out);
    }
    write_usage(completion, out);
}

void lt_completion_write_events(lt_completion *completion, lt_buffer *out) {
    const lt_buffer *head = &completion->head;
    for (size_t i = 0; i < completion->choice_count; i++) {
        if (!completion->slots[i].choice.has_news)
            continue;
        lt_buffer_put(out, "data: ");
        lt_buffer_add(out, head->bytes, head->size);
        lt_choice_write(&completion->slots[i].choice, out);
        lt_buffer_put(out, completion->order.streams_usage ? "],\"usage\":null}\n\n" : "]}\n\n");
    }
    if (completion->problem.status) {
        lt_buffer_put(out, "data: ");
        lt_problem_write(out, &completion->problem);
        lt_buffer_put(out, "\n\n");
    } else if (latent_in_flight(completion->client) > 0) {
        return;
    } else if (completion->order.streams_usage) {
        lt_buffer_put(out, "data: ");
        lt_buffer_add(out, head->bytes, head->size);
        write_usage(completion, out);
        lt_buffer_put(out, "\n\n");
    }
    lt_buffer_put(out, "data: [DONE]\n\n");
    completion->has_ended = true;
}

void lt_completion_release(lt_completion *completion) {
    latent_close(completion->client);
    for (size_t i = 0; i < completion->choice_count; i++)
        lt_choice_release(&completion->slots[i].choice);
    free(completion->slots);
    lt_vocabulary_drop(completion->vocabulary);
    lt_buffer_release(&completion->head);
    lt_order_release(&completion->order);
}
