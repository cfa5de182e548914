/* Counts the characters of a long string beside its grammar, which would otherwise need a rule for each count.
 *
 * A string with a large maxLength starts in rules that do not count. At its milestone, a fixed number of characters
 * shortly before the bound, the matcher is given a signal that no token can spell, and moves on to rules that count the
 * rest. All other strings ignore the signal, so the grammar stays exact where it is ambiguous. */
#pragma once

#include "model/grammar/builder.h"
#include "model/grammar/xgrammar.h"

enum {
    LT_FIRST_MILESTONE = 32,  /* characters; none lies earlier */
    LT_MILESTONE_MARGIN = 16, /* a token may run so many characters past one, so the bound must leave room for that */
};

typedef struct lt_milestone {
    int32_t characters;
    int32_t is_raw; /* of a DSML string, or else of a JSON one; wide enough to leave no padding in a key */
} lt_milestone;

/* ---- In a grammar, whose milestones are numbered from 0 ---- */

/* The EBNF of the signal that a milestone is reached, and of the question whether a string awaits that signal. */
const char *lt_milestone_signal(lt_builder *builder, int32_t number);
const char *lt_milestone_question(lt_builder *builder, int32_t number);
/* The EBNF of the signals of all other milestones, or with -1 of all. */
const char *lt_other_signals(lt_builder *builder, int32_t number);

/* Whether a token has the byte that starts a signal, which is none of UTF-8's. The matcher must never allow it. */
bool lt_could_spell_signal(lt_string token);

/* ---- In a reply ---- */

/* The tokens that are longer than the margin. */
typedef struct lt_long_tokens {
    struct lt_long_token *items; /* the caller frees it */
    int32_t count;
} lt_long_tokens;

/* `tokens` [vocab] has each token's bytes. False if memory runs out. */
bool lt_find_long_tokens(const lt_string *tokens, int32_t vocab, lt_long_tokens *found);

/* The whole characters since the last place where a string may have begun. Starts zeroed. */
typedef struct lt_lengths {
    int32_t quoted, raw;
    int32_t utf8_bytes;     /* that the current character still lacks */
    int32_t escape_bytes;   /* that the current JSON escape has so far */
    bool is_surrogate_pair; /* that escape */
    bool is_in_tag;         /* of DSML */
    uint32_t recent_bytes;  /* the latest is the lowest */
} lt_lengths;

/* Gives the matcher a token's bytes, with the signals that fall among them. Its grammar's notes are its milestones.
 * Adds to `*steps` what lt_matcher_take_back would have to undo. */
bool lt_milestones_follow(lt_lengths *lengths, lt_matcher *matcher, int32_t token, lt_string bytes, int32_t *steps);

/* Takes out of the matcher's mask the tokens that might run past a milestone by more than the margin. */
void lt_milestones_narrow(const lt_lengths *lengths, lt_matcher *matcher, lt_long_tokens tokens, uint32_t *mask);
