/* A body through every HTTP API. Where it parses, a made-up reply must come out as JSON, whole or in events. */
#include "base/integer.h"
#include "base/json_text.h"
#include "client/http/api/anthropic/response.h"
#include "client/http/api/openai/response.h"
#include "client/http/api/responses/response.h"
#include "client/http/api/tokenize.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return fuzz_mutate_json(data, size, max_size, seed);
}

static void check_output(lt_string out, bool streams) {
    REQUIRE(streams || lt_json_is_object_text(out));
    for (const char *at = out.data, *end; streams && (end = memchr(at, '\n', out.data + out.size - at)); at = end + 1)
        if (strncmp(at, "data: {", 7) == 0)
            REQUIRE(lt_json_is_object_text((lt_string){at + 6, end - at - 6}));
}

/* Reasoning, text, and a call of `f` that never closes, whose arguments are `text` in pieces. */
static void reply_with(const lt_api *api, void *state, const lt_api_request *request, lt_string text) {
    lt_api_reply reply = {.request = request};
    lt_buffer out = {0};
    latent_event event = {.type = LATENT_EVENT_TOKENS, .text = text.data, .reasoning = text.data};
    event.text_size = event.reasoning_size = text.size;
    api->on_event(state, &reply, 0, &event, &out);
    for (lt_string piece; (piece = fuzz_take(&text, 3)).size > 0;) {
        latent_tool_call call = {.id = "1", .name = "f", .arguments = piece.data, .arguments_size = piece.size};
        api->on_event(state, &reply, 0, &(latent_event){.type = LATENT_EVENT_TOOL_DELTA, .tool_delta = &call}, &out);
    }
    event = (latent_event){.type = LATENT_EVENT_FINISH, .finish_reason = "length", .usage = &reply.usage};
    api->on_event(state, &reply, 0, &event, &out);
    api->finish(state, &reply, &out);
    check_output(lt_buffer_view(&out), request->streams);
    lt_buffer_release(&out);
}

static void try_api(const lt_api *api, json_t *body) {
    void *state = calloc(1, api->state_bytes);
    lt_api_request request = {0};
    lt_http_error error = {0};
    const json_t *said = json_object_get(body, "user");
    if (!api->parse(state, body, &request, &error)) {
        lt_buffer out = {0};
        lt_http_error_find_param(&error, api->own_keys);
        api->write_error(NULL, NULL, &error, &out);
        REQUIRE(error.status >= 400 && error.status < 500);
        check_output(lt_buffer_view(&out), false);
        lt_buffer_release(&out);
    } else if (request.job == LT_API_GENERATE && json_is_string(said)) {
        reply_with(api, state, &request, (lt_string){json_string_value(said), json_string_length(said)});
    }
    for (size_t i = 0; i < request.prompt_count; i++)
        latent_request_free(request.prompts[i]);
    free(request.tokens);
    if (api->release)
        api->release(state);
    free(state);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const lt_api *const apis[] = {&lt_openai_chat,        &lt_openai_completions, &lt_openai_responses,
                                         &lt_anthropic_messages, &lt_vllm_tokenize,      &lt_vllm_detokenize};
    json_t *body = lt_json_read((lt_string){(const char *)data, size}, NULL), *before = json_deep_copy(body);
    for (size_t i = 0; json_is_object(body) && i < LT_COUNT(apis); i++) {
        try_api(apis[i], body);
        REQUIRE(json_equal(body, before));
    }
    json_decref(before);
    json_decref(body);
    return 0;
}
