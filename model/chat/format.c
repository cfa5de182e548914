/* Recognises a prompt format by what the model's Jinja template contains. The template is never run. */
#include "model/chat/format.h"

#include "base/integer.h"

#include <ctype.h>
#include <errno.h>
#include <strings.h>

static const char *const format_names[] = {
    [LT_FORMAT_NONE] = "none",     [LT_FORMAT_V2] = "v2",    [LT_FORMAT_V3] = "v3",
    [LT_FORMAT_R1] = "r1",         [LT_FORMAT_V31] = "v3.1", [LT_FORMAT_V32] = "v3.2",
    [LT_FORMAT_CHATML] = "chatml", [LT_FORMAT_V4] = "v4",    [LT_FORMAT_V4_0731] = "v4-0731",
};

const char *lt_format_name(lt_format_kind kind) {
    return format_names[kind];
}

int lt_format_parse(const char *name, lt_format_kind *kind, lt_error *error) {
    *kind = LT_FORMAT_NONE;
    if (!name || strcasecmp(name, "auto") == 0)
        return 0;
    for (size_t i = LT_FORMAT_NONE + 1; i < LT_COUNT(format_names); i++) {
        if (strcasecmp(name, format_names[i]) == 0) {
            *kind = (lt_format_kind)i;
            return 0;
        }
    }
    return lt_fail(error, -EINVAL,
                   "unknown chat format \"%s\": use auto, v2, v3, r1, v3.1, v3.2, v4, v4-0731 or chatml", name);
}

static bool is_name_character(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

static bool has_variable(const char *template, const char *name) {
    for (const char *at = template; (at = strstr(at, name)); at++)
        if ((at == template || !is_name_character(at[-1])) && !is_name_character(at[strlen(name)]))
            return true;
    return false;
}

static lt_format_kind recognise(const lt_format_clues *clues, lt_error *why_none) {
    const char *model_type = clues->model_type, *template = clues->chat_template;
    bool v32 = strcmp(model_type, "deepseek_v32") == 0;
    if (strcmp(model_type, "deepseek_v4") == 0)
        return clues->has_dspark ? LT_FORMAT_V4_0731 : LT_FORMAT_V4;
    if (strstr(template, LT_CHATML_START))
        return LT_FORMAT_CHATML;
    /* V3.2 ships no template. V3.2-Exp has its model_type, but V3.1's template, known by its way of calling tools. */
    if (v32 && (!*template || has_variable(template, "thinking")) && !strstr(template, LT_CALLS_BEGIN))
        return LT_FORMAT_V32;
    if (has_variable(template, "thinking"))
        return LT_FORMAT_V31;
    if (strstr(template, LT_THINK_CLOSE))
        return LT_FORMAT_R1;
    if (strstr(template, LT_DEEPSEEK_USER))
        return LT_FORMAT_V3;
    if (strstr(template, "User: ") || (!*template && strcmp(model_type, "deepseek_v2") == 0))
        return LT_FORMAT_V2;
    return lt_fail(why_none, LT_FORMAT_NONE, "the model has %s: send a raw prompt, or name a format with --chat-format",
                   *template ? "a chat template of no known format" : "no chat template");
}

/* Reads template source up to the end of the turn: 1 if all of it is literal text, 0 if not, or -ENOMEM. */
static int read_literal_turn(const char *at, char quote, lt_bytes *text) {
    text->size = 0;
    for (; strncmp(at, LT_CHATML_END, strlen(LT_CHATML_END)) != 0; at++) {
        char c = *at;
        if (c == '\0' || c == quote || (c == '{' && (at[1] == '{' || at[1] == '%')))
            return 0;
        if (c == '\\' && at[1] != '\0') {
            c = *++at;
            c = (char)(c == 'n' ? '\n' : c);
        }
        if (lt_bytes_append(text, (lt_string){&c, 1}) < 0)
            return -ENOMEM;
    }
    return 1;
}

/* A system turn that the template spells out in full is its default. The text keeps the newline after the role. */
static int find_default_system(const char *template, lt_bytes *text) {
    static const char opening[] = LT_CHATML_START "system";
    for (const char *at = template; (at = strstr(at, opening)); at++) {
        char quote = at > template && at[-1] == '"' ? '"' : '\'';
        int found = read_literal_turn(at + strlen(opening), quote, text);
        if (found != 0)
            return LT_MIN(found, 0);
    }
    text->size = 0;
    return 0;
}

static int read_chatml_traits(lt_format *format, const lt_format_clues *clues) {
    const char *template = strstr(clues->chat_template, LT_CHATML_START) ? clues->chat_template : "";
    const char *ending = "";
    for (const char *at = template; (at = strstr(at, "add_generation_prompt")); at++)
        ending = at;
    format->bos = has_variable(template, "bos_token") ? clues->bos : -1;
    format->template_reasons = strstr(template, LT_THINK_CLOSE) != NULL;
    format->thinks = has_variable(template, "enable_thinking") ? LT_THINKS_ON_REQUEST
                     : strstr(ending, LT_THINK_OPEN)           ? LT_THINKS_ALWAYS
                                                               : LT_THINKS_NEVER;
    return find_default_system(template, &format->default_system);
}

/* Returns the first marker that the format needs and the tokenizer lacks, or NULL. */
static const char *find_markers(lt_format *format, const lt_format_clues *clues) {
    const lt_vocabulary *vocabulary = clues->vocabulary;
    if (format->kind == LT_FORMAT_CHATML) {
        format->end_of_turn = lt_vocabulary_marker(vocabulary, lt_string_of(LT_CHATML_END));
        if (lt_vocabulary_marker(vocabulary, lt_string_of(LT_CHATML_START)) < 0)
            return LT_CHATML_START;
        return format->end_of_turn < 0 ? LT_CHATML_END : NULL;
    }
    if (format->kind != LT_FORMAT_V2) {
        if (lt_vocabulary_marker(vocabulary, lt_string_of(LT_DEEPSEEK_USER)) < 0)
            return LT_DEEPSEEK_USER;
        if (lt_vocabulary_marker(vocabulary, lt_string_of(LT_DEEPSEEK_ASSISTANT)) < 0)
            return LT_DEEPSEEK_ASSISTANT;
    }
    int32_t eos = lt_vocabulary_marker(vocabulary, lt_string_of(LT_DEEPSEEK_EOS));
    format->end_of_turn = eos >= 0 ? eos : clues->eos;
    format->bos = clues->bos >= 0 ? clues->bos : lt_vocabulary_marker(vocabulary, lt_string_of(LT_DEEPSEEK_BOS));
    return format->bos < 0 ? LT_DEEPSEEK_BOS : format->end_of_turn < 0 ? LT_DEEPSEEK_EOS : NULL;
}

int lt_format_choose(lt_format *format, const lt_format_clues *clues, lt_error *error) {
    lt_format_kind named;
    if (lt_format_parse(clues->name, &named, error) < 0)
        return -EINVAL;
    format->kind = named ? named : recognise(clues, &format->why_none);
    if (format->kind == LT_FORMAT_NONE)
        return 0;
    const char *missing = find_markers(format, clues);
    if (missing) {
        lt_error_set(named ? error : &format->why_none, "the chat format %s needs the token %s, which the model lacks",
                     lt_format_name(format->kind), missing);
        format->kind = LT_FORMAT_NONE;
        return named ? -EINVAL : 0;
    }
    format->thinks = format->kind == LT_FORMAT_R1         ? LT_THINKS_ALWAYS
                     : lt_format_has_switch(format->kind) ? LT_THINKS_ON_REQUEST
                                                          : LT_THINKS_NEVER;
    if (format->kind == LT_FORMAT_CHATML && read_chatml_traits(format, clues) < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    return 0;
}
