#include "client/http/api/tokenize.h"

#include "client/http/api/openai/choice.h"
#include "client/http/api/openai/error.h"
#include "client/http/api/settings.h"
#include "client/lib/request_json.h"

static const char tokenize_keys[] = " return_token_strs ", detokenize_keys[] = " tokens ";

/* The state of both is the reply's members that the daemon's one event gives. */
static void release(void *state) {
    lt_buffer_release(state);
}

static bool parse_tokenize(void *state, json_t *body, lt_api_request *request, lt_http_error *error) {
    (void)state;
    lt_request_keys keys;
    lt_error cause;
    lt_setting wants_texts = {"return_token_strs", lt_json_member(body, "return_token_strs")};
    int status = lt_api_read_keys(body, tokenize_keys, &keys, request, &cause);
    if (status == 0)
        status = lt_api_read_flag(wants_texts, &request->needs_vocabulary, &cause);
    if (status == 0)
        status = lt_request_json_fill(request->prompts[request->prompt_count++] = latent_request_new(), &keys, &cause);
    lt_request_keys_release(&keys);
    request->job = LT_API_TOKENIZE;
    request->streams = false;
    return lt_http_check_parsed(error, status, &cause);
}

/* A long prompt has too many ids for a call of printf each. */
static void write_id(int32_t id, bool is_first, lt_buffer *out) {
    char text[16], *start = text + sizeof text;
    do
        *--start = (char)('0' + id % 10);
    while (id /= 10);
    if (!is_first)
        *--start = ',';
    lt_buffer_add(out, start, (size_t)(text + sizeof text - start));
}

static void on_tokens(void *state, const lt_api_reply *reply, size_t prompt, const latent_event *event,
                      lt_buffer *out) {
    (void)prompt, (void)out;
    lt_buffer *members = state;
    lt_buffer_print(members, "\"count\":%zu,\"tokens\":[", event->token_count);
    for (size_t i = 0; i < event->token_count; i++)
        write_id(event->tokens[i], i == 0, members);
    lt_buffer_put(members, reply->vocabulary ? "],\"token_strs\":[" : "],\"token_strs\":null");
    for (size_t i = 0; reply->vocabulary && i < event->token_count; i++) {
        lt_buffer_put(members, i ? "," : "");
        lt_openai_write_token(members, reply->vocabulary, event->tokens[i]);
    }
    lt_buffer_print(members, "%s,\"max_model_len\":%u", reply->vocabulary ? "]" : "", reply->context_tokens);
}

static bool parse_detokenize(void *state, json_t *body, lt_api_request *request, lt_http_error *error) {
    (void)state;
    lt_request_keys keys;
    lt_error cause;
    int status = lt_api_read_keys(body, detokenize_keys, &keys, request, &cause);
    if (status == 0)
        status =
            lt_json_read_ids("tokens", lt_json_member(body, "tokens"), &request->tokens, &request->token_count, &cause);
    lt_request_keys_release(&keys);
    request->job = LT_API_DETOKENIZE;
    request->streams = false;
    return lt_http_check_parsed(error, status, &cause);
}

static void on_text(void *state, const lt_api_reply *reply, size_t prompt, const latent_event *event, lt_buffer *out) {
    (void)reply, (void)prompt, (void)out;
    lt_buffer_member(state, "\"prompt\":", (lt_string){event->text, event->text_size});
}

static void finish(void *state, const lt_api_reply *reply, lt_buffer *out) {
    (void)reply;
    lt_buffer_put(out, "{");
    lt_buffer_move(out, state);
    lt_buffer_put(out, "}");
}

const lt_api lt_vllm_tokenize = {
    .route = "/tokenize",
    .own_keys = tokenize_keys,
    .state_bytes = sizeof(lt_buffer),
    .parse = parse_tokenize,
    .on_event = on_tokens,
    .finish = finish,
    .write_error = lt_openai_write_error,
    .release = release,
};

const lt_api lt_vllm_detokenize = {
    .route = "/detokenize",
    .own_keys = detokenize_keys,
    .state_bytes = sizeof(lt_buffer),
    .parse = parse_detokenize,
    .on_event = on_text,
    .finish = finish,
    .write_error = lt_openai_write_error,
    .release = release,
};
