/* The think tags are followed here, as detokenize.c follows them, and the answer by XGrammar's matcher. */
#include "model/grammar/constraint.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "kernels/ops.h"
#include "model/chat/parts.h"
#include "model/chat/tool_parser.h"
#include "model/grammar/milestones.h"

enum { CACHE_BYTES = 256 << 20 };

struct lt_grammars {
    const lt_text *text;
    int32_t vocab, words;
    int32_t think_open, think_close; /* ids, or -1 */
    int32_t eos[LT_MAX_EOS_TOKENS], eos_count;

    pthread_mutex_t lock; /* over making the compiler */
    lt_compiler *compiler;
    lt_long_tokens long_tokens;
};

typedef enum phase { MAY_THINK, THINKING, ANSWERING, FREE } phase;

struct lt_constraint {
    const lt_grammars *grammars;
    lt_matcher *matcher; /* NULL if there is no grammar */
    phase phase;
    lt_lengths lengths;
    int32_t followed; /* tokens of the reply */
    int32_t min_tokens, thinking_budget, stop_token_count;
    bool ignores_eos;
    uint32_t *masks; /* [1 + LT_MAX_DRAFTS][words], after the stop tokens */
    int32_t stop_tokens[];
};

/* ---- The vocabulary ---- */

static int32_t marker(const lt_text *text, const char *word, int32_t vocab) {
    int32_t id = text ? lt_vocabulary_marker(&text->tokenizer.vocabulary, lt_string_of(word)) : -1;
    return id < vocab ? id : -1;
}

lt_grammars *lt_grammars_new(const lt_text *text, int32_t vocab) {
    lt_grammars *grammars = malloc(sizeof *grammars);
    if (!grammars)
        return NULL;
    *grammars = (lt_grammars){.text = text,
                              .vocab = vocab,
                              .words = lt_mask_words(vocab),
                              .think_open = marker(text, LT_THINK_OPEN, vocab),
                              .think_close = marker(text, LT_THINK_CLOSE, vocab),
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    for (int32_t i = 0; text && i < text->generation.eos_count; i++)
        if (text->generation.eos[i] < vocab)
            grammars->eos[grammars->eos_count++] = text->generation.eos[i];
    return grammars;
}

void lt_grammars_free(lt_grammars *grammars) {
    if (grammars) {
        lt_compiler_free(grammars->compiler);
        free(grammars->long_tokens.items);
    }
    free(grammars);
}

/* Control tokens have no place in an answer, except for the markup of calls. */
static int make_compiler(lt_grammars *grammars, lt_error *error) {
    if (grammars->eos_count == 0)
        return lt_fail(error, -ENOTSUP, "the model has no end-of-sequence token");
    lt_string *tokens = calloc(grammars->vocab, sizeof *tokens);
    if (!tokens)
        return lt_fail(error, -ENOMEM, "out of memory");
    const lt_vocabulary *vocabulary = &grammars->text->tokenizer.vocabulary;
    for (int32_t i = 0; i < grammars->vocab; i++) {
        lt_string bytes = lt_vocabulary_text(vocabulary, i);
        bool fits = bytes.size > 0 && (!vocabulary->tokens[i].marker || lt_is_call_markup(bytes));
        tokens[i] = fits && !lt_could_spell_signal(bytes) ? bytes : lt_string_of("");
    }
    int status = grammars->long_tokens.items || lt_find_long_tokens(tokens, grammars->vocab, &grammars->long_tokens)
                     ? lt_compiler_new(tokens, grammars->vocab, grammars->eos, grammars->eos_count, CACHE_BYTES,
                                       &grammars->compiler, error)
                     : lt_fail(error, -ENOMEM, "out of memory");
    free(tokens);
    return status;
}

/* ---- Masks ---- */

static void set_allowed(uint32_t *mask, const int32_t *tokens, int32_t count, bool allowed) {
    for (int32_t i = 0; i < count; i++)
        mask[tokens[i] / 32] = (mask[tokens[i] / 32] & ~(1U << tokens[i] % 32)) | (uint32_t)allowed << tokens[i] % 32;
}

static int32_t count_allowed(const lt_grammars *grammars, const uint32_t *mask, int32_t enough) {
    int32_t count = 0;
    for (int32_t i = 0; i < grammars->words && count < enough; i++)
        count += __builtin_popcount(mask[i]);
    return count;
}

/* Forbids the stop tokens, except for one that is the only token left. */
static void forbid_stopping(const lt_constraint *constraint, uint32_t *mask) {
    for (int32_t i = 0; i < constraint->stop_token_count; i++)
        if (count_allowed(constraint->grammars, mask, 2) > 1)
            set_allowed(mask, &constraint->stop_tokens[i], 1, false);
}

/* False if the matcher fails or allows no token. */
static bool fill_mask(const lt_constraint *constraint, uint32_t *mask) {
    const lt_grammars *grammars = constraint->grammars;
    if (constraint->phase == THINKING && constraint->followed >= constraint->thinking_budget) {
        memset(mask, 0, sizeof *mask * grammars->words);
        set_allowed(mask, &grammars->think_close, 1, true);
    } else if (constraint->phase == THINKING || constraint->phase == FREE || !constraint->matcher) {
        memset(mask, 0xFF, sizeof *mask * grammars->words);
        mask[grammars->words - 1] >>= 32 * grammars->words - grammars->vocab;
        set_allowed(mask, grammars->eos, grammars->eos_count, constraint->phase == FREE || !constraint->matcher);
    } else {
        if (!lt_matcher_fill(constraint->matcher, mask, grammars->words))
            return false;
        lt_milestones_narrow(&constraint->lengths, constraint->matcher, grammars->long_tokens, mask);
        if (count_allowed(grammars, mask, 1) == 0)
            return false;
    }
    if (constraint->phase == MAY_THINK)
        set_allowed(mask, &grammars->think_open, 1, constraint->thinking_budget > 0);
    if (constraint->followed < constraint->min_tokens)
        forbid_stopping(constraint, mask);
    return true;
}

bool lt_constraint_ends_with(const lt_constraint *constraint, int32_t token) {
    bool is_eos = false;
    for (int32_t i = 0; i < constraint->grammars->eos_count; i++)
        is_eos |= token == constraint->grammars->eos[i];
    return is_eos;
}

/* Moves past a token. `*matched` counts the matcher's steps. */
static bool follow(lt_constraint *constraint, int32_t token, int32_t *matched) {
    const lt_grammars *grammars = constraint->grammars;
    constraint->followed++;
    if (constraint->phase == THINKING) {
        constraint->phase = token == grammars->think_close ? ANSWERING : THINKING;
    } else if (constraint->phase == MAY_THINK && token == grammars->think_open) {
        constraint->phase = THINKING;
    } else if (!constraint->matcher || (constraint->ignores_eos && lt_constraint_ends_with(constraint, token))) {
        constraint->phase = ANSWERING;
    } else if (constraint->phase != FREE) {
        bool ends = lt_constraint_ends_with(constraint, token);
        lt_string bytes = ends ? (lt_string){0} : lt_vocabulary_text(&grammars->text->tokenizer.vocabulary, token);
        if (!lt_milestones_follow(&constraint->lengths, constraint->matcher, token, bytes, matched))
            return false;
        constraint->phase = ends ? FREE : ANSWERING;
    }
    return true;
}

static bool fill_masks(lt_constraint *constraint, const int32_t *reply, int32_t reply_tokens, const int32_t *drafts,
                       int32_t draft_count) {
    size_t words = constraint->grammars->words;
    uint32_t *mask = constraint->masks;
    int32_t matched = 0, filled = 0;
    while (constraint->followed < reply_tokens)
        if (!follow(constraint, reply[constraint->followed], &matched))
            return false;
    if (!fill_mask(constraint, mask))
        return false;

    /* A draft that its mask forbids cannot be accepted, so the samples after it are never used. */
    const phase settled = constraint->phase;
    const lt_lengths settled_lengths = constraint->lengths;
    matched = 0;
    for (; filled < draft_count; filled++, mask += words)
        if (!lt_mask_allows(mask, drafts[filled]) || !follow(constraint, drafts[filled], &matched) ||
            !fill_mask(constraint, mask + words))
            break;
    memset(mask + words, 0, sizeof *mask * words * (draft_count - filled));
    constraint->phase = settled;
    constraint->lengths = settled_lengths;
    constraint->followed = reply_tokens;
    bool is_dead_end = filled < draft_count && lt_mask_allows(mask, drafts[filled]);
    return !is_dead_end && (matched == 0 || lt_matcher_take_back(constraint->matcher, matched));
}

int lt_constraint_fill(lt_constraint *constraint, const int32_t *reply, int32_t reply_tokens, const int32_t *drafts,
                       int32_t draft_count) {
    if (fill_masks(constraint, reply, reply_tokens, drafts, draft_count))
        return 0;
    return constraint->matcher && lt_matcher_is_over_budget(constraint->matcher) ? -ETIME : -EINVAL;
}

const uint32_t *lt_constraint_masks(const lt_constraint *constraint) {
    return constraint->masks;
}

/* ---- Compiling ---- */

static bool continues_an_answer(const lt_chat *chat) {
    const lt_message *last = chat->message_count ? &chat->messages[chat->message_count - 1] : NULL;
    return last && last->role == LT_ROLE_ASSISTANT && last->content.size > 0 && !chat->new_turn;
}

static int compile(lt_grammars *grammars, const lt_constraint_options *options, lt_constraint *constraint,
                   lt_error *error) {
    const lt_reply_shape *shape = &options->shape;
    const char *field = lt_shape_field(shape);
    if (!grammars->text)
        return lt_fail(error, -ENOTSUP, "%s needs a tokenizer, and this model has none", field);
    if (!lt_shape_is_free_text(shape) && continues_an_answer(shape->chat))
        return lt_fail(error, -EINVAL, "%s cannot hold for an answer that the last message has begun", field);
    const lt_call_syntax *syntax = grammars->text->format.spec ? grammars->text->format.spec->calls : NULL;
    pthread_mutex_lock(&grammars->lock);
    int status = grammars->compiler ? 0 : make_compiler(grammars, error);
    pthread_mutex_unlock(&grammars->lock);
    lt_buffer key = {0};
    lt_shape_key(shape, &key);
    if (status == 0)
        status = key.failed ? lt_fail(error, -ENOMEM, "out of memory")
                            : lt_matcher_new(grammars->compiler, options->owner, lt_buffer_view(&key), NULL,
                                             &constraint->matcher, error);
    lt_grammar_source source = {0};
    bool is_named = false; /* the error names its field */
    if (status == -ENOENT) {
        status = lt_shape_write(shape, syntax, shape->start == LT_REPLY_THINKING && grammars->think_close < 0, &source,
                                error);
        is_named = status < 0;
    }
    if (source.ebnf)
        status = lt_matcher_new(grammars->compiler, options->owner, lt_buffer_view(&key), &source, &constraint->matcher,
                                error);
    free(source.ebnf);
    lt_buffer_release(&key);
    return status < 0 && !is_named ? lt_fail(error, status, "%s: %s", field, error->message) : status;
}

/* A copy of `model` without its matcher and its masks. */
static lt_constraint *allocate(const lt_constraint *model, const int32_t *stop_tokens) {
    size_t mask_words = (size_t)(1 + LT_MAX_DRAFTS) * model->grammars->words;
    lt_constraint *fresh = malloc(sizeof *fresh + sizeof(int32_t) * (model->stop_token_count + mask_words));
    if (!fresh)
        return NULL;
    *fresh = *model;
    fresh->matcher = NULL;
    fresh->masks = (uint32_t *)fresh->stop_tokens + model->stop_token_count;
    for (int32_t i = 0; i < model->stop_token_count; i++)
        fresh->stop_tokens[i] = stop_tokens[i];
    return fresh;
}

static phase first_phase(const lt_grammars *grammars, lt_reply_start start) {
    if (grammars->think_close < 0)
        return ANSWERING;
    return start == LT_REPLY_THINKING                                 ? THINKING
           : start == LT_REPLY_MAY_THINK && grammars->think_open >= 0 ? MAY_THINK
                                                                      : ANSWERING;
}

int lt_constraint_new(lt_grammars *grammars, const lt_constraint_options *options, lt_constraint **constraint,
                      lt_error *error) {
    if (options->thinking_budget && options->shape.start == LT_REPLY_THINKING && grammars->think_close < 0)
        return lt_fail(error, -ENOTSUP, "thinking_budget needs a model with a token for " LT_THINK_CLOSE);
    const lt_constraint unconstrained = {grammars,
                                         .phase = first_phase(grammars, options->shape.start),
                                         .min_tokens = options->min_tokens,
                                         .thinking_budget =
                                             options->thinking_budget ? *options->thinking_budget : INT32_MAX,
                                         .ignores_eos = options->ignores_eos,
                                         .stop_token_count = options->stop_token_count};
    lt_constraint *fresh = allocate(&unconstrained, options->stop_tokens);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    const char *field = lt_shape_field(&options->shape);
    int status = field ? compile(grammars, options, fresh, error) : 0;
    if (status == 0 && (status = lt_constraint_fill(fresh, &(int32_t){0}, 0, NULL, 0)) < 0)
        status = lt_fail(error, -EINVAL, "%s: %s", field,
                         status == -ETIME ? LT_COSTLY_MASK : "no token of this model can start the answer");
    /* The copy leaves behind the memory that the first mask took, since a request may wait long for its turn. */
    if (status == 0 && !(*constraint = lt_constraint_copy(fresh)))
        status = lt_fail(error, -ENOMEM, "out of memory");
    lt_constraint_free(fresh);
    return status;
}

lt_constraint *lt_constraint_copy(const lt_constraint *constraint) {
    lt_constraint *copy = allocate(constraint, constraint->stop_tokens);
    if (!copy || (constraint->matcher && !(copy->matcher = lt_matcher_anew(constraint->matcher)))) {
        free(copy);
        return NULL;
    }
    memcpy(copy->masks, constraint->masks, sizeof *copy->masks * constraint->grammars->words);
    return copy;
}

void lt_constraint_free(lt_constraint *constraint) {
    if (constraint)
        lt_matcher_free(constraint->matcher);
    free(constraint);
}
