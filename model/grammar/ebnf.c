/* Terminals escape their underscores, so every underscore in an alternative starts a reference. */
#include "model/grammar/ebnf.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"

/* For each rule that a matcher enters, XGrammar allocates a table as large as the whole grammar. Beyond this limit on
 * rules times bytes, a reply would be likely to run out of its memory budget. */
static const int64_t MAX_RULES_TIMES_BYTES = 16LL << 30;

typedef struct alternative {
    lt_rule rule;
    const char *text;
    int32_t unproductive; /* how many of its references are so far */
} alternative;

typedef struct lt_rule_state {
    LT_VECTOR(alternative *) alternatives;
    LT_VECTOR(alternative *) users; /* that refer to it, while it is not productive */
    bool is_productive, is_reached, drops_overruns;
} rule_state;

lt_ebnf *lt_ebnf_new(lt_builder *builder) {
    lt_ebnf *grammar = lt_builder_scratch(builder, 1, sizeof *grammar);
    grammar->builder = builder;
    lt_rule_new(grammar); /* LT_NO_RULE */
    return grammar;
}

lt_rule lt_rule_new(lt_ebnf *grammar) {
    if (!grammar->builder->ignores_limit && grammar->rules.count * grammar->bytes > MAX_RULES_TIMES_BYTES)
        lt_builder_fail(grammar->builder, -EINVAL,
                        "its grammar is too large; the usual causes are a large minLength beside a pattern or format, "
                        "a large count "
                        "within a pattern, a long enum, and maxProperties over many members");
    LT_APPEND(grammar->builder, grammar->rules, lt_builder_scratch(grammar->builder, 1, sizeof(rule_state)));
    return grammar->rules.count - 1;
}

/* Moves `*at` past the next reference. False if there is none. */
static bool next_reference(const char **at, lt_rule *rule) {
    char *underscore = strchr(*at, '_');
    if (underscore)
        *rule = (lt_rule)strtol(underscore + 1, &underscore, 10);
    *at = underscore;
    return underscore != NULL;
}

static void mark_productive(lt_ebnf *grammar, lt_rule first) {
    lt_ints found = {0};
    LT_APPEND(grammar->builder, found, first);
    while (found.count > 0) {
        rule_state *rule = grammar->rules.items[found.items[--found.count]];
        rule->is_productive = true;
        for (; rule->users.count > 0; rule->users.count--) {
            alternative *user = rule->users.items[rule->users.count - 1];
            if (--user->unproductive == 0)
                LT_APPEND(grammar->builder, found, user->rule);
        }
    }
}

static void add_alternative(lt_ebnf *grammar, lt_rule rule, const char *text) {
    lt_builder *builder = grammar->builder;
    rule_state *state = grammar->rules.items[rule];
    alternative *fresh = lt_builder_scratch(builder, 1, sizeof *fresh);
    *fresh = (alternative){rule, text, 0};
    const char *at = text;
    for (lt_rule used; next_reference(&at, &used);) {
        if (grammar->rules.items[used]->is_productive)
            continue;
        fresh->unproductive++;
        LT_APPEND(builder, grammar->rules.items[used]->users, fresh);
    }
    LT_APPEND(builder, state->alternatives, fresh);
    grammar->bytes += (int64_t)strlen(text);
    if (fresh->unproductive == 0 && !state->is_productive)
        mark_productive(grammar, rule);
}

void lt_rule_add(lt_ebnf *grammar, lt_rule rule, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = lt_builder_vprint(grammar->builder, format, arguments);
    va_end(arguments);
    const rule_state *state = grammar->rules.items[rule];
    lt_builder_spend(grammar->builder, 20 + state->alternatives.count);
    for (int32_t i = 0; i < state->alternatives.count; i++)
        if (strcmp(state->alternatives.items[i]->text, text) == 0)
            return;
    add_alternative(grammar, rule, text);
}

lt_rule lt_rule_of(lt_ebnf *grammar, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = lt_builder_vprint(grammar->builder, format, arguments);
    va_end(arguments);
    lt_rule *known = lt_builder_memo(grammar->builder, "rule", text, strlen(text));
    if (!*known) {
        *known = lt_rule_new(grammar);
        add_alternative(grammar, *known, text);
    }
    return *known;
}

/* Counts by halving, in O(log max) unambiguous rules. XGrammar's own {min,max} keeps up to 128 parser states alive. */
lt_rule lt_rule_repeated(lt_ebnf *grammar, lt_rule rule, int32_t min, int32_t max) { // NOLINT(misc-no-recursion)
    if (min > max)
        return LT_NO_RULE;
    if (max == 0)
        return lt_rule_of(grammar, "\"\"");
    if (min == 1 && max == 1)
        return rule;
    const int32_t key[] = {rule, min, max};
    lt_rule *known = lt_builder_memo(grammar->builder, "repeated", key, sizeof key);
    if (*known)
        return *known;
    lt_rule whole = *known = lt_rule_new(grammar);
    if (min == 0 && max == INT32_MAX) {
        lt_rule_add(grammar, whole, "\"\"");
        lt_rule_add(grammar, whole, "_%d _%d", rule, whole);
        return whole;
    }
    int32_t first = min == max ? min / 2 : min > 0 ? min : LT_CEIL_DIV(max, 2);
    if (min == 0)
        lt_rule_add(grammar, whole, "_%d", lt_rule_repeated(grammar, rule, 0, first - 1));
    lt_rule head = lt_rule_repeated(grammar, rule, first, first);
    lt_rule rest = lt_rule_repeated(grammar, rule, LT_MAX(min - first, 0), max == INT32_MAX ? max : max - first);
    lt_rule_add(grammar, whole, "_%d _%d", head, rest);
    return whole;
}

void lt_rule_drop_overruns(lt_ebnf *grammar, lt_rule rule) {
    grammar->rules.items[rule]->drops_overruns = true;
}

bool lt_rule_is_productive(const lt_ebnf *grammar, lt_rule rule) {
    return grammar->rules.items[rule]->is_productive;
}

int32_t lt_ebnf_milestone(lt_ebnf *grammar, lt_milestone milestone) {
    lt_builder_spend(grammar->builder, grammar->milestones.count);
    for (int32_t i = 0; i < grammar->milestones.count; i++)
        if (memcmp(&grammar->milestones.items[i], &milestone, sizeof milestone) == 0)
            return i;
    LT_APPEND(grammar->builder, grammar->milestones, milestone);
    return grammar->milestones.count - 1;
}

/* ---- Text ---- */

enum { LONGEST_ESCAPE = sizeof "\\U0010FFFF" - 1 };

static char *write_character(char *to, int32_t character) {
    bool is_bare = character < 0x80 && isalnum(character);
    return to + sprintf(to, is_bare ? "%c" : character <= 0xFFFF ? "\\u%04X" : "\\U%08X", character);
}

const char *lt_ebnf_literal(lt_ebnf *grammar, lt_string text) {
    char *literal = lt_builder_scratch(grammar->builder, text.size + 1, LONGEST_ESCAPE), *to = literal;
    *to++ = '"';
    for (size_t at = 0; at < text.size;)
        to = write_character(to, lt_next_character(text, &at));
    *to = '"';
    return literal;
}

const char *lt_ebnf_class(lt_ebnf *grammar, lt_characters set) {
    char *class = lt_builder_scratch(grammar->builder, set.count + 2, LONGEST_ESCAPE + 1), *to = class;
    *to++ = '[';
    for (int32_t i = 0; i < set.count; i += 2) {
        to = write_character(to, set.items[i]);
        if (lt_range_last(&set, i) > set.items[i]) {
            *to++ = '-';
            to = write_character(to, lt_range_last(&set, i));
        }
    }
    *to = ']';
    return class;
}

lt_grammar_source lt_ebnf_write(lt_ebnf *grammar, lt_rule root) {
    lt_rule *reached = lt_builder_scratch(grammar->builder, grammar->rules.count, sizeof *reached);
    int32_t count = 0;
    reached[count++] = root;
    grammar->rules.items[root]->is_reached = true;
    lt_buffer text = {0};
    lt_buffer_print(&text, "root ::= _%d", root);
    for (int32_t i = 0; i < count; i++) {
        const rule_state *rule = grammar->rules.items[reached[i]];
        lt_buffer_print(&text, "\n_%d ::= ", reached[i]);
        for (int32_t j = 0, written = 0; j < rule->alternatives.count; j++) {
            const char *at = rule->alternatives.items[j]->text;
            if (rule->alternatives.items[j]->unproductive > 0)
                continue;
            lt_buffer_print(&text, "%s%s", written++ ? " | " : "", at);
            for (lt_rule used; next_reference(&at, &used); grammar->rules.items[used]->is_reached = true)
                if (!grammar->rules.items[used]->is_reached)
                    reached[count++] = used;
        }
        /* XGrammar uses a lookahead only to narrow the candidates for a mask, never in matching. */
        if (rule->drops_overruns)
            lt_buffer_put(&text, " (= \"\\u0000\")");
    }
    lt_buffer_add(&text, "\n", sizeof "\n");
    const lt_string notes = {(const char *)grammar->milestones.items, grammar->milestones.count * sizeof(lt_milestone)};
    lt_buffer_append(&text, notes);
    if (!text.failed)
        return (lt_grammar_source){text.bytes, {text.bytes + text.size - notes.size, notes.size}};
    lt_buffer_release(&text);
    lt_builder_fail(grammar->builder, -ENOMEM, "out of memory");
}
