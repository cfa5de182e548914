/* The think tags are followed here, as reply.c follows them, and the answer by XGrammar. */
#include "model/grammar/constraint.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "kernels/ops.h"
#include "model/chat/parts.h"
#include "model/chat/tool_parser.h"
#include "model/grammar/xgrammar.h"
#include "model/tokenizer/unicode.h"

enum { CACHE_BYTES = 256 << 20 };

struct lt_grammars {
    const lt_text *text;
    int32_t vocab, words;
    int32_t think_open, think_close, call_separator, call_end; /* ids, or -1 */
    int32_t stops[LT_MAX_EOS_TOKENS], stop_count;

    pthread_mutex_t lock; /* over making these two */
    lt_compiler *compiler;
    uint32_t with_raw_space[]; /* a mask */
};

typedef enum phase { MAY_THINK, THINKING, ANSWERING, ENDED } phase;

struct lt_constraint {
    const lt_grammars *grammars;
    lt_matcher *matcher;
    bool has_raw_strings; /* DSML's, which are not JSON */
    phase phase;
    char last_byte;   /* of the answer */
    int32_t followed; /* tokens of the reply */
    int32_t drafts[LT_MAX_DRAFTS];
};

static void set_allowed(uint32_t *mask, int32_t token, bool allowed) {
    mask[token / 32] = (mask[token / 32] & ~(1U << token % 32)) | (uint32_t)allowed << token % 32;
}

/* ---- The vocabulary ---- */

static int32_t marker(const lt_text *text, const char *word, int32_t vocab) {
    int32_t id = lt_vocabulary_marker(&text->tokenizer.vocabulary, lt_string_of(word));
    return id < vocab ? id : -1;
}

lt_grammars *lt_grammars_new(const lt_text *text, int32_t vocab) {
    lt_grammars *grammars = calloc(1, sizeof *grammars + sizeof(uint32_t) * lt_mask_words(vocab));
    if (!grammars)
        return NULL;
    *grammars = (lt_grammars){.text = text,
                              .vocab = vocab,
                              .words = lt_mask_words(vocab),
                              .think_open = marker(text, LT_THINK_OPEN, vocab),
                              .think_close = marker(text, LT_THINK_CLOSE, vocab),
                              .call_separator = marker(text, LT_CALL_SEPARATOR, vocab),
                              .call_end = marker(text, LT_CALL_END, vocab),
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    for (int32_t i = 0; i < text->generation.eos_count; i++)
        if (text->generation.eos[i] < vocab)
            grammars->stops[grammars->stop_count++] = text->generation.eos[i];
    return grammars;
}

void lt_grammars_free(lt_grammars *grammars) {
    if (grammars)
        lt_compiler_free(grammars->compiler);
    free(grammars);
}

/* JSON can do without these, but DSML's strings cannot escape them. */
static bool is_raw_space(char c) {
    return c == '\t' || c == '\r';
}

/* XGrammar counts a character's bytes, but lets through overlong forms, surrogates and values past U+10FFFF. */
static bool breaks_utf8(char before, char byte) {
    unsigned char lead = before, next = byte;
    return next == 0xC0 || next == 0xC1 || next > 0xF4 || (lead == 0xE0 && next < 0xA0) ||
           (lead == 0xED && next > 0x9F) || (lead == 0xF0 && next < 0x90) || (lead == 0xF4 && next > 0x8F);
}

/* Empty for a token that has no place in an answer. XGrammar lets control characters into a string of bounded length,
 * where JSON has none. */
static lt_string text_in_answer(const lt_vocabulary *vocabulary, int32_t token) {
    lt_string bytes = lt_vocabulary_text(vocabulary, token);
    bool fits = bytes.size > 0 && (!vocabulary->tokens[token].marker || lt_is_call_markup(bytes));
    for (size_t i = 0; i < bytes.size; i++)
        fits &= (unsigned char)bytes.data[i] >= ' ' || bytes.data[i] == '\n' || is_raw_space(bytes.data[i]);
    for (size_t i = 0; i < bytes.size; i++)
        fits &= !breaks_utf8(i ? bytes.data[i - 1] : ' ', bytes.data[i]);
    return fits ? bytes : lt_string_of("");
}

static int make_compiler(lt_grammars *grammars, lt_error *error) {
    if (grammars->stop_count == 0)
        return lt_fail(error, -ENOTSUP, "the model has no end-of-sequence token");
    lt_string *tokens = calloc(grammars->vocab, sizeof *tokens);
    if (!tokens)
        return lt_fail(error, -ENOMEM, "out of memory");
    for (int32_t i = 0; i < grammars->vocab; i++) {
        tokens[i] = text_in_answer(&grammars->text->tokenizer.vocabulary, i);
        for (size_t at = 0; at < tokens[i].size; at++)
            if (is_raw_space(tokens[i].data[at]))
                set_allowed(grammars->with_raw_space, i, true);
    }
    int status = lt_compiler_new(tokens, grammars->vocab, grammars->stops, grammars->stop_count, CACHE_BYTES,
                                 &grammars->compiler, error);
    free(tokens);
    return status;
}

/* ---- Masks ---- */

static void forbid_broken_characters(const lt_constraint *constraint, uint32_t *mask) {
    if (!breaks_utf8(constraint->last_byte, '\x80') && !breaks_utf8(constraint->last_byte, '\xBF'))
        return;
    const lt_grammars *grammars = constraint->grammars;
    for (int32_t token = 0; token < grammars->vocab; token++) {
        lt_string bytes = lt_mask_allows(mask, token) ? lt_text_token(grammars->text, token) : lt_string_of("");
        if (bytes.size > 0 && breaks_utf8(constraint->last_byte, bytes.data[0]))
            set_allowed(mask, token, false);
    }
}

static bool fill_answer(const lt_constraint *constraint, uint32_t *mask) {
    const lt_grammars *grammars = constraint->grammars;
    if (!lt_matcher_fill(constraint->matcher, mask, grammars->words))
        return false;
    forbid_broken_characters(constraint, mask);
    uint32_t any = 0;
    for (int32_t i = 0; i < grammars->words; i++)
        any |= mask[i] &= constraint->has_raw_strings ? ~0U : ~grammars->with_raw_space[i];
    /* Both fit only within a string, and the parser of calls would take the second for the call's end even there. */
    if (grammars->call_separator >= 0 && grammars->call_end >= 0 && lt_mask_allows(mask, grammars->call_separator))
        set_allowed(mask, grammars->call_end, false);
    return any != 0;
}

static bool fill(const lt_constraint *constraint, uint32_t *mask) {
    const lt_grammars *grammars = constraint->grammars;
    if (constraint->phase == THINKING || constraint->phase == ENDED) {
        memset(mask, 0xFF, sizeof *mask * grammars->words);
        for (int32_t i = 0; i < grammars->stop_count; i++)
            set_allowed(mask, grammars->stops[i], false);
        return true;
    }
    bool goes_on = fill_answer(constraint, mask);
    if (constraint->phase == MAY_THINK)
        set_allowed(mask, grammars->think_open, true);
    return goes_on;
}

/* `*matched` counts the tokens that the matcher takes. */
static bool follow(lt_constraint *constraint, int32_t token, int32_t *matched) {
    const lt_grammars *grammars = constraint->grammars;
    if (constraint->phase == THINKING) {
        constraint->phase = token == grammars->think_close ? ANSWERING : THINKING;
    } else if (constraint->phase == MAY_THINK && token == grammars->think_open) {
        constraint->phase = THINKING;
    } else if (constraint->phase != ENDED) {
        if (!lt_matcher_accept(constraint->matcher, token))
            return false;
        ++*matched;
        lt_string bytes = lt_text_token(grammars->text, token);
        if (bytes.size > 0)
            constraint->last_byte = bytes.data[bytes.size - 1];
        constraint->phase = ANSWERING;
        for (int32_t i = 0; i < grammars->stop_count; i++)
            constraint->phase = token == grammars->stops[i] ? ENDED : constraint->phase;
    }
    return true;
}

void lt_constraint_note_drafts(lt_constraint *constraint, const int32_t *drafts, int32_t count) {
    memcpy(constraint->drafts, drafts, sizeof *drafts * count);
}

bool lt_constraint_fill(lt_constraint *constraint, const int32_t *reply, int32_t reply_tokens, uint32_t *masks,
                        int32_t count) {
    size_t words = constraint->grammars->words;
    int32_t matched = 0;
    memset(masks, 0, sizeof *masks * words * count);
    for (; constraint->followed < reply_tokens; constraint->followed++)
        if (!follow(constraint, reply[constraint->followed], &matched))
            return false;
    if (!fill(constraint, masks))
        return false;

    /* A draft that its mask forbids cannot be accepted, so the draws after it are never used. */
    const lt_constraint settled = *constraint;
    matched = 0;
    for (int32_t i = 1; i < count; i++, masks += words) {
        int32_t draft = constraint->drafts[i - 1];
        if (!lt_mask_allows(masks, draft) || !follow(constraint, draft, &matched) || !fill(constraint, masks + words))
            break;
    }
    *constraint = settled;
    return matched == 0 || lt_matcher_take_back(constraint->matcher, matched);
}

bool lt_constraint_is_over_budget(const lt_constraint *constraint) {
    return lt_matcher_is_over_budget(constraint->matcher);
}

/* ---- Compiling ---- */

static int compile(lt_grammars *grammars, const char *tag, lt_constraint *constraint, lt_error *error) {
    pthread_mutex_lock(&grammars->lock);
    int status = grammars->compiler ? 0 : make_compiler(grammars, error);
    pthread_mutex_unlock(&grammars->lock);
    if (status < 0 || (status = lt_matcher_new(grammars->compiler, tag, &constraint->matcher, error)) < 0)
        return status;
    uint32_t *mask = calloc(grammars->words, sizeof *mask);
    if (!mask)
        return lt_fail(error, -ENOMEM, "out of memory");
    if (!fill_answer(constraint, mask))
        status = lt_fail(error, -EINVAL, "%s",
                         lt_constraint_is_over_budget(constraint) ? LT_COSTLY_MASK : "no value satisfies the schema");
    free(mask);
    return status;
}

static bool continues_an_answer(const lt_chat *chat) {
    const lt_message *last = chat->message_count ? &chat->messages[chat->message_count - 1] : NULL;
    return last && last->role == LT_ROLE_ASSISTANT && last->content.size > 0;
}

int lt_constraint_new(lt_grammars *grammars, const lt_reply_shape *shape, lt_constraint **constraint, lt_error *error) {
    const char *field = shape->chat->tool_choice == LT_TOOLS_REQUIRED ? "tool_choice" : "json_schema";
    if (continues_an_answer(shape->chat))
        return lt_fail(error, -EINVAL, "%s cannot hold for an answer that the last message has begun", field);
    const lt_call_syntax *syntax = grammars->text->format.spec ? grammars->text->format.spec->calls : NULL;
    bool is_thinking = shape->start == LT_REPLY_THINKING, has_tag = grammars->think_close >= 0;
    char *tag = NULL;
    int status = lt_shape_write(shape, syntax, is_thinking && !has_tag, &tag, error);
    if (status < 0)
        return status;

    bool may_think = shape->start == LT_REPLY_MAY_THINK && grammars->think_open >= 0;
    lt_constraint *fresh = malloc(sizeof *fresh);
    if (fresh)
        *fresh = (lt_constraint){.grammars = grammars,
                                 .has_raw_strings = shape->chat->tool_choice == LT_TOOLS_REQUIRED && syntax &&
                                                    syntax->style == LT_CALL_STYLE_DSML,
                                 .phase = has_tag && is_thinking ? THINKING
                                          : has_tag && may_think ? MAY_THINK
                                                                 : ANSWERING};
    status = fresh ? compile(grammars, tag, fresh, error) : lt_fail(error, -ENOMEM, "out of memory");
    free(tag);
    if (status == 0) {
        *constraint = fresh;
        return 0;
    }
    lt_constraint_free(fresh);
    lt_error_set(error, "%s: %s", field, error->message);
    /* XGrammar quotes the schema, and may cut it within a character. */
    error->message[lt_utf8_valid_prefix(lt_string_of(error->message))] = '\0';
    return status;
}

void lt_constraint_free(lt_constraint *constraint) {
    if (constraint)
        lt_matcher_free(constraint->matcher);
    free(constraint);
}
