#include "model/chat/template_check.h"

#include "base/chat_json.h"
#include "base/integer.h"
#include "model/chat/jinja/jinja.h"
#include "model/chat/parts.h"
#include "model/tokenizer/unicode.h"

#include <errno.h>
#include <stdlib.h>

/* What a chat has. A sample stands for every chat that has all of its traits. */
enum {
    SYSTEM = 1 << 0,
    NO_SYSTEM = 1 << 1,
    ANSWER = 1 << 2, /* an earlier one */
    REASONING = 1 << 3,
    TYPED_THOUGHT = 1 << 4, /* think tags in an earlier answer */
    TOOLS = 1 << 5,
    CALLS = 1 << 6,
    THINKING = 1 << 7,
    NOT_THINKING = 1 << 8,
    THINKING_UNSAID = 1 << 9,
};

enum { QUOTED_BYTES = 48 };

#define TOOL_NAME "get_time"

static const struct {
    unsigned traits;
    const char *description;
} samples[] = {
    {NO_SYSTEM, "given a question"},
    {SYSTEM, "given a system message"},
    {ANSWER, "given an earlier answer"},
    {ANSWER | REASONING, "given earlier reasoning"},
    {ANSWER | TYPED_THOUGHT, "given think tags in an earlier answer"},
    {NO_SYSTEM | TOOLS, "given tools"},
    {SYSTEM | TOOLS, "given tools"},
    {CALLS, "given tool calls"},
};

/* Each in three modes of thinking at most. */
_Static_assert(3 * LT_COUNT(samples) <= LT_TEMPLATE_SAMPLES, "room for every difference");

/* Templates want calls in different shapes, and agree with the format if they do in any. */
enum { NULL_CONTENT = 1, ARGUMENTS_AS_OBJECT = 2, CALL_SHAPES = 4 };

/* ---- Sample chats ---- */

static json_t *message(const char *role, const char *content) {
    return json_pack("{ss ss?}", "role", role, "content", content);
}

static void add_calls(json_t *messages, unsigned shape) {
    json_t *caller = message("assistant", shape & NULL_CONTENT ? NULL : ""), *calls = json_array();
    json_array_append_new(messages, caller);
    for (int i = 0; i < 2; i++) {
        const char *id = i == 0 ? "call1" : "call2";
        json_t *arguments =
            shape & ARGUMENTS_AS_OBJECT ? json_pack("{ss}", "city", "Oslo") : json_string("{\"city\": \"Oslo\"}");
        json_array_append_new(calls, json_pack("{ss ss s{ss so}}", "id", id, "type", "function", "function", "name",
                                               TOOL_NAME, "arguments", arguments));
        json_array_append_new(messages, json_pack("{ss ss ss}", "role", "tool", "tool_call_id", id, "content", "Noon"));
    }
    json_object_set_new(caller, "tool_calls", calls);
}

/* As a request, which is also the template's variables. Thinking is given in each spelling that templates read. */
static json_t *make_sample(unsigned traits, unsigned shape) {
    json_t *messages = json_array();
    if (!(traits & NO_SYSTEM))
        json_array_append_new(messages, message("system", "Be brief."));
    json_array_append_new(messages, message("user", "Hi"));
    if (traits & ANSWER) {
        json_t *answer = message("assistant", traits & TYPED_THOUGHT ? "<think>Hm.</think>Hello." : "Hello.");
        if (traits & REASONING)
            json_object_set_new(answer, "reasoning_content", json_string("Hm."));
        json_array_append_new(messages, answer);
        json_array_append_new(messages, message("user", "Bye"));
    }
    if (traits & CALLS)
        add_calls(messages, shape);
    json_t *request = json_pack("{so sb}", "messages", messages, "add_generation_prompt", true);
    if (traits & TOOLS)
        json_object_set_new(request, "tools",
                            json_pack("[{ss s{ss ss s{ss s{s{ss}}}}}]", "type", "function", "function", "name",
                                      TOOL_NAME, "description", "Tells the time.", "parameters", "type", "object",
                                      "properties", "city", "type", "string"));
    bool thinks = traits & THINKING;
    if (traits & (THINKING | NOT_THINKING) && !(traits & THINKING_UNSAID))
        json_object_update_new(request, json_pack("{sb sb ss}", "thinking", thinks, "enable_thinking", thinks,
                                                  "thinking_mode", thinks ? "thinking" : "chat"));
    return request;
}

static unsigned traits_of(const lt_format *format, const lt_chat *chat) {
    unsigned traits = lt_chat_has_tools(chat) ? TOOLS : 0;
    for (size_t i = 0; i < chat->message_count; i++) {
        const lt_message *given = &chat->messages[i];
        lt_string before, after;
        if (given->role == LT_ROLE_SYSTEM || given->role == LT_ROLE_DEVELOPER)
            traits |= SYSTEM;
        if (given->role == LT_ROLE_TOOL || given->call_count > 0)
            traits |= CALLS;
        if (given->role == LT_ROLE_ASSISTANT && (i + 1 < chat->message_count || chat->new_turn))
            traits |= ANSWER | (given->reasoning.size > 0 ? REASONING : 0) |
                      (lt_string_split(given->content, LT_THINK_CLOSE, &before, &after) ? TYPED_THOUGHT : 0);
    }
    bool is_unsaid = chat->thinking == LT_THINKING_DEFAULT;
    if (format->thinks == LT_THINKS_ON_REQUEST)
        traits |= lt_chat_asks_to_think(chat) ? THINKING : NOT_THINKING | (is_unsaid ? THINKING_UNSAID : 0);
    return traits & SYSTEM ? traits : traits | NO_SYSTEM;
}

/* ---- Comparing ---- */

typedef struct comparison {
    const lt_text *text;
    const char *template;
    json_t *token_variables;
    bool out_of_memory;
} comparison;

/* Takes the prompt's ids. Both sides pass through the tokenizer, in case it changes text. */
static void decode(comparison *c, lt_prompt *prompt, lt_buffer *written) {
    written->size = 0;
    for (size_t i = 0; i < prompt->tokens.count; i++)
        c->out_of_memory |= lt_buffer_append(written, lt_text_token(c->text, prompt->tokens.ids[i])) < 0;
    free(prompt->tokens.ids);
}

static int write_both(comparison *c, json_t *request, lt_buffer *ours, lt_buffer *theirs, lt_error *error) {
    lt_arena arena = {0};
    lt_chat chat;
    lt_prompt prompt;
    int status = json_object_update(request, c->token_variables) < 0
                     ? lt_fail(error, -ENOMEM, "out of memory")
                     : lt_chat_from_json(request, LT_REFUSE_UNKNOWN_KEYS, &arena, &chat, error);
    if (status == 0 && (status = lt_text_encode_chat(c->text, &chat, SIZE_MAX, &prompt, error)) == 0)
        decode(c, &prompt, ours);
    lt_arena_release(&arena);
    if (status == 0 && (status = lt_jinja_render(c->template, request, theirs, error)) == 0 &&
        (status = lt_text_encode(c->text, lt_buffer_view(theirs), SIZE_MAX, &prompt, error)) == 0)
        decode(c, &prompt, theirs);
    c->out_of_memory |= status == -ENOMEM;
    return status;
}

/* R1's first template and R1-0528's leave the opening think tag to the model. */
static bool agrees(const lt_format *format, lt_string ours, lt_string theirs) {
    if (format->thinks == LT_THINKS_ALWAYS && ours.size == theirs.size + strlen(LT_THINK_OPEN "\n") &&
        lt_string_ends_with(ours, LT_THINK_OPEN "\n"))
        ours.size = theirs.size;
    return lt_string_equal(ours, theirs);
}

static void quote_from(lt_buffer *out, lt_string text, size_t start) {
    text = lt_string_slice(text, start, LT_MIN(text.size, start + QUOTED_BYTES));
    if (text.size > 0)
        lt_buffer_quote(out, text.data, lt_utf8_valid_prefix(text));
    else
        lt_buffer_put(out, "nothing more");
}

static void describe(const comparison *c, lt_string ours, lt_string theirs, lt_error *difference) {
    size_t same = 0;
    while (same < LT_MIN(ours.size, theirs.size) && ours.data[same] == theirs.data[same])
        same++;
    /* Quoting starts at a whole character, or at the tag that the difference is in. */
    same = lt_utf8_valid_prefix(lt_string_slice(ours, 0, same));
    const char *tag = memrchr(ours.data, '<', same);
    if (tag && !memchr(tag, '>', same - (size_t)(tag - ours.data)))
        same = (size_t)(tag - ours.data);
    lt_buffer words = {0};
    quote_from(&words, theirs, same);
    lt_buffer_print(&words, " where the format %s writes ", c->text->format.spec->name);
    quote_from(&words, ours, same);
    lt_error_set(difference, "writes %.*s", (int)words.size, lt_buffer_view(&words).data);
    lt_buffer_release(&words);
}

/* False if the template writes the sample otherwise. `difference` is that of the first shape whose tools it knows. */
static bool compare_shape(comparison *c, unsigned traits, unsigned shape, bool *knows_tools, lt_error *difference) {
    json_t *request = make_sample(traits, shape);
    lt_buffer ours = {0}, theirs = {0};
    lt_error cause;
    int status = write_both(c, request, &ours, &theirs, &cause);
    lt_string written = lt_buffer_view(&theirs), before, after;
    bool is_same = status == 0 && agrees(&c->text->format, lt_buffer_view(&ours), written);
    if (status < 0 && !*knows_tools)
        lt_error_set(difference, "cannot be checked against the format %s, since %s", c->text->format.spec->name,
                     cause.message);
    else if (status == 0 && !is_same && !*knows_tools)
        describe(c, lt_buffer_view(&ours), written, difference);
    *knows_tools |= status == -ENOTSUP || (status == 0 && lt_string_split(written, TOOL_NAME, &before, &after));
    lt_buffer_release(&ours);
    lt_buffer_release(&theirs);
    json_decref(request);
    return is_same;
}

/* Many templates know no tools and leave them to the caller, which is no difference. */
static bool compare_sample(comparison *c, unsigned traits, lt_error *difference) {
    bool knows_tools = false;
    for (unsigned shape = 0; shape < (traits & CALLS ? CALL_SHAPES : 1); shape++)
        if (compare_shape(c, traits, shape, &knows_tools, difference))
            return true;
    return traits & (TOOLS | CALLS) && !knows_tools;
}

/* A sample that is not about the system message is tried with one and without, since a difference in either would
 * otherwise show in it too. */
static bool has_difference(comparison *c, unsigned traits, lt_error *difference) {
    if (traits & (SYSTEM | NO_SYSTEM))
        return !compare_sample(c, traits, difference);
    return !compare_sample(c, traits | SYSTEM, difference) && !compare_sample(c, traits | NO_SYSTEM, difference);
}

/* Where the template leaves a typed thought in place, lt_chat_normalize reads it as reasoning on purpose. */
static bool applies(const lt_format *format, unsigned traits) {
    if (traits & TYPED_THOUGHT)
        return format->spec->cuts_typed_reasoning || format->thinks == LT_THINKS_NEVER;
    return format->spec->calls || !(traits & (TOOLS | CALLS));
}

static json_t *token_text(const lt_text *text, int32_t token) {
    lt_string bytes = lt_text_token(text, token);
    return json_stringn_nocheck(bytes.data, bytes.size);
}

int lt_template_compare(const lt_text *text, const char *template, int32_t bos, int32_t eos,
                        lt_template_differences *differences) {
    const lt_chat_format *spec = text->format.spec;
    comparison c = {text, template,
                    json_pack("{so so}", "bos_token", token_text(text, bos), "eos_token", token_text(text, eos)),
                    false};
    static const unsigned modes[] = {NOT_THINKING, THINKING, NOT_THINKING | THINKING_UNSAID};
    bool has_switch = text->format.thinks == LT_THINKS_ON_REQUEST;
    size_t mode_count = !has_switch ? 1 : spec->template_thinks_only_if_asked ? 3 : 2;
    for (size_t i = 0; i < LT_COUNT(samples); i++) {
        for (size_t mode = 0; mode < mode_count && applies(&text->format, samples[i].traits); mode++) {
            unsigned traits = samples[i].traits | (has_switch ? modes[mode] : 0);
            lt_error difference;
            if (!has_difference(&c, traits, &difference))
                continue;
            differences->items[differences->count].traits = traits;
            lt_error_set(&differences->items[differences->count++].refusal,
                         "%s%s, the model's chat template %s. Send a raw prompt, or pass --chat-format %s to use "
                         "that format anyway",
                         samples[i].description, traits & THINKING ? " and thinking" : "", difference.message,
                         spec->name);
        }
    }
    json_decref(c.token_variables);
    return c.out_of_memory ? -ENOMEM : 0;
}

int lt_template_check(const lt_text *text, const lt_chat *chat, lt_error *error) {
    const lt_template_differences *differences = &text->template_differences;
    unsigned traits = differences->count > 0 ? traits_of(&text->format, chat) : 0;
    for (size_t i = 0; i < differences->count; i++)
        if ((differences->items[i].traits & ~traits) == 0)
            return lt_fail(error, -ENOTSUP, "messages cannot be used: %s", differences->items[i].refusal.message);
    return 0;
}
