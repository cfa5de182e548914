#include "model/tokenizer/pre_tokenizer.h"

#include <errno.h>
#include <stdlib.h>

/* The split that a ByteLevel step with use_regex stands for. */
#define GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* PCRE2 10.42 stops at Unicode 14; Hugging Face's tokenizer knows these emoji of Unicode 15 and 16 as symbols. */
#define RECENT_EMOJI                                                                                                   \
    "\\x{1F6DC}\\x{1FA75}-\\x{1FA77}\\x{1FA87}-\\x{1FA89}\\x{1FA8F}-\\x{1FAC6}\\x{1FACE}-\\x{1FADC}"                   \
    "\\x{1FADF}-\\x{1FAE9}\\x{1FAF7}\\x{1FAF8}"

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* The patterns are written for Oniguruma. This spells out the places where PCRE2 would read them differently. */
static int translate(const char *pattern, lt_buffer *output) {
    /* V2's pattern would be tried afresh from every space of a run that does not end the piece. */
    if (strcmp(pattern, "\\s+$") == 0)
        pattern = "\\s+$|\\s++(*SKIP)(*FAIL)";
    bool in_class = false;
    for (const char *at = pattern; *at;) {
        lt_string unit = {at, at[0] == '\\' && at[1] ? 2 : 1};
        if (in_class && (*at == '[' || starts_with(at, "&&")))
            return -ENOTSUP;
        if (*at == '[' || *at == ']')
            in_class = *at == '[';
        if (in_class && starts_with(at, "\\p{S}") && lt_buffer_append(output, lt_string_of(RECENT_EMOJI)) < 0)
            return -ENOMEM;
        lt_string spelled = starts_with(at, "\\s")   ? lt_string_of("\\p{White_Space}")
                            : starts_with(at, "\\S") ? lt_string_of("\\P{White_Space}")
                                                     : unit;
        if (lt_buffer_append(output, spelled) < 0)
            return -ENOMEM;
        at += unit.size;
    }
    return 0;
}

static int add_pattern(lt_pre_tokenizer *pre_tokenizer, const char *pattern, lt_error *error) {
    if (pre_tokenizer->count == LT_MAX_SPLITS)
        return lt_fail(error, -ENOTSUP, "pre_tokenizer: more than %d splits are not supported", LT_MAX_SPLITS);
    lt_buffer translated = {0};
    int status = translate(pattern, &translated), fault = 0;
    PCRE2_SIZE offset;
    pcre2_code *code = status < 0 ? NULL
                                  : pcre2_compile((PCRE2_SPTR)translated.bytes, translated.size,
                                                  PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                                                  &fault, &offset, NULL);
    free(translated.bytes);
    if (status == -ENOMEM)
        return lt_fail(error, status, "out of memory");
    if (!code) {
        PCRE2_UCHAR cause[128] = "a class within a class";
        if (fault)
            pcre2_get_error_message(fault, cause, sizeof cause);
        return lt_fail(error, -ENOTSUP, "pre_tokenizer: a pattern is not supported (%s): %s", (char *)cause, pattern);
    }
    /* Where executable memory is forbidden this fails, and pcre2_match interprets the pattern. */
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    pre_tokenizer->patterns[pre_tokenizer->count++] = code;
    return 0;
}

static int add_split(lt_pre_tokenizer *pre_tokenizer, const json_t *step, lt_error *error) {
    const char *behavior = lt_json_name(step, "behavior");
    const char *pattern = lt_json_name(json_object_get(step, "pattern"), "Regex");
    if (strcmp(behavior, "Isolated") != 0)
        return lt_fail(error, -ENOTSUP, "pre_tokenizer: Split with behavior \"%s\" is not supported", behavior);
    if (!*pattern)
        return lt_fail(error, -ENOTSUP, "pre_tokenizer: Split without a Regex pattern is not supported");
    return add_pattern(pre_tokenizer, pattern, error); /* `invert` swaps matches and gaps, and both become pieces */
}

int lt_pre_tokenizer_add(lt_pre_tokenizer *pre_tokenizer, const json_t *step, lt_error *error) {
    const char *type = lt_json_name(step, "type");
    if (pre_tokenizer->byte_level)
        return lt_fail(error, -ENOTSUP, "pre_tokenizer: %s after ByteLevel is not supported", type);
    if (strcmp(type, "Split") == 0)
        return add_split(pre_tokenizer, step, error);
    if (strcmp(type, "Digits") == 0) {
        bool singly = json_is_true(json_object_get(step, "individual_digits"));
        return add_pattern(pre_tokenizer, singly ? "\\p{N}" : "\\p{N}+", error);
    }
    if (strcmp(type, "ByteLevel") != 0)
        return lt_fail(error, -ENOTSUP, "pre_tokenizer \"%s\" is not supported", type);
    if (json_is_true(json_object_get(step, "add_prefix_space")))
        return lt_fail(error, -ENOTSUP, "pre_tokenizer: add_prefix_space is not supported");
    pre_tokenizer->byte_level = true;
    return json_is_false(json_object_get(step, "use_regex")) ? 0 : add_pattern(pre_tokenizer, GPT2_PATTERN, error);
}

int lt_pre_tokenizer_finish(lt_pre_tokenizer *pre_tokenizer, lt_error *error) {
    if (!pre_tokenizer->byte_level)
        return lt_fail(error, -ENOTSUP, "a pre_tokenizer without ByteLevel is not supported");
    if (!(pre_tokenizer->limits = pcre2_match_context_create(NULL)))
        return lt_fail(error, -ENOMEM, "out of memory");
    /* Stepping back over a long run of spaces is linear, but counts against the limit. */
    pcre2_set_match_limit(pre_tokenizer->limits, UINT32_MAX);
    return 0;
}

void lt_pre_tokenizer_release(lt_pre_tokenizer *pre_tokenizer) {
    for (size_t i = 0; i < pre_tokenizer->count; i++)
        pcre2_code_free(pre_tokenizer->patterns[i]);
    pcre2_match_context_free(pre_tokenizer->limits);
}

static int split(const lt_pre_tokenizer *pre_tokenizer, size_t level, lt_string text, const lt_piece_sink *sink) {
    if (text.size == 0)
        return 0;
    if (level == pre_tokenizer->count)
        return sink->take(sink->context, text);
    for (size_t at = 0; at < text.size;) {
        /* Checking the UTF-8 at every match would be quadratic. */
        int found = pcre2_match(pre_tokenizer->patterns[level], (PCRE2_SPTR)text.data, text.size, at,
                                PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, sink->match, pre_tokenizer->limits);
        if (found < 0 && found != PCRE2_ERROR_NOMATCH)
            return -ERANGE;
        const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(sink->match);
        size_t start = found < 0 ? text.size : bounds[0], end = found < 0 ? text.size : bounds[1];
        int status = split(pre_tokenizer, level + 1, lt_string_slice(text, at, start), sink);
        if (status == 0)
            status = split(pre_tokenizer, level + 1, lt_string_slice(text, start, end), sink);
        if (status < 0)
            return status;
        at = end;
    }
    return 0;
}

int lt_pre_tokenize(const lt_pre_tokenizer *pre_tokenizer, lt_string text, const lt_piece_sink *sink) {
    return split(pre_tokenizer, 0, text, sink);
}
