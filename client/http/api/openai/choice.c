#include "client/http/api/openai/choice.h"

#include "base/integer.h"
#include "base/slice.h"

#include <math.h>

/* What OpenAI gives for an impossible token, since JSON has no infinity. */
static const double LOWEST_LOGPROB = -9999;

static void next_item(lt_buffer *list) {
    if (list->size > 0)
        lt_buffer_put(list, ",");
}

static lt_string token_bytes(const latent_vocabulary *vocabulary, int32_t token) {
    lt_string bytes = {0};
    bytes.data = latent_vocabulary_token(vocabulary, token, &bytes.size);
    return bytes.size ? bytes : lt_string_of("");
}

/* Part of a character is spelled as OpenAI does, so that different tokens stay different keys. */
static void write_token(lt_buffer *out, lt_string bytes) {
    json_t *valid = json_stringn(bytes.data, bytes.size);
    if (valid) {
        lt_buffer_quote(out, bytes.data, bytes.size);
        json_decref(valid);
        return;
    }
    lt_buffer_put(out, "\"bytes:");
    for (size_t i = 0; i < bytes.size; i++)
        lt_buffer_print(out, "\\\\x%02x", (unsigned char)bytes.data[i]);
    lt_buffer_put(out, "\"");
}

void lt_openai_write_token(lt_buffer *out, const latent_vocabulary *vocabulary, int32_t token) {
    write_token(out, token_bytes(vocabulary, token));
}

static void write_logprob(lt_buffer *out, const char *before, double logprob) {
    lt_buffer_print(out, "%s%.9g", before, fmax(logprob, LOWEST_LOGPROB));
}

/* Leaves the object open. */
static void write_chat_entry(lt_openai_choice *self, int32_t token, float logprob) {
    lt_buffer *out = &self->lists.tokens;
    lt_string bytes = token_bytes(self->vocabulary, token);
    lt_buffer_put(out, "{\"token\":");
    write_token(out, bytes);
    write_logprob(out, ",\"logprob\":", logprob);
    lt_buffer_put(out, ",\"bytes\":[");
    for (size_t i = 0; i < bytes.size; i++)
        lt_buffer_print(out, "%s%d", i ? "," : "", (unsigned char)bytes.data[i]);
    lt_buffer_put(out, "]");
}

static void add_chat_logprobs(lt_openai_choice *self, const latent_event *event, size_t at) {
    lt_buffer *out = &self->lists.tokens;
    next_item(out);
    write_chat_entry(self, event->tokens[at], event->logprobs[at]);
    lt_buffer_put(out, ",\"top_logprobs\":[");
    for (size_t rank = 0; rank < event->top_count; rank++) {
        size_t top = at * event->top_count + rank;
        write_chat_entry(self, event->top_tokens[top], event->top_logprobs[top]);
        lt_buffer_put(out, rank + 1 < event->top_count ? "}," : "}");
    }
    lt_buffer_put(out, "]}");
}

/* Begins an entry in each list, and leaves the log-probabilities to the caller. */
static void begin_completion_entry(lt_openai_choice *self, lt_string bytes, bool is_in_text) {
    lt_logprob_lists *lists = &self->lists;
    next_item(&lists->tokens);
    next_item(&lists->logprobs);
    next_item(&lists->top);
    next_item(&lists->offsets);
    write_token(&lists->tokens, bytes);
    lt_buffer_print(&lists->offsets, "%zu", lists->offset);
    for (size_t i = 0; is_in_text && i < bytes.size; i++)
        lists->offset += (bytes.data[i] & 0xc0) != 0x80;
}

/* For the token that entry `at` of the event's log-probabilities scores. It is always among the alternatives. */
static void add_completion_logprobs(lt_openai_choice *self, int32_t token, const latent_event *event, size_t at) {
    lt_buffer *top = &self->lists.top;
    begin_completion_entry(self, token_bytes(self->vocabulary, token), true);
    write_logprob(&self->lists.logprobs, "", event->logprobs[at]);
    bool is_listed = false;
    for (size_t rank = 0; rank < event->top_count + !is_listed; rank++) {
        bool is_ranked = rank < event->top_count;
        size_t entry = at * event->top_count + rank;
        lt_buffer_put(top, rank ? "," : "{");
        write_token(top, token_bytes(self->vocabulary, is_ranked ? event->top_tokens[entry] : token));
        write_logprob(top, ":", is_ranked ? event->top_logprobs[entry] : event->logprobs[at]);
        is_listed |= is_ranked && event->top_tokens[entry] == token;
    }
    lt_buffer_put(top, "}");
}

static void add_prompt_logprobs(lt_openai_choice *self, const latent_event *event) {
    /* A BOS that the daemon put there is not in the echoed text. */
    lt_string first = token_bytes(self->vocabulary, event->tokens[0]);
    begin_completion_entry(
        self, first, self->text.size >= first.size && first.size && !memcmp(self->text.bytes, first.data, first.size));
    lt_buffer_put(&self->lists.logprobs, "null");
    lt_buffer_put(&self->lists.top, "null");
    for (size_t i = 0; i < event->logprob_count && i + 1 < event->token_count; i++)
        add_completion_logprobs(self, event->tokens[i + 1], event, i);
}

static void add_echo(lt_openai_choice *self, const latent_event *event) {
    lt_buffer_add(&self->text, json_string_value(self->prompt), json_string_length(self->prompt));
    for (size_t i = 0; !json_is_string(self->prompt) && i < event->token_count; i++) {
        lt_string bytes = token_bytes(self->vocabulary, event->tokens[i]);
        lt_buffer_add(&self->text, bytes.data, bytes.size);
    }
    if (self->request->wants_logprobs && event->token_count > 0)
        add_prompt_logprobs(self, event);
}

static void add_tokens(lt_openai_choice *self, const latent_event *event) {
    if (!self->request->hides_reasoning)
        lt_buffer_add(self->request->is_chat ? &self->reasoning : &self->text, event->reasoning, event->reasoning_size);
    lt_buffer_add(&self->text, event->text, event->text_size);
    for (size_t i = 0; self->request->wants_logprobs && i < event->logprob_count; i++) {
        if (self->request->is_chat)
            add_chat_logprobs(self, event, i);
        else
            add_completion_logprobs(self, event->tokens[i], event, i);
    }
}

/* Adds a whole call, or in a stream a piece of one, of which only the first has the id and the name. */
static void add_call(lt_openai_choice *self, const latent_tool_call *call) {
    lt_buffer *out = &self->calls;
    bool is_new = strcmp(call->id, self->last_call_id) != 0;
    snprintf(self->last_call_id, sizeof self->last_call_id, "%s", call->id);
    self->call_count += is_new;
    next_item(out);
    lt_buffer_put(out, "{");
    if (self->request->streams)
        lt_buffer_print(out, "\"index\":%zu,", self->call_count - 1);
    if (is_new) {
        lt_buffer_member(out, "\"id\":", lt_string_of(call->id));
        lt_buffer_member(out, ",\"type\":\"function\",\"function\":{\"name\":", lt_string_of(call->name));
    }
    lt_buffer_member(out, is_new ? ",\"arguments\":" : "\"function\":{\"arguments\":",
                     (lt_string){call->arguments, call->arguments_size});
    lt_buffer_put(out, "}}");
}

bool lt_openai_choice_add(lt_openai_choice *choice, const latent_event *event) {
    if (event->type == LATENT_EVENT_PROMPT)
        add_echo(choice, event);
    else if (event->type == LATENT_EVENT_TOKENS)
        add_tokens(choice, event);
    else if (event->type == LATENT_EVENT_TOOL_DELTA && choice->request->streams)
        add_call(choice, event->tool_delta);
    else if (event->type == LATENT_EVENT_TOOL_CALL && !choice->request->streams)
        add_call(choice, event->tool_call);
    else if (event->type == LATENT_EVENT_FINISH)
        snprintf(choice->finish_reason, sizeof choice->finish_reason, "%s", event->finish_reason);
    else
        return false;
    /* A token of a call's markup has nothing to show. */
    return event->type != LATENT_EVENT_TOKENS || event->text_size + event->reasoning_size + event->logprob_count > 0 ||
           choice->call_count == 0;
}

static void write_text(lt_buffer *out, const char *before, lt_buffer *text) {
    lt_buffer_member(out, before, lt_buffer_view(text));
    out->failed |= text->failed;
    text->size = 0;
}

static void write_list(lt_buffer *out, const char *before, lt_buffer *list) {
    lt_buffer_put(out, before);
    lt_buffer_put(out, "[");
    lt_buffer_move(out, list);
    lt_buffer_put(out, "]");
}

static void write_message(lt_openai_choice *self, lt_buffer *out) {
    lt_buffer_put(out, self->request->streams ? "\"delta\":{" : "\"message\":{");
    if (!self->was_written)
        lt_buffer_put(out, "\"role\":\"assistant\",");
    /* Clients take a null for "no text in this piece", and some end the reasoning at the first string. */
    bool is_null = self->calls.size > 0 || (self->request->streams && (self->was_written || self->reasoning.size > 0));
    if (self->text.size == 0 && !self->text.failed && is_null)
        lt_buffer_put(out, "\"content\":null");
    else
        write_text(out, "\"content\":", &self->text);
    if (self->reasoning.size > 0 || self->reasoning.failed)
        write_text(out, ",\"reasoning_content\":", &self->reasoning);
    if (self->calls.size > 0 || self->calls.failed)
        write_list(out, ",\"tool_calls\":", &self->calls);
    lt_buffer_put(out, "}");
}

static void write_logprobs(lt_openai_choice *self, lt_buffer *out) {
    if (self->request->is_chat) {
        write_list(out, "{\"content\":", &self->lists.tokens);
    } else {
        write_list(out, "{\"tokens\":", &self->lists.tokens);
        write_list(out, ",\"token_logprobs\":", &self->lists.logprobs);
        write_list(out, ",\"top_logprobs\":", &self->lists.top);
        write_list(out, ",\"text_offset\":", &self->lists.offsets);
    }
    lt_buffer_put(out, "}");
}

void lt_openai_choice_write(lt_openai_choice *choice, lt_buffer *out) {
    lt_buffer_print(out, "{\"index\":%zu,", choice->index);
    if (choice->request->is_chat)
        write_message(choice, out);
    else
        write_text(out, "\"text\":", &choice->text);
    lt_buffer_put(out, ",\"logprobs\":");
    if (choice->request->wants_logprobs)
        write_logprobs(choice, out);
    else
        lt_buffer_put(out, "null");
    if (choice->finish_reason[0])
        lt_buffer_print(out, ",\"finish_reason\":\"%s\"}", choice->finish_reason);
    else
        lt_buffer_put(out, ",\"finish_reason\":null}");
    choice->was_written = true;
}

void lt_openai_choice_release(lt_openai_choice *choice) {
    lt_buffer *buffers[] = {&choice->text,           &choice->reasoning, &choice->calls,        &choice->lists.tokens,
                            &choice->lists.logprobs, &choice->lists.top, &choice->lists.offsets};
    for (size_t i = 0; i < LT_COUNT(buffers); i++)
        lt_buffer_release(buffers[i]);
}
