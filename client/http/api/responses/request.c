#include "client/http/api/responses/request.h"

#include "base/integer.h"
#include "client/http/api/responses/tools.h"

#include <errno.h>
#include <stdlib.h>

/* max_tool_calls counts only the tools that OpenAI runs itself. With any `truncation`, an overflow is an error. */
const char lt_responses_keys[] = " input instructions tools tool_choice parallel_tool_calls text include max_tool_calls"
                                 " truncation previous_response_id conversation prompt background ";

static const char *const stateful_features[] = {"previous_response_id", "conversation", "prompt", "background", NULL};
static const char no_state[] = "the gateway keeps no state, so send the whole conversation as input";

/* ---- Input items ---- */

/* `content` is a string or a list of parts. */
static int add_parts(lt_chat_builder *builder, const json_t *content, const char *key, lt_error *error) {
    if (json_is_string(content))
        lt_chat_builder_add_text(builder, (lt_string){json_string_value(content), json_string_length(content)});
    else if (!json_is_array(content))
        return lt_api_must_be(key, "a string or a list of parts", error);
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        const char *type = lt_api_text(part, "type").data, *member = !strcmp(type, "refusal") ? type : "text";
        if (*type && !lt_is_listed(" input_text output_text text refusal ", type))
            return lt_fail(error, -ENOTSUP, "%s[%zu] of type \"%.50s\" is not supported: the model reads only text",
                           key, i, type);
        if (!json_is_string(lt_json_member(part, member)))
            return lt_fail(error, -EINVAL, "%s[%zu] needs its %s", key, i, member);
        lt_chat_builder_add_text(builder, lt_api_text(part, member));
    }
    return 0;
}

/* An assistant's reasoning, text and calls are items of their own, and together one message. */
static int add_message(lt_chat_builder *builder, const json_t *item, lt_error *error) {
    lt_chat_role role;
    if (lt_role_parse(lt_api_text(item, "role"), &role, NULL) < 0 || role == LT_ROLE_TOOL)
        return lt_api_must_be("role", "\"user\", \"assistant\", \"system\" or \"developer\"", error);
    (role == LT_ROLE_ASSISTANT ? lt_chat_builder_continue : lt_chat_builder_begin)(builder, role);
    return add_parts(builder, lt_json_member(item, "content"), "content", error);
}

/* Clients keep different fields of it. A summary stands in only for a text that is lost. */
static void add_reasoning(lt_chat_builder *builder, const json_t *item) {
    lt_chat_builder_continue(builder, LT_ROLE_ASSISTANT);
    if (lt_chat_builder_add_opaque_reasoning(builder, lt_api_text(item, "encrypted_content")))
        return;
    const json_t *parts = lt_json_member(item, "content");
    parts = json_array_size(parts) > 0 ? parts : lt_json_member(item, "summary");
    for (size_t i = 0; i < json_array_size(parts); i++)
        lt_chat_builder_add_reasoning(builder, lt_api_text(json_array_get(parts, i), "text"));
}

static int add_call(lt_chat_builder *builder, const json_t *item, lt_error *error) {
    bool is_custom = lt_api_has_type(item, "custom_tool_call");
    const char *key = is_custom ? "input" : "arguments";
    if (lt_api_text(item, "name").size == 0 || !json_is_string(lt_json_member(item, key)))
        return lt_fail(error, -EINVAL, "a call needs a name, and a string as its %s", key);
    lt_string given = lt_api_text(item, key);
    lt_chat_builder_continue(builder, LT_ROLE_ASSISTANT);
    lt_chat_builder_add_call(builder,
                             (lt_tool_call){lt_api_text(item, "call_id"), lt_responses_declared_name(builder, item),
                                            is_custom ? lt_custom_arguments(builder, given) : given});
    return 0;
}

static int add_item(lt_responses_request *own, lt_chat_builder *builder, const json_t *item, lt_error *error) {
    const char *type = lt_api_text(item, "type").data;
    if (!strcmp(type, "item_reference") || (!*type && !lt_json_member(item, "role") && lt_json_member(item, "id")))
        return lt_fail(error, -ENOTSUP, "an item_reference is not supported: %s, with store false", no_state);
    if (!*type || !strcmp(type, "message"))
        return add_message(builder, item, error);
    if (lt_is_listed(" function_call custom_tool_call ", type))
        return add_call(builder, item, error);
    if (lt_is_listed(" function_call_output custom_tool_call_output ", type)) {
        lt_chat_builder_begin(builder, LT_ROLE_TOOL);
        builder->open.tool_call_id = lt_api_text(item, "call_id");
        return add_parts(builder, lt_json_member(item, "output"), "output", error);
    }
    if (!strcmp(type, "additional_tools"))
        return lt_responses_add_tools(builder, lt_json_member(item, "tools"), own->tools, error);
    if (strcmp(type, "reasoning") != 0)
        return lt_fail(error, -ENOTSUP, "an item of type \"%.50s\" is not supported", type);
    add_reasoning(builder, item);
    return 0;
}

static int read_input(lt_responses_request *own, lt_chat_builder *builder, const json_t *body, lt_error *error) {
    const json_t *instructions = lt_json_member(body, "instructions"), *input = lt_json_member(body, "input");
    if (instructions && !json_is_string(instructions))
        return lt_api_must_be("instructions", "a string", error);
    if (json_string_length(instructions) > 0) {
        lt_chat_builder_begin(builder, LT_ROLE_SYSTEM);
        lt_chat_builder_add_text(builder, lt_api_text(body, "instructions"));
    }
    if (json_is_string(input)) {
        lt_chat_builder_begin(builder, LT_ROLE_USER);
        lt_chat_builder_add_text(builder, lt_api_text(body, "input"));
    }
    for (size_t i = 0; i < json_array_size(input); i++) {
        int status = add_item(own, builder, json_array_get(input, i), error);
        if (status < 0)
            return lt_fail(error, status, "input[%zu]: %s", i, error->message);
    }
    if (!builder->is_open || (input && !json_is_string(input) && !json_is_array(input)))
        return lt_api_must_be("input", "a string or a list of at least one item", error);
    /* A last turn of the assistant's is continued only if it was cut. */
    const char *last = lt_api_text(json_array_get(input, json_array_size(input) - 1), "status").data;
    builder->chat.new_turn = builder->open.role == LT_ROLE_ASSISTANT && !lt_is_listed(" incomplete in_progress ", last);
    return 0;
}

/* ---- Settings ---- */

static int read_format(json_t *text, lt_request_keys *keys, lt_error *error) {
    if (text && !json_is_object(text))
        return lt_api_must_be("text", "an object", error);
    lt_log_unknown_members("text", text, " format ");
    json_t *format = lt_json_member(text, "format");
    if (!format)
        return 0;
    if (!lt_api_has_type(format, "json_schema"))
        return lt_request_keys_set(keys, LT_KEY_RESPONSE_FORMAT, "text.format", format, error);
    json_t *schema = lt_json_member(format, "schema");
    return schema ? lt_request_keys_set(keys, LT_KEY_JSON_SCHEMA, "text.format.schema", schema, error)
                  : lt_api_must_be("text.format.schema", "given", error);
}

/* Its other words concern the tools that OpenAI runs itself. */
static int read_include(lt_responses_request *own, const json_t *include, lt_error *error) {
    for (size_t i = 0; i < json_array_size(include); i++) {
        own->seals_reasoning |= lt_json_is_word(json_array_get(include, i), "reasoning.encrypted_content");
        if (lt_json_is_word(json_array_get(include, i), "message.output_text.logprobs"))
            return lt_fail(error, -ENOTSUP, "include: log-probabilities are not supported in this API");
    }
    return 0;
}

static int make_echo(lt_responses_request *own, const json_t *body, lt_api_request *request, lt_error *error) {
    static const char *const echoed[] = {"instructions", "max_output_tokens",
                                         "metadata",     "parallel_tool_calls",
                                         "reasoning",    "temperature",
                                         "text",         "tool_choice",
                                         "tools",        "top_p"};
    json_t *echo = json_pack("{s:b, s:n, s:s, s:b, s:s, s:[]}", "store", false, "previous_response_id", "truncation",
                             "disabled", "parallel_tool_calls", true, "tool_choice", "auto", "tools");
    int status = 0;
    for (size_t i = 0; i < LT_COUNT(echoed); i++) {
        json_t *given = lt_json_member(body, echoed[i]);
        if (given || !json_object_get(echo, echoed[i]))
            status |= json_object_set(echo, echoed[i], given ? given : json_null());
    }
    own->echo = status == 0 ? json_dumps(echo, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15)) : NULL;
    json_decref(echo);
    if (!own->echo)
        return lt_fail(error, -ENOMEM, "out of memory");
    request->kept_bytes = 3 * strlen(own->echo); /* a stream's first two events repeat it */
    return 0;
}

bool lt_responses_request_parse(lt_responses_request *own, json_t *body, lt_api_request *request,
                                lt_http_error *error) {
    lt_request_keys keys;
    lt_chat_builder builder = {0};
    lt_error cause;
    own->tools = json_object();
    int status = lt_api_read_keys(body, lt_responses_keys, &keys, request, &cause);
    if (status == 0)
        status = lt_api_refuse_members(body, stateful_features, no_state, &cause);
    if (status == 0)
        status = lt_responses_add_tools(&builder, lt_json_member(body, "tools"), own->tools, &cause);
    if (status == 0)
        status = lt_responses_read_tool_choice(&builder, body, &cause);
    if (status == 0)
        status = read_input(own, &builder, body, &cause);
    if (status == 0)
        status = read_format(lt_json_member(body, "text"), &keys, &cause);
    if (status == 0)
        status = read_include(own, lt_json_member(body, "include"), &cause);
    if (status == 0)
        status = lt_chat_builder_finish(&builder, &keys, request, &cause);
    if (status == 0)
        status = make_echo(own, body, request, &cause);
    lt_chat_builder_release(&builder);
    lt_request_keys_release(&keys);
    return lt_http_check_parsed(error, status, &cause);
}

void lt_responses_request_release(lt_responses_request *own) {
    json_decref(own->tools);
    free(own->echo);
}
