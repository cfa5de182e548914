#include "client/http/api/anthropic/request.h"

#include "client/http/api/chat_builder.h"

#include <errno.h>
#include <math.h>

const char lt_anthropic_keys[] = " messages system tools tool_choice thinking output_config output_format"
                                 " cache_control mcp_servers container compaction thread ";

static const char *const hosted_features[] = {"mcp_servers", "container", "compaction", "thread", NULL};

/* ---- Content ---- */

static int not_text(const json_t *block, lt_error *error) {
    lt_string type = lt_api_text(block, "type");
    if (type.size == 0 || lt_api_has_type(block, "text"))
        return lt_fail(error, -EINVAL, "a block must have a type, and a text block its text");
    return lt_fail(error, -ENOTSUP, "a block of type \"%.50s\" is not supported: the model reads only text", type.data);
}

/* Claude Code opens its system prompt with a line that changes with each request, so that no prefix would be cached. */
static lt_string without_billing_line(lt_string text) {
    static const char start[] = "x-anthropic-billing-header:";
    if (strncmp(text.data, start, strlen(start)) != 0)
        return text;
    size_t end = strcspn(text.data, "\n");
    return lt_string_slice(text, end + strspn(text.data + end, "\n"), text.size);
}

/* `block` is a string, or a block that comes to text. */
static int add_text_block(lt_chat_builder *builder, const json_t *block, lt_error *error) {
    const json_t *text = block, *source = lt_json_member(block, "source");
    if (lt_api_has_type(block, "text")) {
        text = lt_json_member(block, "text");
    } else if (lt_api_has_type(block, "tool_reference")) { /* every tool is declared, so its name is enough */
        text = lt_json_member(block, "tool_name");
    } else if (lt_api_has_type(block, "document") && lt_api_has_type(source, "text")) {
        lt_chat_builder_add_text(builder, lt_api_text(block, "title"));
        lt_chat_builder_add_text(builder, lt_api_text(block, "context"));
        text = lt_json_member(source, "data");
    }
    if (!json_is_string(text))
        return not_text(block, error);
    lt_string given = {json_string_value(text), json_string_length(text)};
    lt_chat_builder_add_text(builder, builder->open.role == LT_ROLE_SYSTEM ? without_billing_line(given) : given);
    return 0;
}

/* `content` is absent, a string or a list of such blocks. */
static int add_text_blocks(lt_chat_builder *builder, const json_t *content, lt_error *error) {
    int status = content && !json_is_array(content) ? add_text_block(builder, content, error) : 0;
    for (size_t i = 0; i < json_array_size(content) && status == 0; i++)
        status = add_text_block(builder, json_array_get(content, i), error);
    return status;
}

/* No prompt format has a place for `is_error`, so the text says it. */
static int add_result(lt_chat_builder *builder, const json_t *block, lt_error *error) {
    lt_chat_builder_begin(builder, LT_ROLE_TOOL);
    builder->open.tool_call_id = lt_api_text(block, "tool_use_id");
    if (json_is_true(lt_json_member(block, "is_error")))
        lt_chat_builder_add_text(builder, lt_string_of("Error:"));
    return add_text_blocks(builder, lt_json_member(block, "content"), error);
}

static int add_call(lt_chat_builder *builder, const json_t *block, lt_error *error) {
    const json_t *input = lt_json_member(block, "input");
    lt_tool_call call = {lt_api_text(block, "id"), lt_api_text(block, "name"), lt_string_of("")};
    if (call.name.size == 0 || !json_is_object(input))
        return lt_fail(error, -EINVAL, "a tool_use needs a name, and an object as its input");
    call.arguments = lt_chat_builder_write_json(builder, input);
    lt_chat_builder_add_call(builder, call);
    return 0;
}

static int add_block(lt_chat_builder *builder, lt_chat_role role, const json_t *block, lt_error *error) {
    if (role == LT_ROLE_USER && lt_api_has_type(block, "tool_result"))
        return add_result(builder, block, error);
    lt_chat_builder_continue(builder, role);
    if (role == LT_ROLE_ASSISTANT && lt_api_has_type(block, "tool_use"))
        return add_call(builder, block, error);
    /* Redacted thinking is another model's ciphertext. */
    if (role != LT_ROLE_ASSISTANT ||
        !(lt_api_has_type(block, "thinking") || lt_api_has_type(block, "redacted_thinking")))
        return add_text_block(builder, block, error);
    if (!lt_chat_builder_add_opaque_reasoning(builder, lt_api_text(block, "signature")))
        lt_chat_builder_add_reasoning(builder, lt_api_text(block, "thinking"));
    return 0;
}

/* Messages in a row with one role are one turn. */
static int add_message(lt_chat_builder *builder, const json_t *message, lt_error *error) {
    const json_t *content = lt_json_member(message, "content");
    lt_chat_role role;
    if (lt_role_parse(lt_api_text(message, "role"), &role, NULL) < 0 || role > LT_ROLE_SYSTEM)
        return lt_api_must_be("role", "\"user\", \"assistant\" or \"system\"", error);
    if (json_is_string(content))
        return add_block(builder, role, content, error);
    if (!json_is_array(content))
        return lt_api_must_be("content", "a string or a list of blocks", error);
    if (json_array_size(content) == 0)
        lt_chat_builder_continue(builder, role);
    for (size_t i = 0; i < json_array_size(content); i++) {
        int status = add_block(builder, role, json_array_get(content, i), error);
        if (status < 0)
            return lt_fail(error, status, "content[%zu]: %s", i, error->message);
    }
    return 0;
}

static int read_messages(lt_chat_builder *builder, const json_t *body, lt_error *error) {
    const json_t *system = lt_json_member(body, "system"), *messages = lt_json_member(body, "messages");
    if (json_array_size(messages) == 0)
        return lt_api_must_be("messages", "a list of at least one message", error);
    if (!lt_json_asks_for_nothing(system)) {
        lt_chat_builder_begin(builder, LT_ROLE_SYSTEM);
        int status = add_text_blocks(builder, system, error);
        if (status < 0)
            return lt_fail(error, status, "system: %s", error->message);
    }
    for (size_t i = 0; i < json_array_size(messages); i++) {
        int status = add_message(builder, json_array_get(messages, i), error);
        if (status < 0)
            return lt_fail(error, status, "messages[%zu]: %s", i, error->message);
    }
    return 0;
}

/* ---- Tools ---- */

/* Examples of the input follow the description. */
static int add_tool(lt_chat_builder *builder, const json_t *tool, lt_error *error) {
    if (lt_json_member(tool, "type") && !lt_api_has_type(tool, "custom"))
        return lt_fail(error, -ENOTSUP, "has the type \"%.50s\", but only tools with an input_schema are supported",
                       lt_api_text(tool, "type").data);
    const json_t *examples = lt_json_member(tool, "input_examples");
    lt_buffer description = {0};
    lt_buffer_append(&description, lt_api_text(tool, "description"));
    if (json_array_size(examples) > 0)
        lt_buffer_print(&description, "\n\nExamples of the input: %s",
                        lt_chat_builder_write_json(builder, examples).data);
    builder->failed |= description.failed;
    int status = lt_chat_builder_add_tool(builder, lt_api_text(tool, "name"), lt_buffer_view(&description),
                                          lt_json_member(tool, "input_schema"),
                                          json_is_true(lt_json_member(tool, "strict")), error);
    lt_buffer_release(&description);
    return status;
}

static int read_tools(lt_chat_builder *builder, const json_t *body, lt_error *error) {
    const json_t *tools = lt_json_member(body, "tools"), *choice = lt_json_member(body, "tool_choice");
    if (tools && !json_is_array(tools))
        return lt_api_must_be("tools", "a list", error);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        int status = add_tool(builder, json_array_get(tools, i), error);
        if (status < 0)
            return lt_fail(error, status, "tools[%zu] %s", i, error->message);
    }
    lt_chat *chat = &builder->chat;
    chat->one_call = json_is_true(lt_json_member(choice, "disable_parallel_tool_use"));
    if (lt_api_has_type(choice, "tool"))
        chat->tool_name = lt_api_text(choice, "name");
    if (chat->tool_name.size > 0 || lt_api_has_type(choice, "any"))
        chat->tool_choice = LT_TOOLS_REQUIRED;
    else if (lt_api_has_type(choice, "none"))
        chat->tool_choice = LT_TOOLS_NONE;
    else if (choice && !lt_api_has_type(choice, "auto"))
        return lt_api_must_be("tool_choice", "of the type \"auto\", \"any\" or \"none\", or \"tool\" with a name",
                              error);
    return 0;
}

/* ---- Settings ---- */

/* Agents ask every model to think. An effort turns thinking on, but is no error for a model that never reasons. */
static int read_thinking(lt_anthropic_request *own, const json_t *body, lt_request_keys *keys, lt_error *error) {
    json_t *thinking = lt_json_member(body, "thinking");
    json_t *effort = lt_json_member(lt_json_member(body, "output_config"), "effort");
    bool is_off = lt_api_has_type(thinking, "disabled");
    if (thinking && !is_off && !lt_is_listed(" enabled adaptive between_tools ", lt_api_text(thinking, "type").data))
        return lt_api_must_be("thinking", "of the type \"enabled\", \"adaptive\" or \"disabled\"", error);
    lt_log_unknown_members("thinking", thinking, " type display budget_tokens ");
    own->omits_thinking = lt_json_is_word(lt_json_member(thinking, "display"), "omitted");
    int status = 0;
    if (is_off)
        status = json_object_set_new(keys->chat, "thinking", json_false());
    else if (thinking || effort)
        status =
            json_object_set_new(keys->chat, "reasoning_effort", effort ? json_incref(effort) : json_string("medium"));
    if (status < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    return lt_request_keys_set(keys, LT_KEY_THINKING_BUDGET, "thinking.budget_tokens",
                               lt_json_member(thinking, "budget_tokens"), error);
}

/* output_format is the beta's name for it. */
static int read_format(const json_t *body, lt_request_keys *keys, lt_error *error) {
    json_t *config = lt_json_member(body, "output_config");
    lt_log_unknown_members("output_config", config, " effort format ");
    const json_t *format = lt_json_member(config, "format");
    const char *name = format ? "output_config.format" : "output_format";
    if (!format && !(format = lt_json_member(body, name)))
        return 0;
    if (!lt_api_has_type(format, "json_schema") || !lt_json_member(format, "schema"))
        return lt_api_must_be(name, "of the type \"json_schema\", with a schema", error);
    return lt_request_keys_set(keys, LT_KEY_JSON_SCHEMA, name, lt_json_member(format, "schema"), error);
}

bool lt_anthropic_request_parse(lt_anthropic_request *own, json_t *body, lt_api_request *request,
                                lt_http_error *error) {
    lt_request_keys keys;
    lt_chat_builder builder = {0};
    lt_error cause;
    int status = lt_api_read_keys(body, lt_anthropic_keys, &keys, request, &cause);
    if (status == 0)
        status = lt_api_refuse_members(body, hosted_features, "the gateway keeps no state and runs no tools", &cause);
    if (status == 0)
        status = read_messages(&builder, body, &cause);
    if (status == 0)
        status = read_tools(&builder, body, &cause);
    if (status == 0)
        status = read_thinking(own, body, &keys, &cause);
    if (status == 0)
        status = read_format(body, &keys, &cause);
    if (status == 0)
        status = lt_chat_builder_finish(&builder, &keys, request, &cause);
    const json_t *limit = keys.settings[LT_KEY_MAX_TOKENS].value;
    own->max_tokens = limit ? json_number_value(limit) : INFINITY;
    lt_chat_builder_release(&builder);
    lt_request_keys_release(&keys);
    return lt_http_check_parsed(error, status, &cause);
}
