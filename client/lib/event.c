#include "client/lib/event.h"

#include <errno.h>

#include "client/lib/error.h"

static latent_event blank_event(latent_event_type type, uint64_t request_id) {
    return (latent_event){.type = type, .request_id = request_id, .text = "", .reasoning = "", .finish_reason = ""};
}

latent_event lt_client_error_event(uint64_t request_id, const latent_error *error) {
    latent_event event = blank_event(LATENT_EVENT_ERROR, request_id);
    event.error = error;
    return event;
}

/* lt_message_decode has put a NUL after it. */
static const char *text_of(ProtobufCBinaryData bytes) {
    return bytes.len > 0 ? (const char *)bytes.data : "";
}

/* The likeliest tokens at each of `positions`. */
static int view_top(latent_event *event, size_t positions, const int32_t *ids, size_t id_count, const float *logprobs,
                    size_t logprob_count) {
    event->top_tokens = ids;
    event->top_logprobs = logprobs;
    event->top_count = positions > 0 ? id_count / positions : 0;
    return id_count == event->top_count * positions && logprob_count == id_count ? 1 : -EPROTO;
}

static int view_prompt(latent_event *event, const Lt__PromptInfo *prompt) {
    if (prompt->n_argmax != prompt->n_logprobs)
        return -EPROTO;
    event->tokens = prompt->ids;
    event->token_count = prompt->n_ids;
    event->logprobs = prompt->logprobs;
    event->prompt_argmax = prompt->argmax;
    event->logprob_count = prompt->n_logprobs;
    return view_top(event, prompt->n_logprobs, prompt->top_ids, prompt->n_top_ids, prompt->top_logprobs,
                    prompt->n_top_logprobs);
}

static int view_tokens(lt_client_event *view, const Lt__Tokens *tokens) {
    latent_event *event = &view->event;
    if (tokens->start) {
        view->start =
            (latent_start){tokens->start->prompt_tokens, tokens->start->cached_tokens, tokens->start->queue_seconds};
        event->start = &view->start;
    }
    if (tokens->n_logprobs > 0 && tokens->n_logprobs != tokens->n_ids)
        return -EPROTO;
    event->text = text_of(tokens->text);
    event->text_size = tokens->text.len;
    event->reasoning = text_of(tokens->reasoning);
    event->reasoning_size = tokens->reasoning.len;
    event->tokens = tokens->ids;
    event->token_count = tokens->n_ids;
    event->logprobs = tokens->logprobs;
    event->logprob_count = tokens->n_logprobs;
    return view_top(event, tokens->n_ids, tokens->top_ids, tokens->n_top_ids, tokens->top_logprobs,
                    tokens->n_top_logprobs);
}

static const char *finish_reason_name(Lt__FinishReason reason) {
    switch (reason) {
    case LT__FINISH_REASON__LENGTH:
        return "length";
    case LT__FINISH_REASON__CANCELLED:
        return "cancelled";
    case LT__FINISH_REASON__TOOL_CALLS:
        return "tool_calls";
    default: /* a newer daemon's reasons too */
        return "stop";
    }
}

static int view_finish(lt_client_event *view, const Lt__Finish *finish) {
    view->usage = (latent_usage){.prompt_tokens = finish->usage->prompt_tokens,
                                 .completion_tokens = finish->usage->completion_tokens,
                                 .cached_tokens = finish->usage->cached_tokens,
                                 .drafted_tokens = finish->usage->drafted_tokens,
                                 .accepted_tokens = finish->usage->accepted_tokens};
    view->event.usage = &view->usage;
    view->event.finish_reason = finish_reason_name(finish->reason);
    view->event.stop = finish->has_stop ? text_of(finish->stop) : NULL;
    view->event.stop_size = finish->stop.len;
    return 1;
}

static int view_tokenized(lt_client_event *view, const Lt__TokenList *list) {
    view->usage = (latent_usage){.prompt_tokens = (uint32_t)list->n_ids};
    view->event.usage = &view->usage;
    view->event.finish_reason = finish_reason_name(LT__FINISH_REASON__STOP);
    view->event.tokens = list->ids;
    view->event.token_count = list->n_ids;
    view->event.text = text_of(list->text);
    view->event.text_size = list->text.len;
    return 1;
}

static const latent_tool_call *view_call(lt_client_event *view, const Lt__ToolCall *call) {
    view->tool_call = (latent_tool_call){text_of(call->id), text_of(call->name), text_of(call->arguments),
                                         call->arguments.len, call->index};
    return &view->tool_call;
}

static int view_kind(lt_client_event *view, const Lt__Event *wire) {
    switch (wire->kind_case) {
    case LT__EVENT__KIND_PROMPT:
        view->event = blank_event(LATENT_EVENT_PROMPT, wire->id);
        return view_prompt(&view->event, wire->prompt);
    case LT__EVENT__KIND_TOKENS:
        view->event = blank_event(LATENT_EVENT_TOKENS, wire->id);
        return view_tokens(view, wire->tokens);
    case LT__EVENT__KIND_TOOL_CALL:
        view->event = blank_event(LATENT_EVENT_TOOL_CALL, wire->id);
        view->event.tool_call = view_call(view, wire->tool_call);
        return 1;
    case LT__EVENT__KIND_TOOL_DELTA:
        view->event = blank_event(LATENT_EVENT_TOOL_DELTA, wire->id);
        view->event.tool_delta = view_call(view, wire->tool_delta);
        return 1;
    case LT__EVENT__KIND_TOKENIZED:
        view->event = blank_event(LATENT_EVENT_FINISH, wire->id);
        return view_tokenized(view, wire->tokenized);
    case LT__EVENT__KIND_FINISH:
        view->event = blank_event(LATENT_EVENT_FINISH, wire->id);
        return view_finish(view, wire->finish);
    case LT__EVENT__KIND_ERROR:
        lt_client_error_from_wire(&view->error, wire->error);
        view->event = lt_client_error_event(wire->id, &view->error);
        view->event.prompt_tokens = wire->error->prompt_tokens;
        view->event.prompt_is_longer = wire->error->prompt_is_longer;
        return 1;
    default:
        return 0;
    }
}

int lt_client_event_from_wire(lt_client_event *view, const Lt__Event *wire) {
    int viewed = view_kind(view, wire);
    view->event.choice = wire->choice;
    return viewed;
}

static latent_histogram view_histogram(const Lt__Histogram *wire) {
    if (!wire || wire->n_counts != wire->n_bounds + 1)
        return (latent_histogram){0};
    return (latent_histogram){wire->bounds, wire->counts, wire->n_bounds, wire->sum};
}

static latent_cache_tier tier_from_wire(const Lt__CacheTier *wire) {
    if (!wire)
        return (latent_cache_tier){0};
    return (latent_cache_tier){wire->bytes, wire->tokens_total, wire->tokens_held, wire->hit_tokens,
                               wire->pending_writes};
}

latent_status lt_client_status_from_wire(const Lt__Status *wire) {
    Lt__Counters counters = wire->counters ? *wire->counters : (Lt__Counters)LT__COUNTERS__INIT;
    return (latent_status){
        .ready = wire->ready,
        .load_progress = wire->load_progress,
        .version = wire->version,
        .model = wire->model,
        .model_type = wire->model_type,
        .device = wire->device,
        .device_name = wire->device_name,
        .kv_dtype = wire->kv_dtype,
        .quantize = wire->quantize,
        .synthetic_weights = wire->synthetic_weights,
        .graphs = wire->graphs,
        .tuned_attention = wire->tuned_attention,
        .prefix_cache = wire->prefix_cache,
        .vocab_size = wire->vocab_size,
        .max_context = wire->max_context,
        .max_batch = wire->max_batch,
        .prefill_chunk = wire->prefill_chunk,
        .clients = wire->clients,
        .running = wire->running,
        .queued = wire->queued,
        .kv_tokens_total = wire->kv_tokens_total,
        .kv_tokens_held = wire->kv_tokens_held,
        .weight_bytes = wire->weight_bytes,
        .kv_bytes = wire->kv_bytes,
        .work_bytes = wire->work_bytes,
        .device_bytes_used = wire->device_bytes_used,
        .activations = wire->activations,
        .mtp = wire->mtp,
        .drafts = wire->drafts,
        .drafted_tokens = wire->drafted_tokens,
        .accepted_tokens = wire->accepted_tokens,
        .requests = counters.requests,
        .refused_requests = counters.refused_requests,
        .preemptions = counters.preemptions,
        .evicted_tokens = counters.evicted_tokens,
        .prompt_tokens = counters.prompt_tokens,
        .cached_tokens = counters.cached_tokens,
        .generated_tokens = counters.generated_tokens,
        .first_token_seconds = view_histogram(wire->first_token_seconds),
        .token_seconds = view_histogram(wire->token_seconds),
        .tp = wire->tp,
        .ep = wire->ep,
        .gpus = wire->gpus,
        .hosts = wire->hosts,
        .dp_attention = wire->dp_attention,
        .one_rank = wire->one_rank,
        .synthetic_layers = wire->synthetic_layers,
        .asleep = wire->asleep,
        .awaits_wake = wire->awaits_wake,
        .kv_host = tier_from_wire(wire->kv_host),
        .kv_disk = tier_from_wire(wire->kv_disk),
        .model_fingerprint = wire->model_fingerprint,
    };
}
