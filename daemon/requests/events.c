/* Turns a sequence's results into events. Ids, log-probabilities and usage all end at the token that ends the text. */
#include "daemon/requests/events.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "daemon/log.h"
#include "daemon/requests/conversation.h"
#include "model/grammar/constraint.h"

static Lt__Event event_for(const lt_request *request, Lt__Event__KindCase kind) {
    Lt__Event event = LT__EVENT__INIT;
    event.id = request->id;
    event.kind_case = kind;
    event.choice = request->choice;
    event.has_choice = request->choice > 0;
    return event;
}

static Lt__ErrorCode error_code(int status) {
    switch (status) {
    case -EINVAL:
        return LT__ERROR_CODE__INVALID_REQUEST;
    case -ENOTSUP:
        return LT__ERROR_CODE__UNSUPPORTED;
    case -E2BIG:
        return LT__ERROR_CODE__CONTEXT_EXCEEDED;
    case -EMSGSIZE:
        return LT__ERROR_CODE__TOO_LARGE;
    case -ENOMEM:
        return LT__ERROR_CODE__OVERLOADED;
    default:
        return LT__ERROR_CODE__INTERNAL;
    }
}

void lt_send_refusal(lt_connection *connection, const lt_request *request) {
    Lt__Error error = LT__ERROR__INIT;
    error.code = error_code(request->refusal);
    error.message = (char *)request->error.message;
    error.has_prompt_tokens = error.has_prompt_is_longer = request->refusal == -E2BIG;
    error.prompt_tokens = request->overflow_tokens;
    error.prompt_is_longer = request->overflow_is_longer;
    Lt__Event event = event_for(request, LT__EVENT__KIND_ERROR);
    event.error = &error;
    lt_connection_send(connection, &event);
}

void lt_send_tokenized(lt_connection *connection, const lt_request *request) {
    Lt__TokenList list = LT__TOKEN_LIST__INIT;
    list.ids = request->tokenized.ids;
    list.n_ids = request->detokenized ? 0 : request->tokenized.count;
    list.has_text = request->detokenized != NULL;
    list.text = lt_wire_bytes((lt_string){request->detokenized, request->detokenized_size});
    Lt__Event event = event_for(request, LT__EVENT__KIND_TOKENIZED);
    event.tokenized = &list;
    lt_connection_send(connection, &event);
}

void lt_send_vocabulary(lt_connection *connection, uint64_t id, const lt_served *served) {
    if (!served) {
        lt_connection_send_error(connection, id, LT__ERROR_CODE__UNAVAILABLE, "the model is still loading");
        return;
    }
    Lt__Vocabulary vocabulary = LT__VOCABULARY__INIT;
    vocabulary.n_ends = served->text ? lt_text_vocab(served->text) : 0;
    vocabulary.ends = calloc(vocabulary.n_ends + 1, sizeof *vocabulary.ends);
    lt_buffer text = {0};
    bool has_memory = vocabulary.ends != NULL;
    for (size_t i = 0; i < vocabulary.n_ends && has_memory; i++) {
        has_memory = lt_buffer_append(&text, lt_text_token(served->text, (int32_t)i)) == 0;
        vocabulary.ends[i] = (uint32_t)text.size;
    }
    vocabulary.text = lt_wire_bytes(lt_buffer_view(&text));
    Lt__Event event = LT__EVENT__INIT;
    event.id = id;
    event.kind_case = LT__EVENT__KIND_VOCABULARY;
    event.vocabulary = &vocabulary;
    if (has_memory)
        lt_connection_send(connection, &event);
    else
        lt_connection_send_error(connection, id, LT__ERROR_CODE__OVERLOADED, "out of memory");
    free(vocabulary.ends);
    free(text.bytes);
}

static void unzip_top(const lt_token_logprob *top, size_t count, int32_t *ids, float *logprobs) {
    for (size_t i = 0; i < count; i++) {
        ids[i] = top[i].token;
        logprobs[i] = top[i].logprob;
    }
}

/* False when memory runs out. */
static bool send_prompt(lt_connection *connection, const lt_request *request) {
    const lt_sequence_state *sequence = request->sequence;
    if (!request->wants_prompt_ids && !sequence->task.score_prompt)
        return true;
    Lt__PromptInfo prompt = LT__PROMPT_INFO__INIT;
    prompt.ids = sequence->tokens;
    prompt.n_ids = request->wants_prompt_ids ? sequence->task.prompt_tokens : 0;
    prompt.n_logprobs = prompt.n_argmax = lt_sequence_targets(sequence);
    prompt.logprobs = calloc(prompt.n_logprobs + 1, sizeof *prompt.logprobs);
    prompt.argmax = calloc(prompt.n_argmax + 1, sizeof *prompt.argmax);
    prompt.n_top_ids = prompt.n_top_logprobs = prompt.n_logprobs * sequence->task.prompt_top_logprobs;
    prompt.top_ids = calloc(prompt.n_top_ids + 1, sizeof *prompt.top_ids);
    prompt.top_logprobs = calloc(prompt.n_top_ids + 1, sizeof *prompt.top_logprobs);
    bool has_memory = prompt.logprobs && prompt.argmax && prompt.top_ids && prompt.top_logprobs;
    if (has_memory) {
        unzip_top(sequence->prompt_top, prompt.n_top_ids, prompt.top_ids, prompt.top_logprobs);
        for (size_t i = 0; i < prompt.n_logprobs; i++) {
            prompt.logprobs[i] = sequence->scores[i].logprob;
            prompt.argmax[i] = sequence->scores[i].argmax;
        }
        Lt__Event event = event_for(request, LT__EVENT__KIND_PROMPT);
        event.prompt = &prompt;
        lt_connection_send(connection, &event);
    }
    free(prompt.logprobs);
    free(prompt.argmax);
    free(prompt.top_ids);
    free(prompt.top_logprobs);
    return has_memory;
}

/* Sends the fragment, and then the whole call if it has closed. False when memory runs out. */
static bool send_call_delta(lt_connection *connection, lt_request *request, const lt_call_delta *delta) {
    if (!request->first_call_id)
        arc4random_buf(&request->first_call_id, sizeof request->first_call_id);
    char id[32];
    snprintf(id, sizeof id, "call_%016" PRIx64, request->first_call_id + delta->index);
    Lt__ToolCall call = LT__TOOL_CALL__INIT;
    call.id = lt_wire_bytes(lt_string_of(id));
    call.name = lt_wire_bytes(delta->name);
    call.arguments = lt_wire_bytes(delta->fragment);
    call.has_index = true;
    call.index = (uint32_t)delta->index;
    Lt__Event event = event_for(request, LT__EVENT__KIND_TOOL_DELTA);
    event.tool_delta = &call;
    lt_connection_send(connection, &event);
    if (delta->arguments.size == 0)
        return true;
    call.arguments = lt_wire_bytes(delta->arguments);
    event.kind_case = LT__EVENT__KIND_TOOL_CALL;
    event.tool_call = &call;
    lt_connection_send(connection, &event);
    request->sent_call = true;
    call.has_index = false; /* it belongs to events, not to messages */
    return !request->turn || lt_turn_note_call(request->turn, &call);
}

/* False when memory runs out. */
static bool send_with_text(lt_connection *connection, lt_request *request, Lt__Tokens tokens, lt_reply_chunk chunk) {
    tokens.has_text = chunk.answer.size > 0;
    tokens.text = lt_wire_bytes(chunk.answer);
    tokens.has_reasoning = chunk.reasoning.size > 0;
    tokens.reasoning = lt_wire_bytes(chunk.reasoning);
    Lt__Event event = event_for(request, LT__EVENT__KIND_TOKENS);
    event.tokens = &tokens;
    if (tokens.n_ids || tokens.has_text || tokens.has_reasoning)
        lt_connection_send(connection, &event);
    bool has_memory = !chunk.out_of_memory && (!request->turn || lt_turn_note_text(request->turn, &chunk));
    for (size_t i = 0; i < chunk.delta_count && has_memory; i++)
        has_memory = send_call_delta(connection, request, &chunk.deltas[i]);
    return has_memory;
}

/* Returns the outcome that the token's text leads to. A stop token adds no text. */
static lt_outcome send_next_token(lt_connection *connection, lt_request *request, bool is_stop_token) {
    const lt_sequence_state *sequence = request->sequence;
    size_t index = request->sent_tokens++, top_count = sequence->task.sampling.top_logprobs;
    request->drafted_tokens += sequence->origins[index].drafts_checked;
    request->accepted_tokens += sequence->origins[index].was_drafted;
    int32_t top_ids[LT_MAX_TOP_LOGPROBS];
    float top_logprobs[LT_MAX_TOP_LOGPROBS];
    unzip_top(sequence->top + index * top_count, top_count, top_ids, top_logprobs);
    Lt__Tokens tokens = LT__TOKENS__INIT;
    tokens.ids = &sequence->tokens[sequence->task.prompt_tokens + index];
    tokens.n_ids = 1;
    tokens.logprobs = &sequence->logprobs[index];
    tokens.n_logprobs = request->wants_logprobs ? 1 : 0;
    tokens.top_ids = top_ids;
    tokens.top_logprobs = top_logprobs;
    tokens.n_top_ids = tokens.n_top_logprobs = top_count;
    Lt__Start start = LT__START__INIT;
    start.prompt_tokens = sequence->task.prompt_tokens;
    start.cached_tokens = request->cached_tokens;
    start.queue_seconds = (float)request->queue_seconds;
    tokens.start = index == 0 ? &start : NULL;

    lt_reply_chunk chunk = {0};
    if (request->reply && !is_stop_token)
        chunk = lt_reply_push(request->reply, *tokens.ids);
    if (!send_with_text(connection, request, tokens, chunk))
        return LT_OUTCOME_NO_MEMORY;
    return chunk.stopped ? LT_OUTCOME_STOP : LT_OUTCOME_NONE;
}

static bool send_rest(lt_connection *connection, lt_request *request, Lt__FinishReason reason) {
    bool is_whole = reason == LT__FINISH_REASON__STOP;
    return send_with_text(connection, request, (Lt__Tokens)LT__TOKENS__INIT,
                          is_whole ? lt_reply_finish(request->reply) : lt_reply_cut(request->reply));
}

static void send_finish(lt_connection *connection, lt_request *request, Lt__FinishReason reason) {
    Lt__Usage usage = LT__USAGE__INIT;
    /* Until it is scheduled, the rest of the request may be in a worker's hands. */
    if (request->is_scheduled) {
        if (request->reply && !send_rest(connection, request, reason)) {
            lt_connection_send_error(connection, request->id, LT__ERROR_CODE__OVERLOADED, "out of memory");
            return;
        }
        usage.prompt_tokens = request->sequence->task.prompt_tokens;
        usage.completion_tokens = request->sent_tokens;
        usage.cached_tokens = request->cached_tokens;
        usage.drafted_tokens = request->drafted_tokens;
        usage.accepted_tokens = request->accepted_tokens;
    }
    Lt__Finish finish = LT__FINISH__INIT;
    finish.reason = reason == LT__FINISH_REASON__STOP && request->sent_call ? LT__FINISH_REASON__TOOL_CALLS : reason;
    finish.usage = &usage;
    if (request->is_scheduled && request->reply) {
        finish.stop = lt_wire_bytes(lt_reply_stop_string(request->reply));
        finish.has_stop = finish.stop.len > 0;
    }
    if (request->is_scheduled && request->turn)
        lt_turn_end(request, &finish);
    Lt__Event event = event_for(request, LT__EVENT__KIND_FINISH);
    event.finish = &finish;
    /* A request that is cancelled before its choices are split off owes a finish for each. */
    for (int32_t i = 0; i < request->choices; i++) {
        event.choice = request->choice + i;
        event.has_choice = event.choice > 0;
        lt_connection_send(connection, &event);
    }
}

void lt_send_cancelled(lt_connection *connection, lt_request *request) {
    send_finish(connection, request, LT__FINISH_REASON__CANCELLED);
}

/* Whether a stop string or stop token has ended an answer before its grammar did. */
static bool is_cut_short(const lt_request *request) {
    if (!request->must_be_whole || request->sent_call)
        return false;
    const lt_sequence_state *sequence = request->sequence;
    int32_t last = sequence->tokens[sequence->task.prompt_tokens + request->sent_tokens - 1];
    return !lt_constraint_ends_with(request->constraint, last);
}

bool lt_send_progress(lt_connection *connection, lt_request *request, const lt_progress *progress) {
    request->cached_tokens = progress->cached_tokens;
    if (request->sent_tokens == 0) /* until then, noted_seconds is its arrival */
        request->queue_seconds = progress->started_seconds - request->noted_seconds;
    if (!request->sent_prompt && progress->scored == lt_sequence_targets(request->sequence)) {
        request->sent_prompt = true;
        if (!send_prompt(connection, request)) {
            lt_connection_send_error(connection, request->id, LT__ERROR_CODE__OVERLOADED, "out of memory");
            return true;
        }
    }

    lt_outcome outcome = progress->outcome;
    while (request->sent_tokens < progress->generated) {
        bool is_last = request->sent_tokens + 1 == progress->generated;
        lt_outcome ending = send_next_token(connection, request, is_last && outcome == LT_OUTCOME_STOP);
        if (ending != LT_OUTCOME_NONE) {
            outcome = ending;
            break;
        }
    }

    switch (outcome) {
    case LT_OUTCOME_NONE:
        return false;
    case LT_OUTCOME_STOP:
        send_finish(connection, request, is_cut_short(request) ? LT__FINISH_REASON__LENGTH : LT__FINISH_REASON__STOP);
        break;
    case LT_OUTCOME_LENGTH:
        send_finish(connection, request, LT__FINISH_REASON__LENGTH);
        break;
    case LT_OUTCOME_CANCELLED:
        lt_send_cancelled(connection, request);
        break;
    case LT_OUTCOME_NO_MEMORY:
        lt_connection_send_error(connection, request->id, LT__ERROR_CODE__OVERLOADED, "out of memory");
        break;
    case LT_OUTCOME_DEAD_END:
        lt_connection_send_error(connection, request->id, LT__ERROR_CODE__INVALID_REQUEST,
                                 "no token can continue the reply within its constraint");
        break;
    case LT_OUTCOME_COSTLY_MASK:
        lt_connection_send_error(connection, request->id, LT__ERROR_CODE__INVALID_REQUEST, LT_COSTLY_MASK);
        break;
    case LT_OUTCOME_NOT_FINITE:
        lt_log(LOG_WARNING, "a request of uid %u failed on a logit that is not finite", request->uid);
        lt_connection_send_error(connection, request->id, LT__ERROR_CODE__NON_FINITE,
                                 "the model produced a logit that is not finite");
        break;
    }
    return true;
}
