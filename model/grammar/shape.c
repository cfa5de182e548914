/* Calls are spelled as the prompt format writes them. A strict tool's schema is enforced or refused. Another tool's is
 * enforced as far as it can be where no text is allowed beside the calls, and otherwise not at all. */
#include "model/grammar/shape.h"

#include <errno.h>

#include "model/chat/tool_parser.h"
#include "model/grammar/regex.h"
#include "model/grammar/value_rules.h"
#include "model/tokenizer/unicode.h"

static const char *text_field(const lt_reply_shape *shape) {
    return shape->schema ? "json_schema" : shape->regex ? "regex" : shape->one_of_count > 0 ? "one_of" : NULL;
}

bool lt_shape_is_free_text(const lt_reply_shape *shape) {
    return shape->chat->tool_choice != LT_TOOLS_REQUIRED && !text_field(shape);
}

const char *lt_shape_field(const lt_reply_shape *shape) {
    const lt_chat *chat = shape->chat;
    if (!lt_shape_is_free_text(shape))
        return chat->tool_choice == LT_TOOLS_REQUIRED ? "tool_choice" : text_field(shape);
    if (!lt_chat_has_tools(chat))
        return NULL;
    for (size_t list = 0; list <= chat->message_count; list++) {
        lt_tools tools = lt_chat_tools(chat, list);
        for (size_t i = 0; i < tools.count; i++)
            if (tools.items[i].strict)
                return "strict";
    }
    return chat->allowed_tool_count > 0 ? "allowed_tools" : NULL;
}

static void add_to_key(lt_buffer *key, char kind, lt_string text) {
    lt_buffer_print(key, "%c%zu:", kind, text.size);
    lt_buffer_append(key, text);
}

void lt_shape_key(const lt_reply_shape *shape, lt_buffer *key) {
    const lt_chat *chat = shape->chat;
    lt_buffer_print(key, "%d %d %d", shape->start, chat->tool_choice, chat->tool_name.size > 0 || chat->one_call);
    if (shape->schema || shape->regex)
        add_to_key(key, shape->schema ? 'j' : 'r', shape->schema ? *shape->schema : *shape->regex);
    for (size_t i = 0; i < shape->one_of_count; i++)
        add_to_key(key, 'o', shape->one_of[i]);
    for (size_t list = 0; list <= chat->message_count; list++) {
        lt_tools tools = lt_chat_tools(chat, list);
        for (const lt_tool *tool = tools.items; tools.count-- > 0; tool++) {
            add_to_key(key, lt_chat_allows_tool(chat, tool->name) ? 'a' : 'n', tool->name);
            add_to_key(key, tool->strict ? 's' : 'l', tool->parameters);
        }
    }
}

typedef struct writer {
    const lt_reply_shape *shape;
    const lt_call_syntax *syntax;
    bool spells_think_close;
    lt_ebnf *grammar;
    const char *field;   /* being compiled; NULL for a tool */
    const lt_tool *tool; /* likewise */
    lt_rule arguments;   /* that tool's */
    lt_grammar_source source;
} writer;

static const char *literal(const writer *w, const char *text) {
    return lt_ebnf_literal(w->grammar, lt_string_of(text));
}

static lt_rule satisfiable(const writer *w, lt_rule rule, const char *otherwise) {
    if (!lt_rule_is_productive(w->grammar, rule))
        lt_builder_fail(w->grammar->builder, -EINVAL, "%s", otherwise);
    return rule;
}

/* ---- Calls ---- */

/* Whether the parser gives this name back from a call that the grammar spells. */
static bool is_readable(const writer *w, const lt_tool *tool) {
    const lt_call_syntax *s = w->syntax;
    const char *sample = lt_builder_print(w->grammar->builder, "%s%s%.*s%s%s%s%s", s->open, s->before_name,
                                          (int)tool->name.size, tool->name.data, s->after_name,
                                          s->style == LT_CALL_STYLE_DSML ? "" : "{}", s->after_arguments, s->close);
    lt_call_parser *parser = lt_call_parser_new(s, &(lt_chat){.tools = {tool, 1}});
    size_t count = 0;
    const lt_call_delta *deltas = NULL;
    bool has_memory = parser && lt_call_parser_feed(parser, lt_string_of(sample)) == 0 &&
                      lt_call_parser_take_deltas(parser, &deltas, &count) == 0;
    bool is_same = count == 1 && deltas->arguments.size > 0 && lt_string_equal(deltas->name, tool->name);
    lt_call_parser_free(parser);
    if (!has_memory)
        lt_builder_fail(w->grammar->builder, -ENOMEM, "out of memory");
    return is_same;
}

static void write_arguments(lt_builder *builder, void *context) {
    writer *w = context;
    lt_string text = w->tool->parameters;
    if (text.size == 0 || lt_string_equal(text, lt_string_of("{}")))
        text = lt_string_of("{\"maxProperties\": 0}");
    lt_rule rule = lt_arguments_rule(w->grammar, lt_schema_read(builder, text, !w->tool->strict), w->syntax);
    w->arguments = satisfiable(w, rule, "no object satisfies its parameters");
}

static lt_rule arguments_rule(writer *w, lt_rule any_arguments) {
    lt_builder *builder = w->grammar->builder;
    if (!w->tool->strict && lt_shape_is_free_text(w->shape))
        return any_arguments;
    int status = lt_builder_try(builder, write_arguments, w);
    if (status == 0)
        return w->arguments;
    if (w->tool->strict || status == -ENOMEM || status == -EILSEQ)
        lt_builder_escape(builder, status == -EILSEQ ? -EINVAL : status);
    builder->memo = (lt_interned){0}; /* it may hold rules that were left half made */
    return any_arguments;
}

/* Matches one call, from after the first `skipped` bytes of its markup. */
static lt_rule call_rule(writer *w, size_t skipped) {
    const lt_chat *chat = w->shape->chat;
    const lt_call_syntax *syntax = w->syntax;
    lt_builder *builder = w->grammar->builder;
    lt_rule any = lt_arguments_rule(w->grammar, lt_schema_read(builder, lt_string_of("{}"), true), syntax);
    lt_rule named = lt_rule_new(w->grammar);
    /* Strict tools go first, since the others can do without their share of the limits. */
    for (int strict = 1; strict >= 0; strict--) {
        for (size_t list = 0; list <= chat->message_count; list++) {
            lt_tools tools = lt_chat_tools(chat, list);
            for (const lt_tool *tool = tools.items; tools.count-- > 0; tool++) {
                if (tool->strict != strict || !lt_chat_allows_tool(chat, tool->name))
                    continue;
                w->field = NULL;
                w->tool = tool;
                builder->ignores_limit = false;
                lt_rule arguments = arguments_rule(w, any);
                builder->ignores_limit = true;
                if (!is_readable(w, tool))
                    lt_builder_fail(builder, -EINVAL, "this model's format cannot write its name");
                lt_rule_add(w->grammar, named, "%s %s _%d", lt_ebnf_literal(w->grammar, tool->name),
                            literal(w, syntax->after_name), arguments);
            }
        }
    }
    w->field = "tool_choice";
    return lt_rule_of(w->grammar, "%s _%d %s", literal(w, syntax->before_name + skipped),
                      satisfiable(w, named, "it allows no tool"), literal(w, syntax->after_arguments));
}

static lt_rule only_calls(writer *w) {
    const lt_chat *chat = w->shape->chat;
    lt_rule call = call_rule(w, 0), more = lt_rule_of(w->grammar, "%s _%d", literal(w, w->syntax->separator), call);
    more = lt_rule_repeated(w->grammar, more, 0, chat->tool_name.size > 0 || chat->one_call ? 0 : LT_UNBOUNDED);
    return lt_rule_of(w->grammar, "\"\\n\"? \"\\n\"? %s _%d _%d %s", literal(w, w->syntax->open), call, more,
                      literal(w, w->syntax->close));
}

/* Any text, in which the tag that opens a call must be followed by the rest of one. */
static lt_rule text_with_calls(writer *w) {
    lt_rule rest = call_rule(w, strlen(w->syntax->call_open));
    return lt_rule_of(w->grammar, "TagDispatch((%s, _%d))", literal(w, w->syntax->call_open), rest);
}

/* ---- The answer ---- */

static lt_string utf8(const writer *w, lt_string text) {
    if (lt_utf8_valid_prefix(text) < text.size)
        lt_builder_fail(w->grammar->builder, -EINVAL, "it is not UTF-8");
    return text;
}

static const lt_dfa *allowed_texts(const writer *w) {
    lt_builder *builder = w->grammar->builder;
    if (w->shape->regex) {
        const char *unsupported = NULL;
        const lt_dfa *matches = lt_regex_match(builder, utf8(w, *w->shape->regex), &unsupported);
        if (!matches)
            lt_builder_fail(builder, -ENOTSUP, "%s is not supported", unsupported);
        return matches;
    }
    lt_strings texts = {0};
    for (size_t i = 0; i < w->shape->one_of_count; i++)
        LT_APPEND(builder, texts, utf8(w, w->shape->one_of[i]));
    return lt_dfa_of_strings(builder, texts.items, texts.count);
}

/* A value of the schema, a match of the regex, or one of the listed texts. */
static lt_rule text_rule(const writer *w) {
    const lt_reply_shape *shape = w->shape;
    lt_rule rule = shape->schema ? lt_value_rule(w->grammar, lt_schema_read(w->grammar->builder, *shape->schema, false),
                                                 lt_chat_has_tools(shape->chat))
                                 : lt_string_rule(w->grammar, allowed_texts(w), LT_ANY_COUNT, (lt_spelling){.end = ""});
    satisfiable(w, rule, shape->schema ? "no value satisfies the schema" : "no text matches it");
    /* The newlines after </think> are no part of the answer. JSON can bear them even if there was no thought. */
    bool has_newlines = shape->start == LT_REPLY_THINKING || (shape->schema && shape->start == LT_REPLY_MAY_THINK);
    return has_newlines ? lt_rule_of(w->grammar, "\"\\n\"? \"\\n\"? _%d", rule) : rule;
}

static void write_reply(lt_builder *builder, void *context) {
    writer *w = context;
    const lt_chat *chat = w->shape->chat;
    lt_ebnf *grammar = w->grammar = lt_ebnf_new(builder);
    lt_rule answer = lt_rule_new(grammar);
    if (text_field(w->shape) && chat->tool_choice != LT_TOOLS_REQUIRED)
        lt_rule_add(grammar, answer, "_%d", text_rule(w));
    if (lt_chat_has_tools(chat))
        lt_rule_add(grammar, answer, "_%d", lt_shape_is_free_text(w->shape) ? text_with_calls(w) : only_calls(w));
    satisfiable(w, answer, "it needs tools");
    builder->ignores_limit = true;
    if (w->spells_think_close) {
        lt_rule thought = lt_rule_of(grammar, "TagDispatch(excludes=(%s))", literal(w, LT_THINK_CLOSE));
        answer = lt_rule_of(grammar, "_%d %s _%d", thought, literal(w, LT_THINK_CLOSE), answer);
    }
    w->source = lt_ebnf_write(grammar, answer);
}

int lt_shape_write(const lt_reply_shape *shape, const lt_call_syntax *syntax, bool spells_think_close,
                   lt_grammar_source *source, lt_error *error) {
    lt_builder builder = {.error = error};
    writer w = {shape, syntax, spells_think_close, .field = lt_shape_field(shape)};
    int status = lt_builder_try(&builder, write_reply, &w);
    lt_builder_finish(&builder);
    *source = w.source;
    if (status == 0)
        return 0;
    if (w.field)
        lt_error_set(error, "%s: %s", w.field, error->message);
    else
        lt_error_set(error, "tool %.*s: %s", (int)w.tool->name.size, w.tool->name.data, error->message);
    /* A quotation from the request may have been cut within a character. */
    error->message[lt_utf8_valid_prefix(lt_string_of(error->message))] = '\0';
    return status;
}
